#include "check.h"
#include "pool.h"

enum { PIECES = 37 };

static void count_piece(const void *job, size_t piece) {
    if (piece % 16 == 0) nap(10 * MICROSECOND);
    ((int *)job)[piece]++;
}

static void run_job(void) {
    int *counts = allocate(PIECES * sizeof *counts);
    pool_run(FOR_CALLS, count_piece, counts, PIECES);
    for (int piece = 0; piece < PIECES; piece++) CHECK(counts[piece] == 1);
    free(counts);
}

TEST(the_pool_grows_shrinks_and_ends) {
    static const int SIZES[] = {3, 5, 2, 1, 4, 0, 2, 1};
    for (size_t index = 0; index < COUNT(SIZES); index++) {
        pool_resize(FOR_CALLS, SIZES[index]);
        run_job();
        EVENTUALLY(count_threads("hetccl-pool") == (SIZES[index] ? SIZES[index] - 1 : 0));
        /* Long enough for the helpers to fall asleep. */
        if (index % 2) nap(5 * MILLISECOND);
    }
}

static void *run_jobs(void *running) {
    for (int job = 0; job < 150; job++) run_job();
    --*(atomic_int *)running;
    return NULL;
}

TEST(the_pool_is_resized_under_two_callers) {
    atomic_int running = 2;
    pthread_t callers[] = {spawn(run_jobs, &running), spawn(run_jobs, &running)};
    for (int turn = 0; running; turn++) {
        pool_resize(FOR_CALLS, 1 + turn % 4);
        nap(300 * MICROSECOND);
    }
    for (size_t index = 0; index < COUNT(callers); index++) join(callers[index]);
    pool_resize(FOR_CALLS, 1);
}
