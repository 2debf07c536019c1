/* A guard is the core's record of one group's links, timeout and failure. Every wait goes through
 * the guard, so a failure or a timeout ends every wait.
 *
 * One native thread, the watchdog, watches all guards. It needs no GIL, so it can release a stuck
 * stream even while the caller is blocked in the GPU's driver with the GIL held. */
#pragma once
#include "call_log.h"

/* A wait spins without yielding for BUSY_NS, and then yields its core until SPIN_NS. A system call
 * would evict the caller's working set from the cache, which costs more than a short wait does. */
#define BUSY_NS (100 * MICROSECOND)
#define SPIN_NS (200 * MICROSECOND)
/* How long after a failure a group's streams are released. A released stream writes garbage, so
 * news of the failure must reach the peers first. */
#define GRACE_NS (200 * MILLISECOND)

/* Why a guard has failed. */
typedef enum {
    OK,
    ABORTED, /* by Python, which keeps the reason */
    TIMED_OUT,
    PEER_CLOSED,
    PEER_FAILED,
    MISMATCH,
    INTERRUPTED, /* a signal handler or a callback raised */
    UNANNOUNCED, /* a graph was launched without the host's part of its replay */
} Cause;

/* A timeout that one call has in place of the group's. */
typedef struct OwnTimeout {
    struct OwnTimeout *next;
    uint32_t number;
    int64_t ns;
} OwnTimeout;

typedef struct Guard {
    _Atomic uint64_t failure; /* the first failure: its Cause, and the peer in the high 32 bits */
    _Atomic int64_t timeout_ns;
    OwnTimeout *_Atomic own_timeouts; /* in the order of their calls */
    Word retired;                     /* calls that the host has finished */
    uint32_t failed_in;               /* the oldest call that was unfinished at the failure */
    Counter bell;           /* advanced to wake the threads that move sends and receives */
    Word *_Atomic finished; /* calls that the device stream has finished, or NULL */
    Word enqueued;          /* calls that have been enqueued on that stream */
    Link *_Atomic links;
    /* Words that a kernel sets if its replay was not announced: the executor's and the mailbox's.
     */
    Word *_Atomic alarms[2];
    CallLog *_Atomic log; /* NULL until the group's first collective */
    char *job, *heading;  /* what the dumper needs to know of the group, or NULL; see dumper.h */

    /* Only the watchdog uses these fields. */
    struct Guard *next;
    uint32_t last_finished, releases;
    int64_t last_progress, failed_at;
} Guard;

/* A check that a long wait makes now and then, such as for Ctrl-C. It returns true to give up. */
typedef struct {
    bool (*check)(void *context);
    void *context;
} Interrupt;

/* How many collectives the process has enqueued on streams, in all of its groups. */
extern Word enqueued_collectives;

/* Puts the guard under the watchdog, which it starts if need be. Returns 0 or an errno. */
int guard_open(Guard *guard);
void guard_close(Guard *guard);
/* Frees what a closed guard has kept for dumps. */
void guard_free(Guard *guard);
void guard_add(Guard *guard, Link *link);
/* Takes a link out of the guard. No thread may be waiting on any of the guard's inline links. */
void guard_remove(Guard *guard, Link *link);
void guard_forget_all(void);
/* Records the failure unless there is an earlier one, marks all links, and ends all waits. */
void guard_fail(Guard *guard, Cause cause, int peer);

/* Fails the guard if a peer has marked one of its links as failed. The watchdog would do the same,
 * but only on its next round. */
void guard_poll(Guard *guard);

/* Notes the last call that has been enqueued on the stream, which the watchdog then samples. */
void guard_enqueue(Guard *guard, uint32_t number);
/* Brings the call log of a device's group up to date. */
void guard_sample(Guard *guard);
/* Sets `job` and `heading`, once. Returns false if out of memory. */
bool guard_describe(Guard *guard, const char *job, const char *heading);
/* Calls `visit` with each open guard. No guard can close meanwhile. */
void guard_visit_all(void (*visit)(Guard *guard, void *context), void *context);

/* Sets the timeout of one call, which must not have started. Returns false if out of memory. */
bool guard_time_call(Guard *guard, uint32_t number, int64_t ns);
/* The number of the oldest unfinished call, and its timeout. Neither changes after a failure. */
uint32_t guard_oldest_call(Guard *guard);
int64_t guard_timeout(Guard *guard);

static inline Cause guard_cause(Guard *guard) { return (Cause)(uint32_t)guard->failure; }
static inline int guard_peer(Guard *guard) { return (int32_t)(guard->failure >> 32); }

/* Waits for the link's other end to bring a counter to `target`. If the peer fails, leaves or takes
 * too long, this fails the guard. Returns the guard's cause, which is OK on success. */
Cause guard_wait_link(Guard *guard, Link *link, Counter *counter, uint32_t target,
                      const Interrupt *interrupt);

/* Waits up to `ns` for a counter of this process. Returns whether it reached `target`. */
bool counter_wait(Counter *counter, uint32_t target, bool polled, int64_t ns);

/* Advances the bell. Only one thread may call this at a time. */
void guard_ring(Guard *guard);

/* Releases a stream that waits for a failed link's counters, by setting them far ahead. Call it
 * again and again, with the next `round`, since the peer's stream may overwrite them. */
void link_release_stream(Link *link, uint32_t round);
