# Sourced by demo.sh and test.sh: makes .venv, installs into it and activates it.
# The first argument lists the extras to install. PYTHON names the interpreter (default python3).
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
extras=$1
installed="$root/.venv/installed-$extras"

if [ ! -e "$root/.venv/bin/activate" ]; then
    "${PYTHON:-python3}" -c 'import sys; sys.version_info < (3, 11) and sys.exit(
        "tsm needs Python 3.11 or later: name one in PYTHON, as in PYTHON=python3.12")'
    "${PYTHON:-python3}" -m venv "$root/.venv"
fi
source "$root/.venv/bin/activate"

if ! cmp -s "$root/pyproject.toml" "$installed"; then
    echo "Installing into $root/.venv; the first time takes a few minutes." >&2
    python -m pip install --quiet --editable "$root[$extras]"
    # CuPy must match the CUDA that torch brought, which is known only now.
    cuda=$(python -c 'import torch; print((torch.version.cuda or "").partition(".")[0])')
    if [ -n "$cuda" ]; then
        python -m pip install --quiet --editable "$root[$extras,cu$cuda]"
    fi
    cp "$root/pyproject.toml" "$installed"
fi
