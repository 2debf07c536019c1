/* A meter measures how fast a mover sends a channel's long messages, with the sender's clock alone.
 *
 * It times runs of consecutive messages. A run's bytes over its whole time is a rate that the link
 * has certainly reached. Its bytes over only the time in which a message was queued is a rate that
 * the link, or its receiver, did not exceed. Each period keeps its best run, so that a late
 * receiver or a brief stall does not count. */
#pragma once
#include "system.h"

enum {
    /* A run must be longer than the ring, and than what a socket's buffer takes at once. */
    RUN_MESSAGES = 8,
    RUN_BYTES = 8 << 20,
    METER_PERIODS = 4,
    /* Between these sizes, a message is long if it fills a quarter of its slot. */
    LEAST_METERED_BYTES = 32 << 10,
    ALWAYS_METERED_BYTES = 1 << 20,
};
#define METER_PERIOD_NS (250 * MILLISECOND)

/* Rates are in bytes a second. Only the mover uses the fields that are not atomic. */
typedef struct {
    Word least_bytes; /* shorter messages are bound by latency, and are left out */
    /* The highest rate that the link has reached in each of METER_PERIODS periods in a row, and the
     * highest that it can have had in the latest such periods. Both are 0 until known. */
    _Atomic float best, latest;
    /* When a CPU rank last filled a slot of the empty ring. A device leaves this 0. */
    _Atomic int64_t filled_at;
    uint32_t messages, periods;
    bool is_queued; /* whether the next message was waiting when the last one left */
    int64_t bytes, run_start, last_left, queued_ns, period_start;
    float reached[METER_PERIODS], limit[METER_PERIODS];
} Meter;

static inline void meter_end_period(Meter *meter, int64_t now) {
    float reached = meter->reached[0], limit = meter->limit[0];
    for (int i = 1; i < METER_PERIODS; i++) {
        if (meter->reached[i] < reached) reached = meter->reached[i];
        if (meter->limit[i] > limit) limit = meter->limit[i];
    }
    if (reached > meter->best) meter->best = reached;
    if (reached) meter->latest = limit;
    uint32_t next = ++meter->periods % METER_PERIODS;
    meter->reached[next] = meter->limit[next] = 0;
    meter->period_start = now;
}

static inline void meter_keep_best(float *best, int64_t bytes, int64_t ns) {
    float rate = (float)bytes * 1e9f / (float)(ns + 1);
    if (rate > *best) *best = rate;
}

/* Notes that a long message has left at time `now`, and whether another is waiting to follow. */
static inline void meter_note(Meter *meter, uint32_t bytes, bool is_queued, int64_t now) {
    if (meter->run_start) {
        meter->messages++;
        meter->bytes += bytes;
        int64_t since = meter->is_queued ? meter->last_left : meter->filled_at;
        if (since >= meter->last_left) meter->queued_ns += now - since;
    } else {
        meter->run_start = meter->period_start = now;
    }
    meter->last_left = now;
    meter->is_queued = is_queued;
    if (meter->messages < RUN_MESSAGES || meter->bytes < RUN_BYTES) return;
    uint32_t period = meter->periods % METER_PERIODS;
    meter_keep_best(&meter->reached[period], meter->bytes, now - meter->run_start);
    meter_keep_best(&meter->limit[period], meter->bytes, meter->queued_ns);
    meter->messages = 0;
    meter->bytes = meter->queued_ns = 0;
    meter->run_start = now;
    if (now - meter->period_start >= METER_PERIOD_NS) meter_end_period(meter, now);
}
