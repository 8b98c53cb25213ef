/* Small collectives with no system call. Each rank has a board of slots in shared memory, which only it fills.
 *
 * A rank packs its data into a free slot and then writes the call's tag beside it. Every rank of the group, the sender
 * too, finds that tag, reads the slot and counts itself off. The atomics order these steps on any processor.
 *
 * Nothing here waits for long: timeouts, signals and dead ranks are the caller's business. */
#include <sched.h>
#include <stdatomic.h>
#include <time.h>

#include "shmem.h"

#define SLOTS 16
#define SLOT_BYTES (256 << 10)
#define LINE 128 /* what different ranks write lies this far apart */
#define SPIN_NANOSECONDS 100000

_Static_assert(ATOMIC_LLONG_LOCK_FREE == 2, "a lock would not be shared between processes");

typedef struct {
    _Alignas(LINE) _Atomic i64 tags[SLOTS];
    _Alignas(LINE) _Atomic i64 sleepers; /* this rank's threads that need a note in its pipe to wake them */
    struct {
        _Alignas(LINE) _Atomic i64 count;
    } readers[SLOTS];
    _Alignas(4096) char slots[SLOTS][SLOT_BYTES];
} Board;

typedef struct {
    i64 size, index, is_crowded;
    Board *boards[];
} Group;

/* In bytes: where a tensor's piece lies in a parcel, and its size; the input's size; the result's place and size. */
typedef struct {
    i64 offset, piece, input, result, whole, dtype;
} Entry;

/* A slot holds one parcel, or in a reduce-scatter one for each rank. */
typedef struct {
    const Group *group;
    i64 parcel, parcels, count;
    Entry entries[];
} Layout;

/* One argument, since ctypes takes as long over each as we take over a small copy. */
typedef struct {
    const Layout *layout;
    i64 tag, op;
    double scale;
    const char *inputs[];
} Call;

/* Raise it, here and in transport/shmem.py, whenever a signature or a meaning changes. */
EXPORT i64 hp_shmem_version(void) { return 1; }
EXPORT i64 hp_shmem_board_bytes(void) { return sizeof(Board); }

/* How much of piece `number` lies within `bytes`. */
static i64 present(i64 bytes, i64 piece, i64 number) {
    i64 left = bytes - number * piece;
    return left < 0 ? 0 : left < piece ? left : piece;
}

EXPORT void hp_shmem_pack(const Call *call, char *parcel) {
    const Layout *layout = call->layout;
    for (i64 number = 0; number < layout->parcels; number++, parcel += layout->parcel)
        for (i64 i = 0; i < layout->count; i++) {
            const Entry *entry = &layout->entries[i];
            i64 bytes = present(entry->input, entry->piece, number);
            if (bytes) memcpy(parcel + entry->offset, call->inputs[i] + number * entry->piece, bytes);
            memset(parcel + entry->offset + bytes, 0, entry->piece - bytes);
        }
}

enum { POSTED, POSTED_TO_SLEEPERS, NO_SLOT };

EXPORT i64 hp_shmem_post(const Call *call) {
    const Group *group = call->layout->group;
    Board *own = group->boards[group->index];
    for (int slot = 0; slot < SLOTS; slot++) {
        i64 nobody = 0;
        if (!atomic_compare_exchange_strong(&own->readers[slot].count, &nobody, group->size)) continue;
        hp_shmem_pack(call, own->slots[slot]);
        /* A sleeper announces itself and then looks for the tag, so one of the two sees the other. */
        atomic_store(&own->tags[slot], call->tag);
        for (i64 rank = 0; rank < group->size; rank++)
            if (rank != group->index && atomic_load(&group->boards[rank]->sleepers)) return POSTED_TO_SLEEPERS;
        return POSTED;
    }
    return NO_SLOT;
}

EXPORT void hp_shmem_add_sleepers(const Group *group, i64 count) {
    atomic_fetch_add(&group->boards[group->index]->sleepers, count);
}

static int find(Board *board, i64 tag) {
    for (int slot = 0; slot < SLOTS; slot++)
        if (atomic_load(&board->tags[slot]) == tag) return slot;
    return -1;
}

/* Let a moment pass, or return 0 if the time is up. The first call sets the deadline. */
static int linger(const Group *group, i64 *deadline) {
    struct timespec clock;
    clock_gettime(CLOCK_MONOTONIC, &clock);
    i64 now = (i64)clock.tv_sec * 1000000000 + clock.tv_nsec;
    if (!*deadline) *deadline = now + SPIN_NANOSECONDS;
    if (group->is_crowded) sched_yield(); /* the missing rank may need this very core */
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
    return now < *deadline;
}

static void unpack(const Entry *entry, const char *const *parcels, i64 count, char *results) {
    for (i64 rank = 0; rank < count; rank++) {
        i64 bytes = present(entry->whole, entry->piece, rank);
        if (bytes) memcpy(results + entry->result + rank * entry->piece, parcels[rank] + entry->offset, bytes);
    }
}

/* Write the results and return 1, or do nothing and return 0 if some rank's data has not come.
 *
 * It waits for a moment, unless it is given `elsewhere`: the data of those ranks that are known to have had no slot. */
EXPORT i64 hp_shmem_finish(const Call *call, char *results, const char *const *elsewhere) {
    const Layout *layout = call->layout;
    const Group *group = layout->group;
    const char *parcels[group->size];
    int slots[group->size];
    i64 deadline = 0, start = layout->parcels > 1 ? group->index * layout->parcel : 0;
    for (i64 rank = 0; rank < group->size; rank++) {
        Board *board = group->boards[rank];
        while ((slots[rank] = find(board, call->tag)) < 0 && !(elsewhere && elsewhere[rank]))
            if (elsewhere || !linger(group, &deadline)) return 0;
        parcels[rank] = (slots[rank] < 0 ? elsewhere[rank] : board->slots[slots[rank]]) + start;
    }
    for (const Entry *entry = layout->entries; entry < layout->entries + layout->count; entry++)
        if (call->op == GATHER)
            unpack(entry, parcels, group->size, results);
        else
            hp_shmem_reduce(results + entry->result, parcels, group->size, entry->offset, entry->piece, entry->dtype,
                            call->op, call->scale);
    for (i64 rank = 0; rank < group->size; rank++)
        if (slots[rank] >= 0) atomic_fetch_sub(&group->boards[rank]->readers[slots[rank]].count, 1);
    return 1;
}
