/* Scaled dot-product attention, TILE queries at a time. Backward computes the probabilities again, so no
 * [queries, keys] matrix is ever stored. */
#include "common.h"

enum { TILE = 32 };

/* Mirrored by custom_ops/library.py. */
typedef struct {
    Heads query, key, value;
    const uint8_t *mask; /* or NULL */
    i64 mask_batch, mask_head, mask_row, mask_column;
    i64 batch, heads, key_heads, queries, keys, width, value_width, causal;
    float scale;
} Attention;

static inline Matrix rows_from(Heads x, i64 b, i64 h, i64 first) { return (Matrix){row_of(x, b, h, first), x.row, 1}; }

/* Once a head, so that each tile's product reads whole rows. */
static void transpose(float *out, Heads x, i64 b, i64 h, i64 rows, i64 width) {
    NAME(copy_matrix)(out, rows, (Matrix){row_of(x, b, h, 0), 1, x.row}, width, rows);
}

static void clear(Heads x, i64 b, i64 h, i64 rows, i64 width) {
    for (i64 i = 0; i < rows; i++) memset(row_of(x, b, h, i), 0, width * sizeof(float));
}

/* Fills p[rows, seen] for the queries from `first` on, and returns `seen`: the keys that any of them may look at. */
static i64 probabilities(float *p, const Attention *a, const float *keys_t, i64 b, i64 h, i64 first, i64 rows) {
    i64 seen = a->causal ? least(first + rows, a->keys) : a->keys;
    NAME(gemm)(p, seen, rows_from(a->query, b, h, first), (Matrix){keys_t, a->keys, 1}, rows, seen, a->width, 0, NULL);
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

EXPORT void NAME(attention)(const Heads *out, float *scratch, const Attention *a) {
    float *keys_t = scratch, *p = keys_t + a->keys * a->width;
    i64 group = a->heads / a->key_heads, wide = a->value_width;
    for (i64 b = 0; b < a->batch; b++)
        for (i64 h = 0; h < a->heads; h++) {
            if (h % group == 0) transpose(keys_t, a->key, b, h / group, a->keys, a->width);
            Matrix value = rows_from(a->value, b, h / group, 0);
            for (i64 first = 0; first < a->queries; first += TILE) {
                i64 rows = least(TILE, a->queries - first), seen = probabilities(p, a, keys_t, b, h, first, rows);
                NAME(gemm)(row_of(*out, b, h, first), out->row, (Matrix){p, seen, 1}, value, rows, wide, seen, 0, NULL);
            }
        }
}

EXPORT void NAME(attention_backward)(const Heads *dquery, const Heads *dkey, const Heads *dvalue, float *scratch,
                                     const Heads *dout, const Attention *a) {
    i64 group = a->heads / a->key_heads, width = a->width, wide = a->value_width, keys = a->keys;
    float *keys_t = scratch, *values_t = keys_t + keys * width, *p = values_t + keys * wide, *ds = p + keys * TILE;
    for (i64 b = 0; b < a->batch; b++)
        for (i64 h = 0; h < a->heads; h++) {
            i64 shared = h / group;
            Matrix key = rows_from(a->key, b, shared, 0);
            float *dk = row_of(*dkey, b, shared, 0), *dv = row_of(*dvalue, b, shared, 0);
            if (h % group == 0) {
                transpose(keys_t, a->key, b, shared, keys, width);
                transpose(values_t, a->value, b, shared, keys, wide);
                clear(*dkey, b, shared, keys, width);
                clear(*dvalue, b, shared, keys, wide);
            }
            for (i64 first = 0; first < a->queries; first += TILE) {
                i64 rows = least(TILE, a->queries - first), seen = probabilities(p, a, keys_t, b, h, first, rows);
                Matrix grad = rows_from(*dout, b, h, first), query = rows_from(a->query, b, h, first);
                NAME(gemm)(dv, dvalue->row, (Matrix){p, 1, seen}, grad, seen, wide, rows, 1, NULL);
                NAME(gemm)(ds, seen, grad, (Matrix){values_t, keys, 1}, rows, seen, wide, 0, NULL);
                for (i64 i = 0; i < rows; i++) {
                    float *row = ds + i * seen, mean = dot(row, p + i * seen, seen), scale = a->scale;
                    for (i64 j = 0; j < seen; j++) row[j] = (row[j] - mean) * p[i * seen + j] * scale;
                }
                float *dq = row_of(*dquery, b, h, first);
                NAME(gemm)(dq, dquery->row, (Matrix){ds, seen, 1}, key, rows, width, seen, 0, NULL);
                NAME(gemm)(dk, dkey->row, (Matrix){ds, 1, seen}, query, seen, width, rows, 1, NULL);
            }
        }
}
