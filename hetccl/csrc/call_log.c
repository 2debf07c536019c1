#include "call_log.h"

void call_log_watch(CallLog *log, uint32_t number, Opening opening) {
    Link *link = opening.link;
    if (!link || !call_log_find(log, number)) return;
    WatchedOpening *watched = &log->openings[number % LOGGED_CALLS];
    STORE(watched->target, opening.message + 1);
    STORE(watched->needs_peer, opening.needs_peer);
    STORE(watched->by_host, opening.by_host);
    STORE(watched->senders, opening.senders);
    Counter *counter = opening.receives ? &link->rx->drained : &link->tx->filled;
    atomic_store_explicit(&watched->counter, &counter->value, memory_order_release);
}

int64_t call_log_reached_at(CallLog *log, uint32_t number) {
    CallTimes *times = call_log_find(log, number);
    return times && !log->openings[number % LOGGED_CALLS].needs_peer ? times->began : 0;
}

bool call_log_is_unreached(CallLog *log, uint32_t number) {
    CallTimes *times = call_log_find(log, number);
    WatchedOpening *opening = times ? &log->openings[number % LOGGED_CALLS] : NULL;
    return opening && opening->counter && !opening->needs_peer && !times->began;
}

/* Whether a stream has no slot for the next message that it is to receive, or send, on a link. */
static bool holds_up(Link *link, uint64_t senders) {
    if (!link->is_booked) return false;
    uint32_t arrived = link->rx->filled.value, written = link->tx->filled.value;
    bool is_empty = arrived == link->rx->drained.value && !reached(arrived, link->received);
    bool is_full = written - link->tx->drained.value >= RING_SLOTS && written != link->sent;
    return is_full || (is_empty && senders & link_peer_bit(link));
}

/* Shares `ns` equally among the links that hold the stream up. */
static void count_wait(Link *links, uint64_t senders, int64_t ns) {
    int64_t count = 0;
    for (Link *link = links; link; link = link->next) count += holds_up(link, senders);
    for (Link *link = links; link && count; link = link->next)
        if (holds_up(link, senders)) ADD(link->counts.waited_ns, ns / count);
}

bool call_log_sample(CallLog *log, uint32_t finished, uint32_t enqueued, Link *links) {
    int64_t now = now_ns(), since = log->sampled_at;
    if (!reached(finished, log->finished)) finished = log->finished;
    bool has_changed = finished != log->finished || enqueued != log->enqueued;
    if (finished - log->finished > LOGGED_CALLS) log->finished = finished - LOGGED_CALLS;
    while (log->finished != finished) {
        CallTimes *times = call_log_find(log, ++log->finished);
        if (!times) continue;
        if (!times->began && log->openings[log->finished % LOGGED_CALLS].counter)
            times->began = now;
        times->ended = now;
    }
    log->enqueued = enqueued;
    log->sampled_at = now;
    CallTimes *times = finished == enqueued ? NULL : call_log_find(log, finished + 1);
    WatchedOpening *opening = &log->openings[(finished + 1) % LOGGED_CALLS];
    Word *counter = times ? opening->counter : NULL;
    if (!counter) return has_changed;
    if (!times->began) {
        if (!reached(*counter, opening->target)) return has_changed;
        times->began = now;
        /* On average a call is seen half an interval after it begins, and last seen as long before
         * it ends. So the first sample counts in full, unless the watchdog had been dozing. */
        if (now - since > 2 * MILLISECOND) since = now - MILLISECOND;
        has_changed = true;
    }
    if (!opening->by_host) count_wait(links, opening->senders, now - since);
    return has_changed;
}
