#!/usr/bin/env bash
# Installs tsm into .venv and runs the tests, on the GPU too if there is one. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/environment.sh" decord,dev
cd "$root"
python -m pytest "$@"
