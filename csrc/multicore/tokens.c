/* Takes float32 tokens to their experts and back. custom_ops/multicore.py checks the shapes.
 *
 * Choice c is token c / top_k. Row r holds choice order[r], and inverse[c] is its row. One thread writes each element
 * of a result, in a fixed order, so no bit depends on the number of threads.
 *
 * Each kernel returns how many threads it used, or 0, having read no row, if `order` and `inverse` are not inverses. */
#include <string.h>

#include "threads.h"

#define EXPORT __attribute__((visibility("default")))

/* Mirrored by custom_ops/multicore.py. */
typedef struct {
    const i64 *order, *inverse;
    i64 tokens, top_k, width, threads;
} Routing;

typedef struct {
    const Routing *routing;
    float *out, *weight_grads;
    const float *by_token, *by_row, *weights;
} Problem;

/* Raise it, here and in custom_ops/multicore.py, whenever a signature or a meaning changes. */
EXPORT i64 hp_multicore_version(void) { return 1; }

static i64 run(RowFunction for_a_token, const Problem *problem) {
    const Routing *r = problem->routing;
    i64 choices = r->tokens * r->top_k;
    for (i64 choice = 0; choice < choices; choice++)
        if (r->inverse[choice] < 0 || r->inverse[choice] >= choices || r->order[r->inverse[choice]] != choice) return 0;
    return for_each_row(for_a_token, problem, r->tokens, (r->top_k + 1) * r->width * sizeof(float), r->threads);
}

static void spread_token(const void *argument, i64 token) {
    const Problem *p = argument;
    i64 width = p->routing->width, top_k = p->routing->top_k;
    for (i64 choice = token * top_k; choice < (token + 1) * top_k; choice++)
        memcpy(p->out + p->routing->inverse[choice] * width, p->by_token + token * width, width * sizeof(float));
}

static void combine_token(const void *argument, i64 token) {
    const Problem *p = argument;
    i64 width = p->routing->width, top_k = p->routing->top_k;
    float *restrict out = p->out + token * width;
    for (i64 choice = token * top_k; choice < (token + 1) * top_k; choice++) {
        const float *restrict row = p->by_row + p->routing->inverse[choice] * width;
        float weight = p->weights ? p->weights[choice] : 1;
        if (choice == token * top_k)
            for (i64 i = 0; i < width; i++) out[i] = weight * row[i];
        else
            for (i64 i = 0; i < width; i++) out[i] += weight * row[i];
    }
}

static float dot(const float *a, const float *b, i64 count) {
    float lanes[16] = {0}, total = 0; /* apart, so that the sums neither wait for each other nor grow long */
    i64 i = 0;
    for (; i + 16 <= count; i += 16)
#pragma omp simd
        for (int lane = 0; lane < 16; lane++) lanes[lane] += a[i + lane] * b[i + lane];
    for (; i < count; i++) total += a[i] * b[i];
    for (int lane = 0; lane < 16; lane++) total += lanes[lane];
    return total;
}

static void uncombine_token(const void *argument, i64 token) {
    const Problem *p = argument;
    i64 width = p->routing->width, top_k = p->routing->top_k;
    const float *restrict grad = p->by_token + token * width;
    for (i64 choice = token * top_k; choice < (token + 1) * top_k; choice++) {
        i64 start = p->routing->inverse[choice] * width;
        float *restrict out = p->out + start, weight = p->weights[choice];
        for (i64 i = 0; i < width; i++) out[i] = weight * grad[i];
        p->weight_grads[choice] = dot(grad, p->by_row + start, width);
    }
}

EXPORT i64 hp_multicore_permute(const Routing *routing, float *rows, const float *tokens) {
    return run(spread_token, &(Problem){routing, .out = rows, .by_token = tokens});
}

/* With no weights, it is the backward of the permutation. */
EXPORT i64 hp_multicore_combine(const Routing *routing, float *tokens, const float *rows, const float *weights) {
    return run(combine_token, &(Problem){routing, .out = tokens, .by_row = rows, .weights = weights});
}

EXPORT i64 hp_multicore_combine_backward(const Routing *routing, float *row_grads, float *weight_grads,
                                         const float *grad, const float *rows, const float *weights) {
    return run(uncombine_token, &(Problem){routing, row_grads, weight_grads, grad, rows, weights});
}
