#!/usr/bin/env bash
set -euo pipefail

usage() {
    cat <<'TEXT'
usage: bash build.sh [--custom-ops on|off] [--strict on|off] [--output DIR] [--in-place]

Builds the wheel.
  --custom-ops  compile the C kernels into it (default: on)
  --strict      fail if they do not compile, and do not build the wheel without them (default: off)
  --output      where the wheel goes (default: dist)
  --in-place    build no wheel: add the kernels to this source tree, or with --custom-ops off remove them
PYTHON, CC and CFLAGS choose the tools.
TEXT
}

refuse() {
    echo "build.sh: $1 See: bash build.sh --help" >&2
    exit 2
}

root=$(cd "$(dirname "$0")" && pwd)
custom_ops=on strict=off output=$root/dist in_place=off
while (($#)); do
    case $1 in
    --custom-ops=* | --strict=* | --output=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" && continue ;;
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
library=
if [[ $custom_ops == on ]]; then
    if bash "$root/csrc/compile.sh" "$work/library.so"; then
        library=$work/library.so
    elif [[ $strict == on ]]; then
        echo "build.sh: the custom ops did not compile. Set CC to gcc or clang, or use --custom-ops off." >&2
        exit 1
    else
        echo "build.sh: warning: the custom ops did not compile, so the build goes on without them." >&2
    fi
fi

if [[ $in_place == on ]]; then
    target=$root/hyper_parallel/custom_ops/libhyper_parallel_ops.so
    if [[ -n $library ]]; then mv -f "$library" "$target"; else rm -f "$target"; fi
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
HYPER_PARALLEL_BUNDLE_LIBRARY=$library "$PYTHON" -m pip wheel --quiet --disable-pip-version-check --no-deps $isolation \
    --wheel-dir "$work/wheel" "$work/source"
mkdir -p "$output"
wheel=$(basename "$work"/wheel/*.whl)
mv -f "$work/wheel/$wheel" "$output/"
echo "$output/$wheel"
