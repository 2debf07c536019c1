/* Channels and links, which carry messages between two ranks.
 *
 * A channel is a ring of slots and two counters. The sender writes a message to a slot and advances
 * `filled`; the receiver reads the slot and advances `drained`. A link is one channel in each
 * direction.
 *
 * Two ranks that can share memory use the same slots and counters. Otherwise each rank has its own,
 * and a "mover" carries the messages between them. A mover is a TCP pump (pump.h) or the RDMA proxy
 * (relay.h). */
#pragma once
#include <stdalign.h>

#include "meter.h"

enum { RING_SLOTS = 4 };

/* Counters start just below 2^32, so that every job tests the code that handles their wrap. */
#define COUNTER_START UINT32_C(0xFFFFFFF0)

typedef struct {
    alignas(128) Word value;
    Word sleeping; /* set by a waiter that wants a futex wake */
    Word core;     /* where the last thread to set `value` ran, by own_core(); 0 if none has */
    atomic_bool is_metered; /* it is the `drained` of a ring whose meter runs */
} Counter;

/* The header of the message in a slot. A device writes `length` and `stamp` with one 64-bit store.
 * The other fields are for the control link of send and receive (p2p/control.c), and for the links
 * of KV endpoints (kv/engine/sender.py). */
typedef struct {
    uint32_t length; /* bytes */
    uint32_t stamp;  /* the call's number and signature; for send/receive, the kind of message */
    int64_t tag;
    uint64_t total;
    uint64_t transfer;
} Descriptor;

/* Flags in a descriptor's `length`, for a message that uses registered memory in place. The RDMA
 * proxy clears them before it sends the descriptor; see transports/rdma/proxy/in_place.py. */
enum {
    IS_LENT = 1 << 28, /* the data is at `source`, and not in the slot */
    LANDS = 1 << 29,   /* it goes to byte `landing` of the tensor that the peer has offered */
    IS_OFFER = 1 << 30 /* it is empty, and offers the peer the tensor at `source` */
};

/* A *name* says where a byte of registered memory is: its segment's number, shifted left by this
 * many bits, plus its offset there. No byte has the name 0. */
enum { OFFSET_BITS = 40 };

/* What the proxy needs for a message with those flags. An offer's `landing` has the size of the
 * tensor and, above OFFSET_BITS, the number of messages that will land there. */
typedef struct {
    uint64_t source; /* a name */
    uint64_t landing;
} InPlace;

/* One channel's counters and descriptors. The slots' data lies elsewhere, perhaps on a device. */
typedef struct {
    Counter filled, drained;
    struct {
        alignas(64) Descriptor descriptor;
        InPlace in_place;
        uint32_t place; /* on a link that trades: the index of this slot's memory in both rings */
    } slots[RING_SLOTS];
    Word booked; /* tells a mover how far `filled` will advance without another doorbell */
    Word closed; /* the sender has gone; messages that it has sent can still be read */
    Meter meter;
} Ring;

/* A link's shared state, in host memory that two ranks map, or a rank and its mover. */
typedef struct {
    Ring rings[2];
    alignas(128) Word failed;
} LinkPage;
_Static_assert(sizeof(LinkPage) <= 2048, "the RDMA proxy uses the rest of the page");

/* What a link has carried, for the statistics. A device's calls count once they are enqueued. */
typedef struct {
    _Atomic uint64_t calls;
    _Atomic uint64_t bytes[2]; /* sent, and received */
    _Atomic uint64_t waited_ns;
} LinkCounts;

/* The bytes that a rank has lately received on a link, for each second that it waited there. Only
 * the watchdog uses the fields other than `rate`. */
typedef struct {
    _Atomic float rate;
    uint64_t counted_bytes, counted_ns;
    double bytes, ns;
} Intake;

/* One rank's end of a link. It sends on the `tx` channel, and receives on the `rx` channel. */
typedef struct Link {
    LinkPage *page;
    Ring *tx, *rx;
    char *tx_slots, *rx_slots;
    size_t slot_bytes;
    int peer;
    bool polled;         /* the peer's device advances the counters, which wakes no thread */
    bool spins;          /* a wait may spin, as the other end does not need this thread's core */
    bool trades;         /* link_trade is allowed: two CPU ranks share both rings as one array */
    bool traded;         /* the next slot to fill came from a trade, so is in this core's cache */
    bool drafting;       /* the next message to send is partly written */
    atomic_int doorbell; /* an eventfd that wakes the mover, or -1 */
    atomic_int ringers;  /* how many threads may be writing to the doorbell */
    /* How many messages this end has sent and received, counting those enqueued on a stream. */
    Word sent, received;
    /* The link's TCP pump, or NULL. */
    struct Pump *pump;
    /* For each slot, the address of a message that the pump sends straight from a tensor, or NULL
     * if the message is in the slot. */
    const char *lent[RING_SLOTS];
    bool lending;   /* the current call has lent the mover some of a tensor's memory */
    bool is_bulk;   /* its messages give way to those of other links; see pacer.h */
    bool is_inline; /* an inline link: with no core to spare, the waiting thread moves its messages
                     */

    struct Link *next;    /* the next link in the guard's list */
    int lifeline;         /* a socket that hangs up when the other end goes, or -1 */
    atomic_bool streamed; /* a device stream waits on its counters */
    atomic_bool is_booked; /* a device's collectives use it; see booking.h */
    LinkCounts counts;
    Intake intake;
} Link;

void link_page_init(LinkPage *page);
/* Has the link's mover time the messages that it sends; see meter.h. */
void link_start_meter(Link *link);
void link_update_intake(Link *link);
/* Stores a counter's value, and wakes any thread that sleeps on the counter. */
void counter_set(Counter *counter, uint32_t value);
/* Sleeps while the counter's value is `seen`, for at most `ns`. */
void counter_sleep(Counter *counter, uint32_t seen, int64_t ns);

/* Counters on all of which a thread is about to sleep, with the values that it has seen. */
enum { MOST_SLEEP_COUNTERS = 128 };
typedef struct {
    size_t count; /* may exceed the most */
    Counter *counters[MOST_SLEEP_COUNTERS];
    uint32_t seen[MOST_SLEEP_COUNTERS];
} Sleep;

void sleep_add(Sleep *sleep, Counter *counter);
/* Sleeps until one of the counters changes, for at most `ns`. If there are too many, or Linux is
 * older than 5.16, only the first can end the sleep, which then lasts at most `poll_ns`. */
void sleep_run(const Sleep *sleep, int64_t ns, int64_t poll_ns);

/* Tells the link's mover, if it has one, to look for new messages or a failure. */
void link_ring_doorbell(Link *link);
/* Detaches the doorbell, and waits until no thread is ringing it for this link. The caller may then
 * close the eventfd. */
void link_drop_doorbell(Link *link);
/* How long a mover may sleep before it next polls a counter that wakes no thread. One that is
 * `awake` only yields its core, as NCCL's proxy does, unless another thread keeps that core busy
 * or the wait is very long. */
int64_t mover_pause(bool awake, int64_t waited_ns);
/* Marks the sender on `rx` as gone, and wakes all waiters. */
void link_page_close(LinkPage *page, Ring *rx);
/* Marks the link as failed, for both of the processes that map the page, and wakes all waiters. */
void link_page_fail(LinkPage *page);

static inline Descriptor *ring_descriptor(Ring *ring, uint32_t number) {
    return &ring->slots[number % RING_SLOTS].descriptor;
}

static inline InPlace *ring_in_place(Ring *ring, uint32_t number) {
    return &ring->slots[number % RING_SLOTS].in_place;
}

static inline uint64_t link_peer_bit(const Link *link) { return UINT64_C(1) << (link->peer & 63); }

static inline char *link_slot(const Link *link, char *slots, uint32_t number) {
    return slots + (number % RING_SLOTS) * link->slot_bytes;
}

/* Whether a wait for one of the link's counters may spin. It may not if the counter's writer last
 * ran on this thread's core, since the writer probably needs that core to go on. */
static inline bool link_may_spin(const Link *link, Counter *counter) {
    uint32_t core = atomic_load_explicit(&counter->core, memory_order_relaxed);
    return link->spins && !(core && core == own_core());
}

/* The counter values that this end must wait for before it sends, or receives, its next message. */
static inline uint32_t link_room_target(Link *link) { return link->sent + 1 - RING_SLOTS; }
static inline uint32_t link_message_target(Link *link) { return link->received + 1; }

static inline bool link_has_room(Link *link) {
    return reached(link->tx->drained.value, link_room_target(link));
}

static inline bool link_has_message(Link *link) {
    return reached(link->rx->filled.value, link_message_target(link));
}

/* The address of the slot for the next message to send, or to receive. */
char *link_tx_slot(Link *link);
char *link_rx_slot(Link *link);

/* Swaps the memory of the next slot to send with that of the slot just received. This end must hold
 * both slots, and the slot to send must be empty.
 *
 * The memory just read is in this core's cache, so writing the next message there takes no cache
 * lines from the peer's core. */
void link_trade(Link *link);

/* Both hand the slot just written to the other end. Only `link_publish` also wakes the mover. */
void link_fill(Link *link, Descriptor descriptor);
void link_publish(Link *link, Descriptor descriptor);
/* Gives the slot just read back to the sender. */
void link_release(Link *link);
