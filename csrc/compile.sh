#!/usr/bin/env bash
# Compiles the kernels into one shared library: compile.sh OUTPUT. It honours CC and CFLAGS.
set -euo pipefail
output=${1:?usage: compile.sh OUTPUT}
sources=$(dirname "$0")
objects=$(mktemp -d)
trap 'rm -rf "$objects"' EXIT

read -ra compiler <<<"${CC:-cc}"
# Not -ffast-math: loss scaling needs NaN and infinity to survive, and fast_exp needs its rounding.
read -ra flags <<<"-std=gnu11 -O3 -fPIC -fvisibility=hidden -fopenmp-simd -fno-math-errno -fno-trapping-math \
-Wall -Wextra ${CFLAGS:-}"

variant() {
    for name in linear rows attention; do
        "${compiler[@]}" "${flags[@]}" -DVARIANT="$1" -DLANES="$2" "${@:3}" -c "$sources/$name.c" -o "$objects/$name-$1.o"
    done
}

variant base 4
if [[ $("${compiler[@]}" -dumpmachine) == x86_64* ]]; then
    variant avx2 8 -mavx2 -mfma
    variant avx512 16 -mavx512f -mavx2 -mfma -mprefer-vector-width=512
fi
"${compiler[@]}" "${flags[@]}" -shared "$sources/version.c" "$objects"/*.o -lm -o "$objects/library"
# A new file, since writing over a library crashes the processes that have it loaded.
mkdir -p "$(dirname "$output")"
mv -f "$objects/library" "$output"
