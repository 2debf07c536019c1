/* A call log has the times of a group's latest collectives, for dumps.
 *
 * A CPU rank reads the clock when it makes a call and when the call ends. On a device the host only
 * enqueues, so the watchdog *samples* the counters that the stream writes to host memory. It also
 * works out from them for which peers the stream is waiting. */
#pragma once
#include "channel.h"

enum { LOGGED_CALLS = 2048 };

/* Times are those of now_ns(), or 0 if unknown. */
typedef struct {
    Word number;
    _Atomic int64_t made;
    _Atomic int64_t began; /* when the stream was seen to hand over the call's first slot */
    _Atomic int64_t ended; /* only if the call succeeded */
} CallTimes;

/* A call's first hand-over of a slot, by which the watchdog sees that the stream has reached it. */
typedef struct {
    Link *link; /* NULL if the call uses no link */
    uint32_t message;
    bool receives;
    bool needs_peer; /* whether it comes only after a peer's message */
    bool by_host;    /* whether the host waits in the stream's place, and counts its own waits */
    /* A bit for each peer whose messages the stream awaits in the call: its rank modulo 64. */
    uint64_t senders;
} Opening;

/* An Opening as the watchdog reads it. */
typedef struct {
    Word *_Atomic counter;
    Word target;
    atomic_bool needs_peer, by_host;
    _Atomic uint64_t senders;
} WatchedOpening;

typedef struct {
    _Atomic int64_t calls; /* how many have been made */
    bool is_on_device;
    /* Only the thread that samples uses these three. */
    uint32_t finished, enqueued;
    int64_t sampled_at;
    CallTimes times[LOGGED_CALLS];
    WatchedOpening openings[LOGGED_CALLS];
} CallLog;

/* Logs the next call. */
static inline void call_log_add(CallLog *log, int64_t now) {
    int64_t number = atomic_load_explicit(&log->calls, memory_order_relaxed) + 1;
    CallTimes *times = &log->times[number % LOGGED_CALLS];
    if (log->is_on_device) STORE(log->openings[number % LOGGED_CALLS].counter, NULL);
    STORE(times->number, (uint32_t)number);
    STORE(times->made, now);
    STORE(times->began, 0);
    STORE(times->ended, 0);
    atomic_store_explicit(&log->calls, number, memory_order_release);
}

/* A call's entry, or NULL if a later call has taken its place. `log` may be NULL. */
static inline CallTimes *call_log_find(CallLog *log, uint32_t number) {
    CallTimes *times = log ? &log->times[number % LOGGED_CALLS] : NULL;
    return times && times->number == number ? times : NULL;
}

void call_log_watch(CallLog *log, uint32_t number, Opening opening);

/* Looks at a stream that has finished, and has been given, the calls up to those numbers. Returns
 * whether anything has changed since the last sample. */
bool call_log_sample(CallLog *log, uint32_t finished, uint32_t enqueued, Link *links);

/* When this rank's stream reached a call, whatever its peers did; or 0 if that cannot be seen. */
int64_t call_log_reached_at(CallLog *log, uint32_t number);
/* Whether that can be seen, but has not happened yet. */
bool call_log_is_unreached(CallLog *log, uint32_t number);
