#!/usr/bin/env bash
set -euo pipefail

usage() {
    cat <<'TEXT'
usage: bash build.sh [--multicore all|off] [--shmem all|off] [--custom-ops on|off] [--strict on|off] [--output DIR]
                     [--in-place]

Builds the wheel.
  --multicore   compile the threaded kernels that take tokens to experts and back (default: all)
  --shmem       compile the signalling and reduction of the shm transport (default: all)
  --custom-ops  compile the kernels of the layers, the loss and AdamW (default: on)
  --strict      fail if one of these does not compile, and do not build the wheel without it (default: off)
  --output      where the wheel goes (default: dist)
  --in-place    build no wheel: add the libraries to this source tree, and remove those that are off
PYTHON, CC and CFLAGS choose the tools.
TEXT
}

refuse() {
    echo "build.sh: $1 See: bash build.sh --help" >&2
    exit 2
}

root=$(cd "$(dirname "$0")" && pwd)
multicore=all shmem=all custom_ops=on strict=off output=$root/dist in_place=off
while (($#)); do
    case $1 in
    --multicore=* | --shmem=* | --custom-ops=* | --strict=* | --output=*)
        set -- "${1%%=*}" "${1#*=}" "${@:2}" && continue
        ;;
    --multicore | --shmem)
        [[ ${2:-} == all || ${2:-} == off ]] || refuse "$1 takes all or off, not '${2:-}'."
        if [[ $1 == --shmem ]]; then shmem=$2; else multicore=$2; fi
        shift
        ;;
    --custom-ops | --strict)
        [[ ${2:-} == on || ${2:-} == off ]] || refuse "$1 takes on or off, not '${2:-}'."
        if [[ $1 == --strict ]]; then strict=$2; else custom_ops=$2; fi
        shift
        ;;
    --output)
        [[ -n ${2:-} ]] || refuse "--output takes a directory."
        output=$2
        shift
        ;;
    --in-place) in_place=on ;;
    -h | --help) usage && exit ;;
    *) refuse "unknown argument '$1'." ;;
    esac
    shift
done

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work/libraries"

# build COMPONENT OPTION CHOICE
build() {
    local name=libhyper_parallel_$1.so
    if [[ $3 != off ]] && ! bash "$root/csrc/compile.sh" "$work/libraries/$name" "$1"; then
        if [[ $strict == on ]]; then
            echo "build.sh: $name did not compile. Set CC to gcc or clang, or use $2 off." >&2
            exit 1
        fi
        echo "build.sh: warning: $name did not compile, so the build goes on without it." >&2
    fi
}

build multicore --multicore "$multicore"
build shmem --shmem "$shmem"
build ops --custom-ops "$custom_ops"

if [[ $in_place == on ]]; then
    rm -f "$root"/hyper_parallel/custom_ops/libhyper_parallel_*.so
    cp -R "$work/libraries/." "$root/hyper_parallel/custom_ops"
    exit
fi

if [[ -z ${PYTHON:-} ]]; then
    PYTHON=python3
    [[ -x $root/.venv/bin/python ]] && PYTHON=$root/.venv/bin/python
fi
# From a copy, so that nothing left by an earlier build can end up in the wheel.
mkdir "$work/source"
tar -C "$root" --exclude='*.so' --exclude=__pycache__ -cf - hyper_parallel pyproject.toml setup.py README.md |
    tar -C "$work/source" -xf -
# With a recent setuptools at hand, the build needs no network.
isolation=
if "$PYTHON" -c 'import sys, setuptools; sys.exit(int(setuptools.__version__.split(".")[0]) < 77)' 2>/dev/null; then
    isolation=--no-build-isolation
fi
HYPER_PARALLEL_BUNDLE=$work/libraries "$PYTHON" -m pip wheel --quiet --disable-pip-version-check --no-deps $isolation \
    --wheel-dir "$work/wheel" "$work/source"
mkdir -p "$output"
wheel=$(basename "$work"/wheel/*.whl)
mv -f "$work/wheel/$wheel" "$output/"
echo "$output/$wheel"
