/* What the loader asks before it calls any kernel. This file is built for the oldest processor. */
#include "common.h"

/* Raise it, here and in custom_ops/library.py, whenever a signature or a meaning changes. */
EXPORT i64 hp_abi_version(void) { return 2; }

/* The variants that this processor runs, the fastest first. */
EXPORT const char *hp_variants(void) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return __builtin_cpu_supports("avx512f") ? "avx512 avx2 base" : "avx2 base";
#endif
    return "base";
}
