#!/usr/bin/env bash
# Runs the demo and the tests on each supported Python, with the oldest and the newest dependencies
# that pyproject.toml allows. Needs micromamba.
#
#     scripts/matrix.sh [LEG...] [-- PYTEST_ARGUMENT...]
#
# A leg is named like 3.11-oldest or 3.14-newest; without any, all of them run.
# TSM_MATRIX names the folder that keeps the environments and the logs.
# TSM_MATRIX_STEPS picks from "install demo tests".
set -uo pipefail
cd "$(dirname "$0")/.."
folder=${TSM_MATRIX:-${XDG_CACHE_HOME:-$HOME/.cache}/tsm-matrix}
declare -A resolutions=([oldest]=lowest-direct [newest]=highest)

legs=()
while [ $# -gt 0 ] && [ "$1" != -- ]; do
    [[ $1 =~ ^3\.[0-9]+-(oldest|newest)$ ]] || { echo "$1 is not a leg like 3.11-oldest" >&2; exit 2; }
    legs+=("$1")
    shift
done
[ ${#legs[@]} -gt 0 ] || legs=(3.{11,12,13,14}-{oldest,newest})
pytest_arguments=("${@:2}")

conda_forge() {
    [ -d "$folder/$1" ] || micromamba create --yes --quiet --prefix "$folder/$1" -c conda-forge "${@:2}"
}

resolve() {
    # With wheels only, "oldest" is the first allowed release that was built for this Python.
    uv pip compile --quiet --python "$python" --only-binary :all: --no-annotate \
        --resolution "${resolutions[${leg#*-}]}" - <<<"-e .[$1]"
}

install() {
    local version=${leg%-*} extras=decord,dev pins
    conda_forge "python$version" "python=$version" || return
    [ -e "$python" ] || uv venv --quiet --python "$folder/python$version/bin/python" "$folder/$leg"
    pins=$(resolve $extras) || return
    # CuPy must match the CUDA that torch brings, which is known only now.
    if [[ $pins =~ nvidia-cudnn-(cu[0-9]+) ]]; then
        pins=$(resolve "$extras,${BASH_REMATCH[1]}") || return
    fi
    # Not `install --upgrade`, which may download again the gigabytes that the legs can share.
    uv pip sync --quiet --python "$python" - <<<"$pins"
}

demo() {
    (cd "$(mktemp -d)" && trap 'rm -r "$PWD"' EXIT && "$folder/$leg/bin/tsm" demo)
}

tests() {
    "$python" -m pytest "${pytest_arguments[@]}"
}

versions() {
    "$python" --version
    uv pip freeze --quiet --python "$python" | sed -En 's/^(torch|av|numpy|timm)==/\1 /p'
}

mkdir -p "$folder"
conda_forge tools uv mediamtx || exit
uv() { "$folder/tools/bin/uv" "$@"; }
export PATH="$PATH:$folder/tools/bin"
unset PYTHONDONTWRITEBYTECODE # uv compiles none, so each process would compile torch anew

status=0 table=
for leg in "${legs[@]}"; do
    python=$folder/$leg/bin/python result=passed SECONDS=0
    for step in ${TSM_MATRIX_STEPS:-install demo tests}; do
        echo "== $leg: $step" >&2
        "$step" 2>&1 | tee "$folder/$leg.$step.log" || { result="$step failed" status=1; break; }
    done
    table+=$(printf '%-12s %-14s %5d s  %s' "$leg" "$result" $SECONDS "$(versions | xargs -d '\n')")$'\n'
done
printf '\n%s' "$table"
exit $status
