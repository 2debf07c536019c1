#include "pages.h"

#include <errno.h>
#include <string.h>
#include <sys/uio.h>

#include "bypass.h"
#include "pool.h"
#include "system.h"

/* As much of CUDA as items.cu uses. */
#define __device__ static inline __attribute__((always_inline))
#define __fadd_rn(one, other) ((one) + (other))
#define __fmul_rn(one, other) ((one) * (other))

typedef union {
    unsigned bits;
    float value;
} Number;

#define __uint_as_float(given) ((Number){.bits = (given)}.value)
#define __float_as_uint(given) ((Number){.value = (given)}.bits)

#include "../kv/engine/items.cu"

_Static_assert(sizeof(Copy) == COPY_WORDS * sizeof(Index), "a copy is given as its fields");

/* Each bypassing copy ends with a fence, which only a long run pays for. */
enum { ITEMS_A_PIECE = 8, MOST_RUNS = 256, LEAST_BYPASSING_BYTES = 4096 };

typedef struct {
    Copy copy;
    pid_t pid;
    atomic_int *error;
} Job;

/* Runs that have yet to be read from another process. */
typedef struct {
    struct iovec own[MOST_RUNS], theirs[MOST_RUNS];
    size_t count, bytes;
} Runs;

static void read_runs(const Job *job, Runs *runs) {
    if (!runs->count) return;
    ssize_t got = process_vm_readv(job->pid, runs->own, runs->count, runs->theirs, runs->count, 0);
    if (got != (ssize_t)runs->bytes) *job->error = got < 0 ? errno : EFAULT;
    runs->count = runs->bytes = 0;
}

static void copy_run(const Job *job, Runs *runs, char *target, char *source, size_t bytes) {
    if (job->pid) {
        runs->own[runs->count] = (struct iovec){target, bytes};
        runs->theirs[runs->count] = (struct iovec){source, bytes};
        runs->bytes += bytes;
        if (++runs->count == MOST_RUNS) read_runs(job, runs);
    } else if (job->copy.target_blocks && bytes >= LEAST_BYPASSING_BYTES) {
        bypass_copy(target, source, bytes);
    } else {
        memcpy(target, source, bytes);
    }
}

static void copy_box(const Job *job, Runs *runs, const Box box, float factor) {
    bool is_plain = has_runs(&box);
    unsigned steps = is_plain ? 1 : box.inner;
    size_t bytes = (size_t)box.source.itemsize * (is_plain ? box.inner : 1);
    for (unsigned outer = 0; outer < box.outer; outer++) {
        for (unsigned middle = 0; middle < box.middle; middle++) {
            for (unsigned inner = 0; inner < steps; inner++) {
                Index source = address_of(&box.source, outer, middle, inner);
                Index target = address_of(&box.target, outer, middle, inner);
                if (is_plain || job->pid)
                    copy_run(job, runs, (char *)target, (char *)source, bytes);
                else
                    move_element(&box, factor, source, target);
            }
        }
    }
}

static void copy_piece(const void *given, size_t piece) {
    const Job *job = given;
    const Copy *copy = &job->copy;
    Runs runs;
    runs.count = runs.bytes = 0;
    Index first = copy->first + (Index)piece * ITEMS_A_PIECE;
    for (Index item = first; item < least(first + ITEMS_A_PIECE, copy->end); item++) {
        const Plane *plane = copy->planes + item % copy->plane_count;
        for (Index token = first_token(copy, item), end = end_token(copy, item); token < end;) {
            Box box = box_at(copy, plane, token, end);
            copy_box(job, &runs, box, __uint_as_float((unsigned)plane->factor_bits));
            token += box.tokens;
        }
    }
    read_runs(job, &runs);
}

int pages_copy(const long long words[COPY_WORDS], pid_t pid) {
    atomic_int error = 0;
    Job job = {.pid = pid, .error = &error};
    memcpy(&job.copy, words, sizeof job.copy);
    size_t items = (size_t)(job.copy.end - job.copy.first);
    pool_run(FOR_PAGES, copy_piece, &job, (items + ITEMS_A_PIECE - 1) / ITEMS_A_PIECE);
    return error;
}
