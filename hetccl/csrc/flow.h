/* A flow is one socket of one TCP link, in one direction. This is the inside of a pump (pump.h).
 *
 * A flow is a sequence of bytes that outlives its socket. The receiving end counts the bytes that
 * it has read, and reports that *position* on a second socket, where no unread message can hold the
 * report up. The sending end keeps every byte until then, so it can go on from any later position
 * on a new socket. A long stripe is kept where it is, which holds its slot. A short one is copied,
 * so that short calls wait for no acknowledgement. */
#pragma once
#include "pacer.h"
#include "pump.h"

enum { SEND, RECEIVE };
/* On the first socket, a stripe of up to this size is copied, and does not hold its slot. */
enum { SHORT_STRIPE_BYTES = 128 << 10 };

/* The header that precedes each stripe on the wire. */
typedef struct {
    Descriptor descriptor;
    uint32_t number, unused;
} Frame;

/* What a flow did on its turn, or else what it is waiting for. */
typedef enum {
    MOVED,
    BLOCKED, /* until the socket is ready */
    POLLING, /* until a counter moves, which wakes no thread */
    PACED,   /* until the pacer allows more */
    IDLE,    /* until the doorbell rings */
} State;

/* One direction's use of a socket. */
typedef struct {
    int fd;
    bool is_usable;  /* false before the first socket, after an error, and while it is replaced */
    bool is_blocked; /* trying it is pointless until a poll says that it is ready */
    size_t watched;  /* its index in the pump thread's last poll, or 0 */
} SocketUse;

/* The bytes of a sending flow that the peer may still need. From the position `acknowledged` up to
 * `copied` they are in the ring `copies`. The stripes in `held` follow. */
typedef struct {
    uint64_t acknowledged, copied;
    char *copies;
    Frame held[RING_SLOTS];
    int held_count;
    /* What has arrived of the next acknowledgements. */
    uint64_t reports[16];
    size_t report_bytes;
} Kept;

typedef struct Flow {
    struct Flow *next;
    Pump *pump;
    int stripe;
    SocketUse data, acks;
    uint64_t position; /* of the next byte to write or read */
    uint32_t cursor;   /* the number of the next message */
    bool ended;

    /* Only a sending flow uses this. */
    Kept kept;

    /* Only a receiving flow uses these. */
    Frame frame;
    size_t moved;      /* bytes that have arrived of the frame and its stripe */
    uint64_t reported; /* the position that was last acknowledged */
    bool admitted;
    bool is_last_socket; /* the peer has gone, so the flow ends with what the socket holds */
    int64_t hung_up_at;  /* when the peer was found to have closed the socket, or 0 */
} Flow;

/* The state of one link's sockets. */
struct Pump {
    Pump *next;
    Link *link;
    int sockets;
    uint32_t least_stripe_bytes;
    pthread_mutex_t lock;
    /* An inline link's stand-in for the lock of a receiving thread. */
    pthread_mutex_t receiving;
    int stripes_done[2][RING_SLOTS];
    uint32_t stripes_admitted[RING_SLOTS]; /* for each slot, a bit for each stripe */
    atomic_int open_receivers;
    Flow flows[2][MAX_SOCKETS];
    Outlet outlets[MAX_SOCKETS];
};

/* Makes a pump whose flows have no sockets and no threads yet. Returns NULL without memory. */
Pump *flows_new(Link *link, int sockets, uint32_t least_stripe_bytes);
void flows_free(Pump *pump);

/* Gives a flow one turn. The functions from here on need the lock of the flow's thread. */
State flow_advance(Flow *flow, int direction);

/* Whether a sending flow holds slots that only an acknowledgement will free. */
static inline bool flow_awaits_ack(const Flow *flow) {
    return flow->kept.held_count && flow->acks.is_usable && !flow->ended;
}

/* Reads the acknowledgements that have come for a sending flow, and frees what they cover. */
void flow_read_acks(Flow *flow);
/* Reports a receiving flow's position to the peer. */
void flow_acknowledge(Flow *flow);
/* Makes a sending flow go on from `position`. Returns false if it does not have that byte. */
bool flow_rewind(Flow *flow, uint64_t position);
/* Whether a sending flow's socket has taken every message that the rank has filled. */
bool flow_has_written_all(Flow *flow);

/* What flows need from the pump's threads. */
void pump_wake_sender(int stripe);
/* Frees the slots that the peer acknowledged before it left. */
void pump_read_last_acks(Pump *pump);
