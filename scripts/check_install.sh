#!/usr/bin/env bash
# usage: check_install.sh torch|mindspore on|off VENV [--framework-only]
# Installs the package as a user does, beside one framework alone, and uses it from outside the checkout. The second
# argument says whether the host has a C compiler. The git URL installs the last commit.
# --framework-only stops after installing the framework, which takes minutes and can be done ahead.
set -euo pipefail
backend=$1 has_compiler=$2
root=$(cd "$(dirname "$0")/.." && pwd)
venv=$(realpath --canonicalize-missing "$3")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unset PYTHONPATH

install() { "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --constraint "$root/constraints.txt" "$@"; }

use() (
    cd "$(mktemp -d -p "$work")"
    libraries=$(find "$venv"/lib/*/site-packages/hyper_parallel -name '*.so' | wc -l)
    ((libraries == expected)) || { echo "The install holds $libraries C libraries, not $expected." >&2 && exit 1; }
    "$venv/bin/hyper-parallel" train demo --nproc 2 --train.logging.log_steps=25 "$@"
    "$venv/bin/hyper-parallel" verify demo --nproc 2
    "$venv/bin/python" -m pip uninstall --quiet --yes hyper-parallel
)

# Each folder of csrc is a library. With "on", one that is installed and does not load is an error.
expected=$(find "$root/csrc" -type d | wc -l)
if [[ $has_compiler == on ]]; then export HYPER_PARALLEL_CUSTOM_OPS=on; else expected=0; fi
compiler=$([[ $has_compiler == on ]] && echo "${CC:-cc}" || echo no-such-compiler)

test -x "$venv/bin/python" || "${PYTHON:-python3}" -m venv "$venv"
if [[ ${4:-} == --framework-only ]]; then
    install "$backend"
    exit
fi
"$venv/bin/python" -m pip uninstall --quiet --yes hyper-parallel 2>/dev/null # left by a run that failed
wheel=$(CC=$compiler bash "$root/build.sh" --strict "$has_compiler" --output "$work")
install "${wheel}[$backend]"
use

install mypy pytest pytest-timeout
# pip keeps the wheel that it builds from a commit, and would hand it to a later install with another compiler.
CC=$compiler install --no-cache-dir "hyper-parallel[$backend] @ git+file://localhost$root@$(git -C "$root" rev-parse HEAD)"
if [[ $backend == torch ]]; then
    cp "$root/tests/typed/user_script.py" "$work"
    (cd "$work" && "$venv/bin/mypy" --strict user_script.py && "$venv/bin/hyper-parallel" run --nproc 2 user_script.py)
fi
use --train.max_steps=5

cd "$root"
HYPER_PARALLEL_CUSTOM_OPS=off "$venv/bin/python" -m pytest -q tests/contract --fast --no-simulator --backend="$backend"
