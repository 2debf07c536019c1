/* A guard holds one group's links and its failure. Every wait goes through it, so every wait ends.
 *
 * A native thread, the watchdog, watches all guards. It needs no GIL, so it frees a stuck stream
 * even when the caller blocks in the driver while holding that. */
#pragma once
#include "channel.h"

typedef enum {
    OK,
    ABORTED, /* by Python, which knows why */
    TIMED_OUT,
    PEER_CLOSED,
    PEER_FAILED,
    MISMATCH,
    INTERRUPTED, /* a signal handler or a callback raised */
} Cause;

/* A timeout that one call has in place of the group's. */
typedef struct OwnTimeout {
    struct OwnTimeout *next;
    uint32_t number;
    int64_t ns;
} OwnTimeout;

typedef struct Guard {
    _Atomic uint64_t failure; /* the cause, and above it the peer; only the first is kept */
    _Atomic int64_t timeout_ns;
    OwnTimeout *_Atomic own_timeouts; /* in the order of their calls */
    Word retired;                     /* calls that the host has finished */
    uint32_t failed_in;               /* the oldest call that was unfinished at the failure */
    Counter bell;           /* rung to wake the thread that drives send and receive */
    Word *_Atomic finished; /* calls that the device stream has finished, or NULL */
    Word enqueued;          /* calls that it has been given */
    Link *_Atomic links;

    /* The watchdog's own. */
    struct Guard *next;
    uint32_t last_finished, releases;
    int64_t last_progress, failed_at;
} Guard;

/* Called now and then in a long wait. Returns true to give up. */
typedef struct {
    bool (*check)(void *context);
    void *context;
} Interrupt;

int guard_open(Guard *guard);
void guard_close(Guard *guard);
void guard_add(Guard *guard, Link *link);
void guard_forget_all(void);
void guard_fail(Guard *guard, Cause cause, int peer);

/* Fails the guard now if a peer has marked one of its links, and not at the watchdog's next round. */
void guard_poll(Guard *guard);

/* Gives a call that has yet to start its own timeout. Returns false if there is no memory. */
bool guard_time_call(Guard *guard, uint32_t number, int64_t ns);
/* The oldest unfinished call, and the timeout that it has. A failure stops both from changing. */
uint32_t guard_oldest_call(Guard *guard);
int64_t guard_timeout(Guard *guard);

static inline Cause guard_cause(Guard *guard) { return (Cause)(uint32_t)guard->failure; }
static inline int guard_peer(Guard *guard) { return (int32_t)(guard->failure >> 32); }

/* Waits for the link's other end to bring a counter to `target`, or fails the guard. */
Cause guard_wait_link(Guard *guard, Link *link, Counter *counter, uint32_t target,
                      const Interrupt *interrupt);

/* Waits up to `ns` for a counter of this process. Returns whether it reached `target`. */
bool counter_wait(Counter *counter, uint32_t target, bool polled, int64_t ns);

/* A number that changes when the bell rings or a send/receive link moves. */
uint32_t guard_activity(Guard *guard);
void guard_wait_activity(Guard *guard, uint32_t seen, int64_t waited_ns, int64_t ns);
