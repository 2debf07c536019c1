/* Waits whose core is shared: with the peer, or with a thread that never waits. */
#include <sched.h>

#include "cores.h"
#include "pair.h"
#include "pool.h"

TEST(yields_stop_beside_a_busy_thread_and_start_again) {
    crowd_core();
    free_core();
    EVENTUALLY(try_yield());
}

TEST(a_wait_spins_unless_the_writer_was_last_on_its_core) {
    cpu_set_t allowed;
    CHECK(!sched_getaffinity(0, sizeof allowed, &allowed));
    Counter counter = {0};
    Link link = {.spins = true};
    CHECK(link_may_spin(&link, &counter) && !link_may_spin(&(Link){0}, &counter));
    int writers = sched_getcpu();
    bind_to(writers);
    counter_set(&counter, 1);
    for (int core = 0; core < CPU_SETSIZE; core++) {
        if (!CPU_ISSET(core, &allowed)) continue;
        bind_to(core);
        CHECK(link_may_spin(&link, &counter) == (core != writers));
    }
    CHECK(!sched_setaffinity(0, sizeof allowed, &allowed));
}

enum { MESSAGES = 200, SLOT = 64 };

static void *exchange(void *argument) {
    End *end = argument;
    for (int tag = 0; tag < MESSAGES; tag++)
        CHECK(!end_send(end, SLOT, tag + end->rank) && !end_expect(end, SLOT, tag + !end->rank));
    return NULL;
}

TEST(messages_arrive_when_both_ends_share_a_busy_core) {
    End *ends = pair_open(0, SLOT);
    ends[0].link.spins = true;
    crowd_core();
    pthread_t peer = spawn(exchange, &ends[1]);
    exchange(&ends[0]);
    join(peer);
    free_core();
    pair_close(ends);
}

static void count_slowly(const void *counts, size_t piece) {
    nap((int64_t)(piece % 2 ? 50 : 400) * MICROSECOND);
    ((int *)counts)[piece]++;
}

TEST(the_pools_last_piece_wakes_a_caller_that_may_not_yield) {
    enum { JOBS = 40, PIECES = 4 };
    int counts[PIECES] = {0};
    crowd_core();
    pool_resize(FOR_CALLS, PIECES);
    int64_t start = now_ns();
    for (int job = 1; job <= JOBS; job++) {
        pool_run(FOR_CALLS, count_slowly, counts, PIECES);
        for (int piece = 0; piece < PIECES; piece++) CHECK(counts[piece] == job);
        CHECK(now_ns() - start < PATIENCE_NS);
    }
    pool_resize(FOR_CALLS, 1);
    free_core();
}
