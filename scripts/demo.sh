#!/usr/bin/env bash
# Installs tsm into .venv and runs the demo. Arguments go to `tsm demo`.
set -euo pipefail
source "$(dirname "$0")/environment.sh" decord
tsm demo "$@"
