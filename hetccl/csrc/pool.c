#include "pool.h"

#include <stdalign.h>

#include "system.h"

enum { MAX_HELPERS = 255 };

typedef struct {
    pthread_mutex_t busy;
    atomic_int wanted_helpers;
    int helpers;
    pthread_t helper_threads[MAX_HELPERS];

    void (*work)(const void *, size_t);
    const void *job;
    Word round;
    Word sleepers;
    atomic_bool dismissed;
    /* A thread reads `work` and `job` only after it has claimed a piece, since pool_run cannot
     * return while a claimed piece is unfinished. */
    alignas(128) _Atomic int64_t unclaimed;
    alignas(128) Word unfinished;
    atomic_bool caller_sleeps;
} Pool;

static Pool pools[POOLS] = {{.busy = PTHREAD_MUTEX_INITIALIZER},
                            {.busy = PTHREAD_MUTEX_INITIALIZER}};

static void take_pieces(Pool *pool) {
    int64_t left = pool->unclaimed;
    while (left > 0) {
        if (!atomic_compare_exchange_weak(&pool->unclaimed, &left, left - 1)) continue;
        pool->work(pool->job, (size_t)left - 1);
        if (!--pool->unfinished && pool->caller_sleeps) word_wake(&pool->unfinished);
        left = pool->unclaimed;
    }
}

static void *helper(void *given) {
    for (Pool *pool = given;;) {
        uint32_t round = pool->round;
        if (pool->dismissed) return NULL;
        take_pieces(pool);
        /* Yield for a while before sleeping: a collective's next step usually comes sooner than a
         * sleeping thread could be woken. */
        for (int64_t start = now_ns(); pool->round == round;) {
            if (now_ns() - start < 300 * MICROSECOND && try_yield()) continue;
            pool->sleepers++;
            word_sleep(&pool->round, round, 60000 * MILLISECOND);
            pool->sleepers--;
        }
    }
}

static void start_helpers(Pool *pool) {
    while (pool->helpers < pool->wanted_helpers &&
           !start_thread(&pool->helper_threads[pool->helpers], "hetccl-pool", helper, pool))
        pool->helpers++;
}

static void dismiss_helpers(Pool *pool) {
    pool->dismissed = true;
    pool->round++;
    word_wake(&pool->round);
    while (pool->helpers) pthread_join(pool->helper_threads[--pool->helpers], NULL);
    pool->dismissed = false;
}

void pool_resize(PoolUse use, int threads) {
    Pool *pool = &pools[use];
    pool->wanted_helpers = threads < 1 ? 0 : threads > MAX_HELPERS ? MAX_HELPERS : threads - 1;
    pthread_mutex_lock(&pool->busy);
    if (pool->helpers > pool->wanted_helpers) dismiss_helpers(pool);
    pthread_mutex_unlock(&pool->busy);
}

void pool_forget_all(void) {
    for (Pool *pool = pools; pool < pools + POOLS; pool++) {
        pthread_mutex_init(&pool->busy, NULL);
        pool->helpers = 0;
        pool->unclaimed = 0;
        pool->sleepers = 0;
        pool->dismissed = false;
    }
}

static void await_pieces(Pool *pool) {
    for (uint32_t left; (left = pool->unfinished);) {
        if (try_yield()) continue;
        pool->caller_sleeps = true;
        word_sleep(&pool->unfinished, left, 60000 * MILLISECOND);
        pool->caller_sleeps = false;
    }
}

void pool_run(PoolUse use, void (*work)(const void *, size_t), const void *job, size_t pieces) {
    Pool *pool = &pools[use];
    if (pieces < 4 || pool->wanted_helpers < 1 || pthread_mutex_trylock(&pool->busy)) {
        for (size_t piece = 0; piece < pieces; piece++) work(job, piece);
        return;
    }
    start_helpers(pool);
    pool->work = work;
    pool->job = job;
    pool->unfinished = (uint32_t)pieces;
    pool->unclaimed = (int64_t)pieces;
    pool->round++;
    if (pool->sleepers) word_wake(&pool->round);
    take_pieces(pool);
    await_pieces(pool);
    pthread_mutex_unlock(&pool->busy);
}
