/* A channel is a ring of slots and two counters. A link is one channel in each direction. */
#pragma once
#include <stdalign.h>

#include "system.h"

enum { RING_SLOTS = 4 };

/* Counters start just short of their wrap, so that every job exercises it. */
#define COUNTER_START UINT32_C(0xFFFFFFF0)

typedef struct {
    alignas(128) Word value;
    Word sleeping; /* set by a waiter that wants a futex wake */
} Counter;

/* A device writes `length` and `stamp` with one 64-bit store. */
typedef struct {
    uint32_t length; /* bytes */
    uint32_t stamp;  /* the call's number and signature; for send/receive, the kind of message */
    int64_t tag;
    uint64_t total;
    uint64_t transfer;
} Descriptor;

typedef struct {
    Counter filled, drained;
    struct {
        alignas(64) Descriptor descriptor;
        uint32_t place; /* on a link that trades slots: which of the two rings' this one is now */
    } slots[RING_SLOTS];
    Word booked; /* for a mover: where `filled` will get to with no further doorbell */
    Word closed; /* its producer has gone; what that sent can still be read */
} Ring;

/* Host memory that both ends see: two processes, or a process and its mover. */
typedef struct {
    Ring rings[2];
    alignas(128) Word failed;
} LinkPage;

typedef struct Link {
    LinkPage *page;
    Ring *tx, *rx;
    char *tx_slots, *rx_slots;
    size_t slot_bytes;
    int peer;
    bool polled;         /* a device bumps the other end's counters, which wakes no thread */
    bool spins;          /* whatever bumps them runs without this thread's core */
    bool trades;         /* both rings are one shared array, and both ends are run by the core */
    bool traded;         /* the next slot to fill came by a trade, so it is in this core's cache */
    bool drafting;       /* the next message to send is partly written */
    atomic_int doorbell; /* an eventfd that wakes the mover, or -1 */
    atomic_int ringers;  /* threads that may be writing to it */
    /* Messages that this end has sent and taken, or has queued on a device to send and take. */
    Word sent, received;
    /* With a mover: by slot, where a message lies that is sent in place, or NULL. */
    struct Pump *pump;
    const char *lent[RING_SLOTS];
    bool lending;
    bool is_bulk; /* its messages yield to those of other links */
    bool driven;  /* there is no core to spare, so the thread that waits moves its messages */

    struct Link *next;    /* in its guard */
    int lifeline;         /* a socket that hangs up when the other end goes, or -1 */
    atomic_bool streamed; /* a device stream waits on its counters */
    bool point_to_point;
} Link;

void link_page_init(LinkPage *page);
void counter_set(Counter *counter, uint32_t value);
void link_ring_doorbell(Link *link);
/* Once this returns, no thread writes to the doorbell for this link, so it may be closed. */
void link_drop_doorbell(Link *link);
void link_page_close(LinkPage *page, Ring *rx);
void link_page_fail(LinkPage *page);

static inline Descriptor *ring_descriptor(Ring *ring, uint32_t number) {
    return &ring->slots[number % RING_SLOTS].descriptor;
}

static inline char *link_slot(const Link *link, char *slots, uint32_t number) {
    return slots + (number % RING_SLOTS) * link->slot_bytes;
}

/* The counter values that let this end send, or take, its next message. */
static inline uint32_t link_room_target(Link *link) { return link->sent + 1 - RING_SLOTS; }
static inline uint32_t link_message_target(Link *link) { return link->received + 1; }

static inline bool link_has_room(Link *link) {
    return reached(link->tx->drained.value, link_room_target(link));
}

static inline bool link_has_message(Link *link) {
    return reached(link->rx->filled.value, link_message_target(link));
}

/* Where the next message to send, or to take, lies. */
char *link_tx_slot(Link *link);
char *link_rx_slot(Link *link);

/* Exchanges the memory of those two slots. Both must be this end's, and the first empty.
 *
 * What this core has just read is in its cache, so writing there takes no lines from the peer's. */
void link_trade(Link *link);

/* Hand the current slot to the other end. `link_fill` does not tell the mover. */
void link_fill(Link *link, Descriptor descriptor);
void link_publish(Link *link, Descriptor descriptor);
void link_release(Link *link);
