#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include "pair.h"

enum { STRIPE = 256 << 10, MESSAGES = 60 };

/* Short runs between long messages let the first socket get well ahead of the others. */
static uint32_t length_of(int tag) {
    static const uint32_t LENGTHS[] = {0, 4 * STRIPE, 1, 2 * STRIPE - 1, 2 * STRIPE, 7, 0, 99,
                                       5, 4097,       3, 3 * STRIPE + 1, 64};
    return LENGTHS[(size_t)tag % COUNT(LENGTHS)];
}

static void *send_all_and_leave(void *argument) {
    End *end = argument;
    for (int tag = 0; tag < MESSAGES; tag++) CHECK(!end_send(end, length_of(tag), tag));
    CHECK(!guard_wait_link(&end->guard, &end->link, &end->link.tx->drained, end->link.sent, NULL));
    end_leave(end);
    return NULL;
}

TEST(all_that_a_peer_sent_before_it_left_arrives_in_order) {
    End *ends = pair_open(4, 4 * STRIPE);
    pthread_t sender = spawn(send_all_and_leave, &ends[0]);
    for (int tag = 0; tag < MESSAGES; tag++) CHECK(!end_expect(&ends[1], length_of(tag), tag));
    CHECK(end_expect(&ends[1], 0, 0) == PEER_CLOSED);
    join(sender);
    pair_close(ends);
}

static void exchange(End *ends, uint32_t length, int tag) {
    for (int rank = 0; rank < 2; rank++) CHECK(!end_send(&ends[rank], length, tag + rank));
    for (int rank = 0; rank < 2; rank++) CHECK(!end_expect(&ends[!rank], length, tag + rank));
}

static bool movers_are(int each_way) {
    return count_threads("hetccl-send") == each_way && count_threads("hetccl-receive") == each_way;
}

static void *send_and_expect_all(void *argument) {
    End *end = argument;
    for (int tag = 0; tag < 4 * MESSAGES; tag++) {
        CHECK(!end_send(end, length_of(tag), 2 * tag + end->rank));
        if (tag) CHECK(!end_expect(end, length_of(tag - 1), 2 * (tag - 1) + !end->rank));
    }
    return NULL;
}

/* Replaces a socket at both ends, which loses all that it held. */
static void replace_socket(End *ends, int index) {
    uint64_t received[2];
    int fresh[2];
    CHECK(!socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fresh));
    for (int rank = 0; rank < 2; rank++)
        CHECK(pump_suspend(ends[rank].pump, index, &received[rank]));
    for (int rank = 0; rank < 2; rank++) {
        CHECK(pump_resume(ends[rank].pump, index, fresh[rank], received[!rank]));
        close(ends[rank].sockets[index]);
        ends[rank].sockets[index] = fresh[rank];
    }
}

TEST(every_byte_arrives_once_though_sockets_are_replaced_at_any_moment) {
    uint64_t seed = 1;
    for (int stripes = 1; stripes <= 4; stripes += 3) {
        End *ends = pair_open(stripes, 4 * STRIPE);
        pthread_t ranks[] = {spawn(send_and_expect_all, &ends[0]),
                             spawn(send_and_expect_all, &ends[1])};
        int replaced = 0;
        for (; ends[0].link.received != COUNTER_START + 4 * MESSAGES - 1; replaced++) {
            replace_socket(ends, (int)(next_random(&seed) % (2 * (uint64_t)stripes)));
            usleep((useconds_t)(next_random(&seed) % 300));
        }
        for (int rank = 0; rank < 2; rank++) join(ranks[rank]);
        CHECK(replaced > 4);
        pair_close(ends);
    }
}

TEST(a_peer_cannot_ask_for_bytes_that_were_never_sent) {
    End *ends = pair_open(1, 64);
    exchange(ends, 64, 0);
    uint64_t received;
    CHECK(pump_suspend(ends[0].pump, 0, &received));
    CHECK(!pump_resume(ends[0].pump, 0, ends[0].sockets[0], received + 1));
    CHECK(ends[0].link.page->failed && !pump_suspend(ends[0].pump, 0, &received));
    pair_close(ends);
}

TEST(each_mover_ends_with_the_last_pump_that_uses_it) {
    int before = count_descriptors();
    End *narrow = pair_open(1, 64), *wide = pair_open(MAX_SOCKETS, 64);
    CHECK(movers_are(MAX_SOCKETS));
    end_leave(&wide[0]);
    CHECK(movers_are(MAX_SOCKETS) && wide[0].link.doorbell == -1);
    pair_close(wide);
    CHECK(count_descriptors() == before + 4 + 2);
    EVENTUALLY(movers_are(1));
    exchange(narrow, 64, 0);
    pair_close(narrow);
    CHECK(count_descriptors() == before);
    EVENTUALLY(movers_are(0));
}

static void *come_and_go(void *seed) {
    for (int round = 0; round < 16; round++) {
        uint32_t length = round == 7 ? 2 * STRIPE : 1000;
        End *ends = pair_open(1 + (int)(next_random(seed) % 3), length);
        exchange(ends, length, round);
        /* Left in flight. */
        CHECK(!end_send(&ends[round % 2], length, round));
        pair_close(ends);
    }
    return NULL;
}

TEST(pumps_start_and_stop_at_once_and_beside_one_that_runs) {
    for (int beside = 0; beside < 2; beside++) {
        End *steady = beside ? pair_open(2, 2 * STRIPE) : NULL;
        uint64_t seeds[] = {1, 2, 3};
        pthread_t threads[COUNT(seeds)];
        for (size_t i = 0; i < COUNT(seeds); i++) threads[i] = spawn(come_and_go, &seeds[i]);
        for (int tag = 0; steady && tag < 100; tag++)
            exchange(steady, tag % 8 ? 50 : 2 * STRIPE, tag);
        for (size_t i = 0; i < COUNT(seeds); i++) join(threads[i]);
        if (steady) pair_close(steady);
    }
}

static void *ring_until_dropped(void *argument) {
    Link *link = argument;
    while (link->doorbell >= 0) {
        link_ring_doorbell(link);
        sched_yield();
    }
    return NULL;
}

TEST(a_late_ring_reaches_no_descriptor_that_took_the_doorbells_number) {
    for (int round = 0; round < 20; round++) {
        int ends_of_pipe[2];
        CHECK(!pipe2(ends_of_pipe, O_NONBLOCK));
        End *ends = pair_open(1, 64);
        int doorbell = ends[0].link.doorbell;
        pthread_t ringer = spawn(ring_until_dropped, &ends[0].link);
        exchange(ends, 8, round);
        end_leave(&ends[1]);
        end_leave(&ends[0]);
        CHECK(fcntl(ends_of_pipe[1], F_DUPFD, doorbell) == doorbell);
        guard_fail(&ends[0].guard, ABORTED, -1);
        join(ringer);
        CHECK(read(ends_of_pipe[0], &(char){0}, 1) < 0 && errno == EAGAIN);
        pair_close(ends);
        close(doorbell);
        close(ends_of_pipe[0]);
        close(ends_of_pipe[1]);
    }
}

TEST(a_pump_that_runs_out_of_descriptors_leaves_no_mover) {
    End *ends = pair_open(0, 64);
    struct rlimit usual;
    CHECK(!getrlimit(RLIMIT_NOFILE, &usual));
    int before = count_descriptors(), lowest_free = dup(STDERR_FILENO);
    close(lowest_free);
    CHECK(!setrlimit(RLIMIT_NOFILE, &(struct rlimit){(rlim_t)lowest_free + 5, usual.rlim_max}));
    Pump *pump = pump_start(&ends[0].link, MAX_SOCKETS, STRIPE);
    int error = errno;
    CHECK(!setrlimit(RLIMIT_NOFILE, &usual));
    CHECK(!pump && error == EMFILE && count_descriptors() == before);
    EVENTUALLY(movers_are(0));
    pair_close(ends);
}
