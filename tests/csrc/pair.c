#include "pair.h"

#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

static void open_end(End *ends, int rank, size_t slot_bytes, bool is_inline) {
    End *end = &ends[rank];
    bool shared = !end->socket_count, borrows = shared && rank;
    size_t ring_bytes = RING_SLOTS * slot_bytes;
    LinkPage *page = borrows ? ends[0].link.page : allocate(sizeof *page);
    if (!borrows) link_page_init(page);
    char *tx = borrows ? ends[0].link.rx_slots : allocate(shared ? 2 * ring_bytes : ring_bytes);
    char *rx = borrows ? ends[0].link.tx_slots : shared ? tx + ring_bytes : allocate(ring_bytes);
    end->rank = rank;
    end->link = (Link){
        .page = page,
        .tx = &page->rings[rank],
        .rx = &page->rings[!rank],
        .tx_slots = tx,
        .rx_slots = rx,
        .slot_bytes = slot_bytes,
        .peer = !rank,
        .spins = rank,
        .trades = shared,
        .doorbell = -1,
        .lifeline = -1,
        .sent = COUNTER_START,
        .received = COUNTER_START,
        .is_inline = is_inline,
    };
    if (!shared) CHECK(end->pump = pump_start(&end->link, end->socket_count / 2, 256 << 10));
    for (int k = 0; k < end->socket_count; k++)
        CHECK(pump_resume(end->pump, k, end->sockets[k], 0));
    end->guard.timeout_ns = PATIENCE_NS;
    CHECK(!guard_open(&end->guard));
    guard_add(&end->guard, &end->link);
    runner_init(&end->runner, &end->guard);
}

static End *open_both(int sockets, size_t slot_bytes, int inline_ends) {
    End *ends = allocate(2 * sizeof *ends);
    for (int k = 0; k < 2 * sockets; k++) {
        int both[2];
        CHECK(!socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, both));
        for (int rank = 0; rank < 2; rank++)
            ends[rank].sockets[ends[rank].socket_count++] = both[rank];
    }
    for (int rank = 0; rank < 2; rank++) open_end(ends, rank, slot_bytes, rank < inline_ends);
    return ends;
}

End *pair_open(int sockets, size_t slot_bytes) { return open_both(sockets, slot_bytes, 0); }
End *pair_open_inline(int inline_ends, size_t slot_bytes) {
    return open_both(1, slot_bytes, inline_ends);
}

void end_leave(End *end) {
    if (end->pump) pump_stop(end->pump);
    end->pump = NULL;
    while (end->socket_count) close(end->sockets[--end->socket_count]);
}

void pair_close(End *ends) {
    bool shared = ends[0].link.page == ends[1].link.page;
    for (int rank = 0; rank < 2; rank++) guard_close(&ends[rank].guard);
    for (int rank = 0; rank < 2 - shared; rank++) {
        end_leave(&ends[rank]);
        free(ends[rank].link.page);
        free(ends[rank].link.tx_slots);
        if (!shared) free(ends[rank].link.rx_slots);
    }
    free(ends);
}

/* A prime period, so that a misplaced stripe shows. */
enum { PERIOD = 1021 };

static void make_pattern(char *pattern, uint32_t length, int64_t tag) {
    uint64_t state = (uint64_t)tag + length;
    for (uint32_t i = 0; i < PERIOD && i < length; i++) pattern[i] = (char)next_random(&state);
}

Cause end_send(End *end, uint32_t length, int64_t tag) {
    Link *link = &end->link;
    Cause cause =
        guard_wait_link(&end->guard, link, &link->tx->drained, link_room_target(link), NULL);
    if (cause) return cause;
    Descriptor descriptor = {.length = length, .tag = tag};
    /* Half of the messages that need no slot go without one. */
    char *own = tag & 2 && pump_sends_at_once(link, length) ? malloc(length + 1) : NULL;
    char pattern[PERIOD], *message = own ? own : link_tx_slot(link);
    make_pattern(pattern, length, tag);
    for (uint32_t at = 0; at < length; at += PERIOD)
        memcpy(message + at, pattern, length - at < PERIOD ? length - at : PERIOD);
    if (own)
        pump_hand_over_from(link, descriptor, own);
    else
        link_publish(link, descriptor);
    free(own);
    return OK;
}

Cause end_expect(End *end, uint32_t length, int64_t tag) {
    Link *link = &end->link;
    Cause cause =
        guard_wait_link(&end->guard, link, &link->rx->filled, link_message_target(link), NULL);
    if (cause) return cause;
    const Descriptor *got = ring_descriptor(link->rx, link->received);
    CHECK(got->length == length && got->tag == tag);
    char pattern[PERIOD], *slot = link_rx_slot(link);
    make_pattern(pattern, length, tag);
    for (uint32_t at = 0; at < length; at += PERIOD)
        CHECK(!memcmp(slot + at, pattern, length - at < PERIOD ? length - at : PERIOD));
    link_release(link);
    return OK;
}
