/* Scaled dot-product attention, TILE queries at a time. Backward computes the probabilities again, so no
 * [queries, keys] matrix is ever stored. */
#include "common.h"

enum { TILE = 32 };

/* [batch, heads, rows, width], whose last stride is 1. */
typedef struct {
    const float *data;
    i64 batch, head, row;
} Heads;

/* Mirrored by custom_ops/library.py. */
typedef struct {
    Heads query, key, value;
    const uint8_t *mask; /* or NULL */
    i64 mask_batch, mask_head, mask_row, mask_column;
    i64 batch, heads, key_heads, queries, keys, width, value_width, causal;
    float scale;
} Attention;

static inline const float *head_of(Heads x, i64 b, i64 h) { return x.data + b * x.batch + h * x.head; }

/* Once a head, so that each tile's product reads whole rows. */
static void transpose(float *restrict out, const float *x, i64 stride, i64 rows, i64 width) {
    for (i64 j = 0; j < width; j++)
        for (i64 i = 0; i < rows; i++) out[j * rows + i] = x[i * stride + j];
}

/* Fills p[rows, seen] for the queries from `first` on, and returns `seen`: the keys that any of them may look at. */
static i64 probabilities(float *p, const Attention *a, const float *keys_t, i64 b, i64 h, i64 first, i64 rows) {
    i64 seen = a->causal ? least(first + rows, a->keys) : a->keys;
    Matrix query = {head_of(a->query, b, h) + first * a->query.row, a->query.row, 1};
    NAME(gemm)(p, seen, query, (Matrix){keys_t, a->keys, 1}, rows, seen, a->width, 0);
    for (i64 i = 0; i < rows; i++, p += seen) {
        /* Hidden scores become -inf and are not skipped: whole vectors are faster than a loop's remainder. */
        int32_t count = (int32_t)(a->causal ? least(first + i + 1, seen) : seen), visible = count;
        float scale = a->scale;
        for (int32_t j = 0; j < (int32_t)seen; j++) p[j] = j < count ? p[j] * scale : -INFINITY;
        if (a->mask) {
            const uint8_t *mask = a->mask + b * a->mask_batch + h * a->mask_head + (first + i) * a->mask_row;
            for (int32_t j = 0; j < count; j++) {
                int hidden = !mask[j * a->mask_column];
                p[j] = hidden ? -INFINITY : p[j];
                visible -= hidden;
            }
        }
        if (visible)
            multiply(p, 1 / exp_and_sum(p, p, largest(p, seen), seen), seen);
        else
            memset(p, 0, seen * sizeof(float));
    }
    return seen;
}

/* How many floats of scratch either direction needs. */
EXPORT i64 NAME(attention_scratch)(const Attention *a) { return a->keys * (a->width + a->value_width + 2 * TILE); }

EXPORT void NAME(attention)(float *out, float *scratch, const Attention *a) {
    float *keys_t = scratch, *p = keys_t + a->keys * a->width;
    i64 group = a->heads / a->key_heads, wide = a->value_width;
    for (i64 b = 0; b < a->batch; b++)
        for (i64 h = 0; h < a->heads; h++, out += a->queries * wide) {
            if (h % group == 0) transpose(keys_t, head_of(a->key, b, h / group), a->key.row, a->keys, a->width);
            Matrix value = {head_of(a->value, b, h / group), a->value.row, 1};
            for (i64 first = 0; first < a->queries; first += TILE) {
                i64 rows = least(TILE, a->queries - first), seen = probabilities(p, a, keys_t, b, h, first, rows);
                NAME(gemm)(out + first * wide, wide, (Matrix){p, seen, 1}, value, rows, wide, seen, 0);
            }
        }
}

/* The three results are contiguous. */
EXPORT void NAME(attention_backward)(float *dquery, float *dkey, float *dvalue, float *scratch, const Heads *dout,
                                     const Attention *a) {
    i64 group = a->heads / a->key_heads, width = a->width, wide = a->value_width, keys = a->keys;
    float *keys_t = scratch, *values_t = keys_t + keys * width, *p = values_t + keys * wide, *ds = p + keys * TILE;
    memset(dkey, 0, a->batch * a->key_heads * keys * width * sizeof(float));
    memset(dvalue, 0, a->batch * a->key_heads * keys * wide * sizeof(float));
    for (i64 b = 0; b < a->batch; b++)
        for (i64 h = 0; h < a->heads; h++, dquery += a->queries * width) {
            i64 shared = b * a->key_heads + h / group;
            Matrix key = {head_of(a->key, b, h / group), a->key.row, 1};
            if (h % group == 0) {
                transpose(keys_t, key.data, key.row, keys, width);
                transpose(values_t, head_of(a->value, b, h / group), a->value.row, keys, wide);
            }
            for (i64 first = 0; first < a->queries; first += TILE) {
                i64 rows = least(TILE, a->queries - first), seen = probabilities(p, a, keys_t, b, h, first, rows);
                Matrix grad = {head_of(*dout, b, h) + first * dout->row, dout->row, 1};
                Matrix query = {head_of(a->query, b, h) + first * a->query.row, a->query.row, 1};
                NAME(gemm)(dvalue + shared * keys * wide, wide, (Matrix){p, 1, seen}, grad, seen, wide, rows, 1);
                NAME(gemm)(ds, seen, grad, (Matrix){values_t, keys, 1}, rows, seen, wide, 0);
                for (i64 i = 0; i < rows; i++) {
                    float *row = ds + i * seen, mean = dot(row, p + i * seen, seen), scale = a->scale;
                    for (i64 j = 0; j < seen; j++) row[j] = (row[j] - mean) * p[i * seen + j] * scale;
                }
                NAME(gemm)(dquery + first * width, width, (Matrix){ds, seen, 1}, key, rows, width, seen, 0);
                NAME(gemm)(dkey + shared * keys * width, width, (Matrix){ds, 1, seen}, query, seen, width, rows, 1);
            }
        }
}
