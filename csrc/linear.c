/* Matrix products, and the linear layer made of them. */
#include "common.h"

typedef float Vector __attribute__((vector_size(LANES * sizeof(float)), aligned(sizeof(float)), may_alias));

/* A tile of ROWS x WIDTH sums stays in registers, a DEPTH x WIDTH panel of b near the first-level cache, and a
 * BAND x DEPTH block of a in the second. The rows of that block are PITCH apart, so that they fall in different sets. */
enum { ROWS = LANES == 16 ? 8 : 6, WIDTH = 2 * LANES, DEPTH = 192, BAND = 528, LINE = 16, PITCH = DEPTH + LINE };

/* The lanes that interleave two vectors, from lane i of each on. */
#define ZIP_2(i) i, i + LANES
#define ZIP_4(i) ZIP_2(i), ZIP_2(i + 1)
#define ZIP_8(i) ZIP_4(i), ZIP_4(i + 2)
#define ZIP_16(i) ZIP_8(i), ZIP_8(i + 4)
#define ZIP_(lanes, i) ZIP_##lanes(i)
#define ZIP(lanes, i) ZIP_(lanes, i)
#ifdef __clang__
#define INTERLEAVE(a, b, i) __builtin_shufflevector(a, b, ZIP(LANES, i))
#else
typedef int32_t Lanes __attribute__((vector_size(LANES * sizeof(int32_t))));
#define INTERLEAVE(a, b, i) __builtin_shuffle(a, b, (Lanes){ZIP(LANES, i)})
#endif

static inline Matrix from(Matrix x, i64 i, i64 j) { return (Matrix){x.data + i * x.row + j * x.column, x.row, x.column}; }

/* LANES x LANES, in registers: log2(LANES) perfect shuffles of the rows. */
static inline void transpose_square(float *out, i64 out_stride, const float *x, i64 stride) {
    Vector rows[LANES], next[LANES];
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++) rows[i] = *(const Vector *)(x + i * stride);
#pragma GCC unroll 4
    for (int round = 0; round < __builtin_ctz(LANES); round++) {
#pragma GCC unroll 8
        for (int i = 0; i < LANES / 2; i++) {
            next[2 * i] = INTERLEAVE(rows[i], rows[i + LANES / 2], 0);
            next[2 * i + 1] = INTERLEAVE(rows[i], rows[i + LANES / 2], LANES / 2);
        }
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++) rows[i] = next[i];
    }
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++) *(Vector *)(out + i * out_stride) = rows[i];
}

void NAME(copy_matrix)(float *restrict out, i64 stride, Matrix x, i64 rows, i64 columns) {
    i64 fast_rows = x.column == 1 ? rows : x.row == 1 ? rows - rows % LANES : 0, fast_columns = columns - columns % LANES;
    if (x.column == 1)
        for (i64 i = 0; i < rows; i++)
            for (i64 j = 0; j < fast_columns; j += LANES)
                *(Vector *)(out + i * stride + j) = *(const Vector *)(x.data + i * x.row + j);
    else
        for (i64 j = 0; j < fast_columns; j += LANES)
            for (i64 i = 0; i < fast_rows; i += LANES)
                transpose_square(out + i * stride + j, stride, from(x, i, j).data, x.column);
    for (i64 i = fast_columns < columns ? 0 : fast_rows; i < rows; i++)
        for (i64 j = i < fast_rows ? fast_columns : 0; j < columns; j++) out[i * stride + j] = *from(x, i, j).data;
}

static void pack_panel(float *restrict panel, Matrix b, i64 depth, i64 width) {
    if (b.column == 1 && width == WIDTH) {
        for (i64 p = 0; p < depth; p++) memcpy(panel + p * WIDTH, b.data + p * b.row, WIDTH * sizeof(float));
        return;
    }
    if (width < WIDTH) memset(panel, 0, depth * WIDTH * sizeof(float));
    NAME(copy_matrix)(panel, WIDTH, b, depth, width);
}

/* Returns the first tile's rows. Those of the next start ROWS * PITCH floats on. Nothing is transposed on the way. */
static Matrix pack_block(float *restrict block, Matrix a, i64 rows, i64 depth) {
    if (a.row != 1) {
        NAME(copy_matrix)(block, PITCH, a, rows, depth);
        return (Matrix){block, PITCH, 1};
    }
    for (i64 p = 0; p < depth; p++) {
        const float *column = a.data + p * a.column;
        i64 i = 0;
        for (; i + ROWS <= rows; i += ROWS) memcpy(block + i * PITCH + p * ROWS, column + i, ROWS * sizeof(float));
        if (i < rows) memcpy(block + i * PITCH + p * ROWS, column + i, (rows - i) * sizeof(float));
    }
    return (Matrix){block, 1, ROWS};
}

/* Asks for one of `parts` shares of a panel that is yet to be packed. Weights come from main memory. */
static inline void prefetch_panel(Matrix b, i64 depth, i64 width, i64 part, i64 parts) {
    int by_rows = b.column == 1;
    i64 runs = by_rows ? depth : width, length = by_rows ? width : depth, stride = by_rows ? b.row : b.column;
    for (i64 run = part; run < runs; run += parts)
        for (i64 i = 0; i < length + LINE - 1; i += LINE)
            __builtin_prefetch(b.data + run * stride + least(i, length - 1), 0, 2);
}

static inline void tile(float *c, i64 stride, Matrix a, const float *panel, i64 rows, i64 width, i64 depth, int add) {
    Vector low[ROWS], high[ROWS];
    const float *row[ROWS];
#pragma GCC unroll 8
    for (int i = 0; i < ROWS; i++) {
        i64 own = least(i, rows - 1); /* past the edge, repeat the last row and drop the result */
        low[i] = high[i] = (Vector){0};
        row[i] = a.data + own * a.row;
        __builtin_prefetch(c + own * stride, 1);
        __builtin_prefetch(c + own * stride + width / 2, 1);
        __builtin_prefetch(c + own * stride + width - 1, 1);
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

/* A product of at most BAND rows and DEPTH terms. */
static void multiply_block(float *c, i64 stride, Matrix a, Matrix b, i64 m, i64 n, i64 depth, int add, float *scratch) {
    _Alignas(64) float panel[DEPTH * WIDTH];
    int is_packed = scratch && n > 4 * WIDTH; /* or the copy is read too seldom to pay */
    i64 step = ROWS * (is_packed ? PITCH : a.row), tiles = (m + ROWS - 1) / ROWS;
    if (is_packed) a = pack_block(scratch, a, m, depth);
    for (i64 j = 0; j < n; j += WIDTH) {
        i64 width = least(WIDTH, n - j), next_width = least(WIDTH, n - j - WIDTH);
        pack_panel(panel, from(b, 0, j), depth, width);
        for (i64 t = 0; t < tiles; t++) {
            if (scratch && next_width > 0) prefetch_panel(from(b, 0, j + WIDTH), depth, next_width, t, tiles);
            Matrix rows = {a.data + t * step, a.row, a.column};
            tile(c + t * ROWS * stride + j, stride, rows, panel, least(ROWS, m - t * ROWS), width, depth, add);
        }
    }
}

/* The size of the fewest equal parts of at most `most`, rounded up to a multiple of `unit`, which divides `most`. */
static inline i64 even_part(i64 total, i64 most, i64 unit) {
    i64 parts = (total + most - 1) / most;
    return (total + parts * unit - 1) / (parts * unit) * unit;
}

void NAME(gemm)(float *c, i64 stride, Matrix a, Matrix b, i64 m, i64 n, i64 k, int add, float *scratch) {
    i64 band = even_part(m, BAND, ROWS), depth = even_part(k, DEPTH, LINE);
    for (i64 i = 0; i < m; i += band)
        for (i64 p = 0; p < k; p += depth)
            multiply_block(c + i * stride, stride, from(a, i, p), from(b, p, 0), least(band, m - i), n,
                           least(depth, k - p), add || p, scratch);
}

/* How many floats of scratch a product needs. */
EXPORT i64 NAME(matmul_scratch)(void) { return BAND * PITCH; }

/* c[m, n] = a[m, k] b[k, n], where a and b have any strides. */
EXPORT void NAME(matmul)(float *c, float *scratch, const float *a, i64 a_row, i64 a_column, const float *b, i64 b_row,
                         i64 b_column, i64 m, i64 n, i64 k) {
    NAME(gemm)(c, n, (Matrix){a, a_row, a_column}, (Matrix){b, b_row, b_column}, m, n, k, 0, scratch);
}

/* y[rows, outputs] = x[rows, inputs] weight[outputs, inputs]^T + bias, which may be NULL. */
EXPORT void NAME(linear)(float *y, float *scratch, const float *x, const float *weight, const float *bias, i64 rows,
                         i64 inputs, i64 outputs) {
    for (i64 i = 0; bias && i < rows; i++) memcpy(y + i * outputs, bias, outputs * sizeof(float));
    Matrix left = {x, inputs, 1}, right = {weight, 1, inputs};
    NAME(gemm)(y, outputs, left, right, rows, outputs, inputs, bias != NULL, scratch);
}

/* Each of the three results may be NULL. */
EXPORT void NAME(linear_backward)(float *dx, float *dweight, float *dbias, float *scratch, const float *dy,
                                  const float *x, const float *weight, i64 rows, i64 inputs, i64 outputs) {
    if (dx) NAME(matmul)(dx, scratch, dy, outputs, 1, weight, inputs, 1, rows, inputs, outputs);
    if (dweight) NAME(matmul)(dweight, scratch, dy, 1, outputs, x, inputs, 1, outputs, inputs, rows);
    if (!dbias) return;
    memset(dbias, 0, outputs * sizeof(float));
    for (i64 i = 0; i < rows; i++)
        for (i64 j = 0; j < outputs; j++) dbias[j] += dy[i * outputs + j];
}
