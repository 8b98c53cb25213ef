/* Signalling and reduction for the shm transport. transport/shmem.py mirrors these types, and checks the arguments. */
#ifndef HP_SHMEM_H
#define HP_SHMEM_H

#include <stdint.h>
#include <string.h>

#define EXPORT __attribute__((visibility("default")))

typedef int64_t i64;
_Static_assert(sizeof(void *) == sizeof(i64), "addresses are passed as 64-bit integers");

enum { SUM, MAX, MIN, GATHER };
enum { FLOAT64, FLOAT32, FLOAT16, BFLOAT16, INT64, INT32, INT16, INT8, UINT8, BOOL };

/* out = scale * op(parts), in their order, over the `bytes` that lie `offset` into each. `out` may be one of them. */
EXPORT void hp_shmem_reduce(char *out, const char *const *parts, i64 count, i64 offset, i64 bytes, i64 dtype, i64 op,
                            double scale);

#endif
