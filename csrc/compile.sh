#!/usr/bin/env bash
# Compiles one shared library: compile.sh OUTPUT [COMPONENT]. It honours CC and CFLAGS.
# The component "ops", the default, is the files of this folder. Each subfolder is another.
set -euo pipefail
output=${1:?usage: compile.sh OUTPUT [COMPONENT]} component=${2:-ops}
sources=$(dirname "$0")
objects=$(mktemp -d)
trap 'wait; rm -rf "$objects"' EXIT

read -ra compiler <<<"${CC:-cc}"
# Not -ffast-math: loss scaling needs NaN and infinity to survive, and fast_exp needs its rounding.
read -ra flags <<<"-std=gnu11 -O3 -fPIC -fvisibility=hidden -fopenmp-simd -fno-math-errno -fno-trapping-math \
-Wall -Wextra -pthread ${CFLAGS:-}"

variant() {
    for source in "$sources"/*.c; do
        name=$(basename "$source" .c)
        [[ $name == version ]] ||
            "${compiler[@]}" "${flags[@]}" -DVARIANT="$1" -DLANES="$2" "${@:3}" -c "$source" -o "$objects/$name-$1.o"
    done
}

if [[ $component == ops ]]; then
    machine=$("${compiler[@]}" -dumpmachine)
    variant base 4 &
    started=($!)
    if [[ $machine == x86_64* ]]; then
        variant avx2 8 -mavx2 -mfma &
        started+=($!)
        variant avx512 16 -mavx512f -mavx2 -mfma -mprefer-vector-width=512 &
        started+=($!)
    fi
    for job in "${started[@]}"; do wait "$job"; done
    inputs=("$sources/version.c" "$objects"/*.o)
else
    # As in their portable twins, each product is rounded and integers wrap around.
    inputs=(-ffp-contract=off -fwrapv "$sources/$component"/*.c)
fi
"${compiler[@]}" "${flags[@]}" -shared "${inputs[@]}" -lm -o "$objects/library"
# A new file, since writing over a library crashes the processes that have it loaded.
mkdir -p "$(dirname "$output")"
rm -f "$output"
mv "$objects/library" "$output"
