/* Matrix products, and the linear layer made of them. */
#include "common.h"

typedef float Vector __attribute__((vector_size(LANES * sizeof(float)), aligned(sizeof(float)), may_alias));

/* A tile of ROWS x WIDTH sums stays in registers, and a DEPTH x WIDTH panel of b in the first-level cache. */
enum { ROWS = LANES == 16 ? 8 : 6, WIDTH = 2 * LANES, DEPTH = 192, BAND = 480 };

static void pack(float *restrict panel, Matrix b, i64 depth, i64 width) {
    if (width < WIDTH) memset(panel, 0, depth * WIDTH * sizeof(float));
    if (b.column == 1 && width == WIDTH) {
        for (i64 p = 0; p < depth; p++) memcpy(panel + p * WIDTH, b.data + p * b.row, WIDTH * sizeof(float));
        return;
    }
    for (i64 j = 0; j < width; j++)
        for (i64 p = 0; p < depth; p++) panel[p * WIDTH + j] = b.data[p * b.row + j * b.column];
}

static inline void tile(float *c, i64 stride, Matrix a, const float *panel, i64 rows, i64 width, i64 depth, int add) {
    Vector low[ROWS], high[ROWS];
    const float *row[ROWS];
#pragma GCC unroll 8
    for (int i = 0; i < ROWS; i++) {
        low[i] = high[i] = (Vector){0};
        row[i] = a.data + least(i, rows - 1) * a.row; /* past the edge, repeat the last row and drop the result */
    }
    for (i64 p = 0; p < depth; p++) {
        Vector left = *(const Vector *)(panel + p * WIDTH), right = *(const Vector *)(panel + p * WIDTH + LANES);
#pragma GCC unroll 8
        for (int i = 0; i < ROWS; i++) {
            float factor = row[i][p * a.column];
            low[i] += factor * left;
            high[i] += factor * right;
        }
    }
#pragma GCC unroll 8
    for (int i = 0; i < ROWS; i++) {
        if (i >= rows) break;
        float *out = c + i * stride;
        if (width == WIDTH) {
            Vector *halves = (Vector *)out;
            if (add) low[i] += halves[0], high[i] += halves[1];
            halves[0] = low[i], halves[1] = high[i];
        } else {
            float sums[WIDTH];
            *(Vector *)sums = low[i];
            *(Vector *)(sums + LANES) = high[i];
            for (i64 j = 0; j < width; j++) out[j] = add ? out[j] + sums[j] : sums[j];
        }
    }
}

static inline Matrix from(Matrix x, i64 i, i64 j) { return (Matrix){x.data + i * x.row + j * x.column, x.row, x.column}; }

void NAME(gemm)(float *c, i64 stride, Matrix a, Matrix b, i64 m, i64 n, i64 k, int add) {
    _Alignas(64) float panel[DEPTH * WIDTH];
    for (i64 band = 0; band < m; band += BAND)
        for (i64 p = 0; p < k; p += DEPTH)
            for (i64 j = 0; j < n; j += WIDTH) {
                i64 depth = least(DEPTH, k - p), width = least(WIDTH, n - j), end = least(band + BAND, m);
                pack(panel, from(b, p, j), depth, width);
                for (i64 i = band; i < end; i += ROWS)
                    tile(c + i * stride + j, stride, from(a, i, p), panel, least(ROWS, end - i), width, depth, add || p);
            }
}

/* y[rows, outputs] = x[rows, inputs] weight[outputs, inputs]^T + bias, which may be NULL. */
EXPORT void NAME(linear)(float *y, const float *x, const float *weight, const float *bias, i64 rows, i64 inputs,
                         i64 outputs) {
    for (i64 i = 0; bias && i < rows; i++) memcpy(y + i * outputs, bias, outputs * sizeof(float));
    NAME(gemm)(y, outputs, (Matrix){x, inputs, 1}, (Matrix){weight, 1, inputs}, rows, outputs, inputs, bias != NULL);
}

/* Each of the three results may be NULL. */
EXPORT void NAME(linear_backward)(float *dx, float *dweight, float *dbias, const float *dy, const float *x,
                                  const float *weight, i64 rows, i64 inputs, i64 outputs) {
    if (dx) NAME(gemm)(dx, inputs, (Matrix){dy, outputs, 1}, (Matrix){weight, inputs, 1}, rows, inputs, outputs, 0);
    if (dweight) NAME(gemm)(dweight, inputs, (Matrix){dy, 1, outputs}, (Matrix){x, inputs, 1}, outputs, inputs, rows, 0);
    if (!dbias) return;
    memset(dbias, 0, outputs * sizeof(float));
    for (i64 i = 0; i < rows; i++)
        for (i64 j = 0; j < outputs; j++) dbias[j] += dy[i * outputs + j];
}
