/* Reductions that round as transport/arrays.py does: part by part, and 16-bit floats in float32. */
#include "shmem.h"

#define BLOCK 512 /* elements, so that the running total stays in the nearest cache */

static inline float from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t to_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float from_bfloat16(uint16_t half) { return from_bits((uint32_t)half << 16); }

static inline uint16_t to_bfloat16(float value) {
    uint32_t bits = to_bits(value), nearest_even = bits + 0x7fff + (bits >> 16 & 1);
    return (value != value ? bits | 0x400000 : nearest_even) >> 16;
}

/* Not by _Float16, which older compilers lack, and which is a call for each element without F16C. */
static inline float from_float16(uint16_t half) {
    int32_t size = half & 0x7fff;
    uint32_t tiny = to_bits((float)size * 0x1p-24f), normal = (size << 13) + ((size >= 0x7c00 ? 224 : 112) << 23);
    return from_bits((size < 0x400 ? tiny : normal) | (uint32_t)(half & 0x8000) << 16);
}

static inline uint16_t to_float16(float value) {
    uint32_t bits = to_bits(value);
    int32_t size = bits & 0x7fffffff;
    int32_t tiny = to_bits(from_bits(size) + 0.5f) - to_bits(0.5f); /* the sum rounds to a multiple of 2^-24 */
    int32_t normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    int32_t half = size > 0x7f800000 ? 0x7e00 : size >= 143 << 23 ? 0x7c00 : size < 113 << 23 ? tiny : normal;
    return half | (bits >> 16 & 0x8000);
}

#define SAME(value) (value)
#define EACH for (i64 i = 0; i < length; i++)

/* NaN wins a maximum and a minimum. The caller gives integers a scale of 1. */
#define REDUCTION(name, Stored, Wide, widen, narrow)                                                                 \
    static void name(char *out, const char *const *parts, i64 count, i64 offset, i64 bytes, i64 op, double scale) { \
        i64 elements = bytes / sizeof(Stored);                                                                       \
        for (i64 start = 0; start < elements; start += BLOCK) {                                                      \
            i64 length = elements - start < BLOCK ? elements - start : BLOCK;                                        \
            Wide total[BLOCK], next, factor = (Wide)scale;                                                           \
            for (i64 number = 0; number < count; number++) {                                                         \
                const Stored *part = (const Stored *)(parts[number] + offset) + start;                               \
                if (number == 0)                                                                                     \
                    EACH total[i] = widen(part[i]);                                                                  \
                else if (op == SUM)                                                                                  \
                    EACH total[i] += widen(part[i]);                                                                 \
                else if (op == MAX)                                                                                  \
                    EACH next = widen(part[i]), total[i] = (next > total[i]) | (next != next) ? next : total[i];     \
                else                                                                                                 \
                    EACH next = widen(part[i]), total[i] = (next < total[i]) | (next != next) ? next : total[i];     \
            }                                                                                                        \
            if (scale != 1) EACH total[i] *= factor;                                                                 \
            EACH((Stored *)out)[start + i] = narrow(total[i]);                                                       \
        }                                                                                                            \
    }

REDUCTION(float64s, double, double, SAME, SAME)
REDUCTION(float32s, float, float, SAME, SAME)
REDUCTION(float16s, uint16_t, float, from_float16, to_float16)
REDUCTION(bfloat16s, uint16_t, float, from_bfloat16, to_bfloat16)
REDUCTION(int64s, int64_t, int64_t, SAME, SAME)
REDUCTION(int32s, int32_t, int32_t, SAME, SAME)
REDUCTION(int16s, int16_t, int16_t, SAME, SAME)
REDUCTION(int8s, int8_t, int8_t, SAME, SAME)
REDUCTION(uint8s, uint8_t, uint8_t, SAME, SAME)

EXPORT void hp_shmem_reduce(char *out, const char *const *parts, i64 count, i64 offset, i64 bytes, i64 dtype, i64 op,
                            double scale) {
    static void (*const by_dtype[])(char *, const char *const *, i64, i64, i64, i64, double) = {
        [FLOAT64] = float64s, [FLOAT32] = float32s, [FLOAT16] = float16s, [BFLOAT16] = bfloat16s, [INT64] = int64s,
        [INT32] = int32s,     [INT16] = int16s,     [INT8] = int8s,       [UINT8] = uint8s,       [BOOL] = uint8s,
    };
    by_dtype[dtype](out, parts, count, offset, bytes, dtype == BOOL && op == SUM ? MAX : op, scale);
}
