/* Shares rows out among threads that end with their work, so that there is no pool to spin or to be lost in a fork. */
#ifndef HP_THREADS_H
#define HP_THREADS_H

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>

typedef int64_t i64;

#define BYTES_FOR_A_THREAD (1 << 20) /* less is done sooner than a thread starts */
#define BYTES_AT_A_TIME (1 << 17)

typedef void (*RowFunction)(const void *problem, i64 row);

/* The last of its users frees it. A thread that starts after the call has returned finds no rows, and reads no more. */
typedef struct {
    RowFunction function;
    const void *problem;
    i64 rows, run;
    _Atomic i64 next, done, users;
} Share;

/* Runs are taken one by one, so a thread that starts late or shares its core holds nobody up. */
static void take_runs(Share *share) {
    for (i64 first; (first = atomic_fetch_add(&share->next, share->run)) < share->rows;) {
        i64 end = first + share->run < share->rows ? first + share->run : share->rows;
        for (i64 row = first; row < end; row++) share->function(share->problem, row);
        atomic_fetch_add(&share->done, end - first);
    }
}

static void leave(Share *share) {
    if (atomic_fetch_sub(&share->users, 1) == 1) free(share);
}

static void *help(void *share) {
    take_runs(share);
    leave(share);
    return NULL;
}

static int start_helper(Share *share) {
    pthread_t helper;
    atomic_fetch_add(&share->users, 1);
    if (pthread_create(&helper, NULL, help, share) == 0) return pthread_detach(helper), 1;
    atomic_fetch_sub(&share->users, 1);
    return 0;
}

/* Returns how many threads it offered the rows to: at most `threads`, this one included. `row_bytes` is positive. */
static i64 for_each_row(RowFunction function, const void *problem, i64 rows, i64 row_bytes, i64 threads) {
    i64 count = 1, useful = rows * row_bytes / BYTES_FOR_A_THREAD;
    Share *share = threads > 1 && useful > 1 ? malloc(sizeof *share) : NULL;
    if (!share) {
        for (i64 row = 0; row < rows; row++) function(problem, row);
        return 1;
    }
    *share = (Share){function, problem, rows, BYTES_AT_A_TIME / row_bytes + 1, 0, 0, 1};
    while (count < threads && count < useful && start_helper(share)) count++;
    take_runs(share);
    /* Not a join: waking from one takes longer than the last run does. */
    while (atomic_load(&share->done) < rows) sched_yield();
    leave(share);
    return count;
}

#endif
