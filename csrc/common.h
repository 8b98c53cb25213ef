/* Shared by every kernel. Each kernel file is compiled once per instruction set, with VARIANT and LANES defined.
 *
 * Kernels take float32 buffers that the caller owns and has checked. They allocate nothing and keep no state. */
#ifndef HP_COMMON_H
#define HP_COMMON_H

#include <math.h>
#include <stdint.h>
#include <string.h>

#define EXPORT __attribute__((visibility("default")))
#define JOIN_(name, variant) hp_##name##_##variant
#define JOIN(name, variant) JOIN_(name, variant)
#define NAME(name) JOIN(name, VARIANT)

typedef int64_t i64;

static inline i64 least(i64 a, i64 b) { return a < b ? a : b; }

/* Unlike libm's, it vectorises. Within 2 ulp on [-87, 88]; 0 below, infinity above, and NaN stays NaN. */
static inline float fast_exp(float x) {
    const float shifter = 12582912.0f; /* 1.5 * 2^23: adding it leaves the rounded value in the low bits */
    float bounded = x < -87.0f ? -87.0f : x > 88.0f ? 88.0f : x;
    float shifted = bounded * 1.44269504f + shifter;
    float n = shifted - shifter;
    float r = bounded - n * 0.693359375f + n * 2.12194440e-4f; /* ln 2 in two parts, the first of them exact */
    float series = 1.0f / 120 + r * (1.0f / 720 + r * (1.0f / 5040));
    series = 1 + r * (1 + r * (0.5f + r * (1.0f / 6 + r * (1.0f / 24 + r * series))));
    uint32_t bits;
    float power;
    memcpy(&bits, &shifted, sizeof bits);
    bits = (bits + 127) << 23;
    memcpy(&power, &bits, sizeof power);
    return x < -87.0f ? 0.0f : x > 88.0f ? INFINITY : series * power;
}

/* Long sums go in runs of this many, so that their error does not grow with the length. */
#define RUN 1024

static inline float dot(const float *a, const float *b, i64 count) {
    double total = 0;
    for (i64 start = 0; start < count; start += RUN) {
        float part = 0;
        i64 end = least(start + RUN, count);
#pragma omp simd reduction(+ : part)
        for (i64 i = start; i < end; i++) part += a[i] * b[i];
        total += part;
    }
    return (float)total;
}

static inline float largest(const float *x, i64 count) {
    float peak = -INFINITY;
#pragma omp simd reduction(max : peak)
    for (i64 i = 0; i < count; i++) peak = x[i] > peak ? x[i] : peak;
    return peak;
}

/* out = exp(x - peak), which may be in place. Returns the sum. */
static inline float exp_and_sum(float *out, const float *x, float peak, i64 count) {
    double total = 0;
    for (i64 start = 0; start < count; start += RUN) {
        float part = 0;
        i64 end = least(start + RUN, count);
#pragma omp simd reduction(+ : part)
        for (i64 i = start; i < end; i++) {
            float value = fast_exp(x[i] - peak);
            out[i] = value;
            part += value;
        }
        total += part;
    }
    return (float)total;
}

static inline void multiply(float *x, float factor, i64 count) {
    for (i64 i = 0; i < count; i++) x[i] *= factor;
}

/* Element (i, j) is at data[i * row + j * column], so a transpose costs nothing. */
typedef struct {
    const float *data;
    i64 row, column;
} Matrix;

/* [batch, heads, rows, width], whose last stride is 1. */
typedef struct {
    float *data;
    i64 batch, head, row;
} Heads;

static inline float *row_of(Heads x, i64 b, i64 h, i64 row) { return x.data + b * x.batch + h * x.head + row * x.row; }

/* The rows of `out` are `stride` apart. */
void NAME(copy_matrix)(float *restrict out, i64 stride, Matrix x, i64 rows, i64 columns);

/* c[m, n] = a[m, k] b[k, n], or += with `add`. The rows of c are `stride` apart, and m and k are at least 1.
 * `scratch` holds matmul_scratch() floats. It may be NULL, which suits operands that are in the cache. */
void NAME(gemm)(float *c, i64 stride, Matrix a, Matrix b, i64 m, i64 n, i64 k, int add, float *scratch);

#endif
