/* Kernels that work row by row, or element by element. */
#include "common.h"

static inline float inverse_rms(const float *x, i64 width, float eps) { return 1 / sqrtf(dot(x, x, width) / width + eps); }

EXPORT void NAME(rms_norm)(float *restrict y, const float *x, const float *weight, i64 rows, i64 width, float eps) {
    for (i64 i = 0; i < rows; i++, x += width, y += width) {
        float scale = inverse_rms(x, width, eps);
        for (i64 j = 0; j < width; j++) y[j] = x[j] * scale * weight[j];
    }
}

EXPORT void NAME(rms_norm_backward)(float *restrict dx, float *restrict dweight, const float *dy, const float *x,
                                    const float *weight, i64 rows, i64 width, float eps) {
    memset(dweight, 0, width * sizeof(float));
    for (i64 i = 0; i < rows; i++, x += width, dy += width, dx += width) {
        float scale = inverse_rms(x, width, eps);
        for (i64 j = 0; j < width; j++) {
            dweight[j] += dy[j] * x[j] * scale;
            dx[j] = dy[j] * weight[j];
        }
        float along = dot(dx, x, width) * scale / width;
        for (i64 j = 0; j < width; j++) dx[j] = (dx[j] - x[j] * scale * along) * scale;
    }
}

EXPORT void NAME(swiglu)(float *restrict y, const float *gate, const float *up, i64 count) {
    for (i64 i = 0; i < count; i++) y[i] = gate[i] / (1 + fast_exp(-gate[i])) * up[i];
}

EXPORT void NAME(swiglu_backward)(float *restrict dgate, float *restrict dup, const float *dy, const float *gate,
                                  const float *up, i64 count) {
    for (i64 i = 0; i < count; i++) {
        float sigmoid = 1 / (1 + fast_exp(-gate[i]));
        dup[i] = dy[i] * gate[i] * sigmoid;
        dgate[i] = dy[i] * up[i] * sigmoid * (1 + gate[i] * (1 - sigmoid));
    }
}

/* The tables of successive samples are `table_stride` apart. The transposed rotation is the backward. */
EXPORT void NAME(rotary)(const Heads *out, const Heads *x, const float *cosines, const float *sines, i64 table_stride,
                         i64 batch, i64 heads, i64 length, i64 width, i64 transposed) {
    i64 half = width / 2;
    float sign = transposed ? -1 : 1;
    for (i64 b = 0; b < batch; b++)
        for (i64 t = 0; t < length; t++) {
            const float *c = cosines + b * table_stride + t * width, *s = sines + b * table_stride + t * width;
            const float *first = transposed ? s + half : s, *second = transposed ? s : s + half;
            for (i64 h = 0; h < heads; h++) {
                const float *row = row_of(*x, b, h, t);
                float *y = row_of(*out, b, h, t);
#pragma omp simd
                for (i64 j = 0; j < half; j++) {
                    float low = row[j], high = row[half + j];
                    y[j] = low * c[j] - sign * high * first[j];
                    y[half + j] = high * c[half + j] + sign * low * second[j];
                }
            }
        }
}

/* table[indices[i]] += rows[i]. Indices may repeat. */
EXPORT void NAME(add_rows)(float *restrict table, const float *rows, const i64 *indices, i64 count, i64 width) {
    for (i64 i = 0; i < count; i++, rows += width)
        for (i64 j = 0; j < width; j++) table[indices[i] * width + j] += rows[j];
}

/* Writes the summed loss, and returns -1 or the first row whose label is out of range. `scratch` holds one row. */
EXPORT i64 NAME(cross_entropy)(float *loss, float *scratch, const float *logits, const i64 *labels, i64 rows,
                               i64 classes, i64 ignored) {
    double total = 0;
    for (i64 i = 0; i < rows; i++, logits += classes) {
        if (labels[i] == ignored) continue;
        if (labels[i] < 0 || labels[i] >= classes) return i;
        float peak = largest(logits, classes);
        total += logf(exp_and_sum(scratch, logits, peak, classes)) + (peak - logits[labels[i]]);
    }
    *loss = (float)total;
    return -1;
}

EXPORT i64 NAME(cross_entropy_backward)(float *dlogits, const float *dloss, const float *logits, const i64 *labels,
                                        i64 rows, i64 classes, i64 ignored) {
    for (i64 i = 0; i < rows; i++, logits += classes, dlogits += classes) {
        if (labels[i] == ignored) {
            memset(dlogits, 0, classes * sizeof(float));
            continue;
        }
        if (labels[i] < 0 || labels[i] >= classes) return i;
        multiply(dlogits, *dloss / exp_and_sum(dlogits, logits, largest(logits, classes), classes), classes);
        dlogits[labels[i]] -= *dloss;
    }
    return -1;
}

/* The caller folds the bias corrections into `size` and `eps`, and takes the rates (1 - beta) in double precision. */
EXPORT void NAME(adamw)(float *restrict parameter, const float *grad, float *restrict first, float *restrict second,
                        i64 count, float rate1, float rate2, float decay, float size, float eps) {
    for (i64 i = 0; i < count; i++) {
        first[i] += (grad[i] - first[i]) * rate1;
        second[i] = second[i] * (1 - rate2) + grad[i] * grad[i] * rate2;
        parameter[i] = parameter[i] * decay - size * first[i] / (sqrtf(second[i]) + eps);
    }
}
