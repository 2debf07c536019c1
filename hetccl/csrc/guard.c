#include "guard.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>

#include "pump.h"

enum { PAUSES = 64 };
#define CHECK_NS (20 * MILLISECOND)
/* How long a wait for a device yields its core before it sleeps. That covers most calls. */
#define POLLED_SPIN_NS (20 * MILLISECOND)
#define ROUND_NS (50 * MILLISECOND)
/* The watchdog samples streams this often. Once none has moved for a while, it *dozes*: the
 * interval is then a 256th of that while, until the next call is enqueued. */
#define SAMPLE_NS MILLISECOND
enum { QUIET_SAMPLES = 256 };
#define FAR_AHEAD (UINT32_C(1) << 30)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Guard *guards;
static bool watchdog_running;
static Word is_dozing;
Word enqueued_collectives;

static void mark_failed(Link *link) {
    link_page_fail(link->page);
    link_ring_doorbell(link);
}

uint32_t guard_oldest_call(Guard *guard) {
    if (guard->failure) return guard->failed_in;
    return (guard->finished ? *guard->finished : guard->retired) + 1;
}

static void drop_first_own_timeout(Guard *guard) {
    OwnTimeout *first = guard->own_timeouts;
    guard->own_timeouts = first->next;
    free(first);
}

static int64_t timeout_locked(Guard *guard) {
    uint32_t oldest = guard_oldest_call(guard);
    while (guard->own_timeouts && reached(oldest - 1, guard->own_timeouts->number))
        drop_first_own_timeout(guard);
    const OwnTimeout *own = guard->own_timeouts;
    return own && own->number == oldest ? own->ns : guard->timeout_ns;
}

int64_t guard_timeout(Guard *guard) {
    if (!guard->own_timeouts) return guard->timeout_ns;
    pthread_mutex_lock(&lock);
    int64_t ns = timeout_locked(guard);
    pthread_mutex_unlock(&lock);
    return ns;
}

bool guard_time_call(Guard *guard, uint32_t number, int64_t ns) {
    OwnTimeout *own = malloc(sizeof *own);
    if (!own) return false;
    *own = (OwnTimeout){NULL, number, ns};
    pthread_mutex_lock(&lock);
    timeout_locked(guard); /* drops the timeouts of calls that have finished */
    OwnTimeout *last = guard->own_timeouts;
    while (last && last->next) last = last->next;
    if (last)
        last->next = own;
    else
        guard->own_timeouts = own;
    pthread_mutex_unlock(&lock);
    return true;
}

static void fail_locked(Guard *guard, Cause cause, int peer) {
    if (guard->failure) return;
    guard->failed_in = guard_oldest_call(guard);
    guard->failure = (uint64_t)(uint32_t)peer << 32 | cause;
    for (Link *link = guard->links; link; link = link->next) mark_failed(link);
    word_wake(&guard->bell.value);
}

/* The lock keeps another thread from closing the guard and freeing the links meanwhile. */
void guard_fail(Guard *guard, Cause cause, int peer) {
    pthread_mutex_lock(&lock);
    fail_locked(guard, cause, peer);
    pthread_mutex_unlock(&lock);
}

void guard_poll(Guard *guard) {
    pthread_mutex_lock(&lock);
    for (Link *link = guard->links; link; link = link->next)
        if (link->page->failed) fail_locked(guard, PEER_FAILED, link->peer);
    pthread_mutex_unlock(&lock);
}

void guard_add(Guard *guard, Link *link) {
    /* Only a link with a mover has no lifeline. */
    if (link->lifeline < 0) link_start_meter(link);
    pthread_mutex_lock(&lock);
    link->next = guard->links;
    guard->links = link;
    pthread_mutex_unlock(&lock);
    if (guard->failure) mark_failed(link);
}

void guard_remove(Guard *guard, Link *link) {
    pthread_mutex_lock(&lock);
    if (guard->links == link) guard->links = link->next;
    for (Link *before = guard->links; before; before = before->next)
        if (before->next == link) before->next = link->next;
    pthread_mutex_unlock(&lock);
}

/* One pause in a wait. It yields at first, which is quick when the peer is running. After SPIN_NS
 * it sleeps, in case the peer needs this core. Beside a busy thread it sleeps at once. */
static void relax(Counter *counter, uint32_t seen, bool polled, int64_t waited_ns) {
    if (waited_ns < SPIN_NS && try_yield()) return;
    counter_sleep(counter, seen, polled ? poll_interval(waited_ns) : CHECK_NS);
}

static bool spin(Counter *counter, uint32_t target) {
    for (int pause = 0; pause < PAUSES; pause++) {
        if (reached(counter->value, target)) return true;
        cpu_pause();
    }
    return false;
}

Cause guard_wait_link(Guard *guard, Link *link, Counter *counter, uint32_t target,
                      const Interrupt *interrupt) {
    if (link->is_inline ? !reached(counter->value, target) : !spin(counter, target)) {
        int64_t start = now_ns(), next_check = CHECK_NS, counted = 0;
        bool has_spun = true;
        while (!guard->failure && !link->page->failed) {
            /* Read `closed` before the counter: a peer advances its counters before it closes. */
            bool closed = link->rx->closed;
            uint32_t seen = counter->value;
            /* The last spin is too short to be worth reading the clock for. */
            if (reached(seen, target) && has_spun) break;
            int64_t waited = now_ns() - start;
            ADD(link->counts.waited_ns, waited - counted);
            if (reached(seen, target)) break;
            counted = waited;
            has_spun = false;
            if (closed) {
                guard_fail(guard, PEER_CLOSED, link->peer);
            } else if (waited > guard_timeout(guard)) {
                guard_fail(guard, TIMED_OUT, link->peer);
            } else if (waited > next_check && interrupt && interrupt->check) {
                next_check = waited + CHECK_NS;
                if (interrupt->check(interrupt->context)) guard_fail(guard, INTERRUPTED, -1);
            } else if (link->is_inline) {
                bool spins = link->spins && waited < SPIN_NS;
                pump_progress(guard->links, counter, target, spins ? 0 : CHECK_NS);
                has_spun = spins;
            } else if (waited < BUSY_NS && link_may_spin(link, counter)) {
                spin(counter, target);
                has_spun = true;
            } else if (!(link->polled && link->spins && waited < POLLED_SPIN_NS && try_yield())) {
                relax(counter, seen, link->polled, waited);
            }
        }
    }
    if (link->page->failed) guard_fail(guard, PEER_FAILED, link->peer);
    return guard_cause(guard);
}

bool counter_wait(Counter *counter, uint32_t target, bool polled, int64_t ns) {
    /* Python waits in short slices. Remember the last slice, so that a long wait does not start
     * spinning again with each one. */
    static _Thread_local struct {
        Counter *counter;
        uint32_t target;
        int64_t since, until;
    } last;
    if (spin(counter, target)) return true;
    int64_t start = now_ns();
    bool resumes =
        last.counter == counter && last.target == target && start - last.until < CHECK_NS;
    for (int64_t since = resumes ? last.since : start;;) {
        uint32_t seen = counter->value;
        int64_t now = now_ns();
        if (reached(seen, target)) return true;
        if (now - start >= ns) {
            if (ns) last = (__typeof__(last)){counter, target, since, now};
            return false;
        }
        relax(counter, seen, polled, now - since);
    }
}

void guard_ring(Guard *guard) { counter_set(&guard->bell, guard->bell.value + 1); }

/* Fails the guard if the peer has failed, or has gone while a stream still waits for it. */
static void watch_link(Guard *guard, Link *link) {
    struct pollfd lifeline = {link->lifeline, POLLRDHUP, 0};
    if (!link->rx->closed && link->lifeline >= 0 && poll(&lifeline, 1, 0) > 0)
        link_page_close(link->page, link->rx);
    if (link->page->failed) fail_locked(guard, PEER_FAILED, link->peer);
    if (link->rx->closed && link->streamed &&
        !(reached(link->rx->filled.value, link->received) &&
          reached(link->tx->drained.value, link->sent - RING_SLOTS)))
        fail_locked(guard, PEER_CLOSED, link->peer);
}

/* CUDA's wait compares with wrap-around and HIP's does not, so the rounds alternate between the
 * values that free each. */
void link_release_stream(Link *link, uint32_t round) {
    if (!link->streamed) return;
    link->rx->filled.value = round % 2 ? link->received + FAR_AHEAD : UINT32_MAX;
    link->tx->drained.value = round % 2 ? link->sent + FAR_AHEAD : UINT32_MAX;
}

/* Times out a stream that has stopped finishing calls, and releases a failed group's stream. */
static void watch_stream(Guard *guard, int64_t now) {
    uint32_t finished = *guard->finished;
    bool idle = finished == guard->enqueued;
    if (idle || finished != guard->last_finished) guard->last_progress = now;
    guard->last_finished = finished;
    if (now - guard->last_progress > timeout_locked(guard)) fail_locked(guard, TIMED_OUT, -1);
    if (!guard->failure) return;
    if (!guard->failed_at) guard->failed_at = now;
    if (idle || now - guard->failed_at < GRACE_NS) return;
    guard->releases++;
    for (Link *link = guard->links; link; link = link->next)
        link_release_stream(link, guard->releases);
}

/* Returns whether the guard's stream has moved. A released stream's progress means nothing. */
static bool sample_locked(Guard *guard) {
    if (!guard->finished || !guard->log || guard->failure) return false;
    uint32_t finished = *guard->finished;
    return call_log_sample(guard->log, finished, guard->enqueued, guard->links);
}

void guard_sample(Guard *guard) {
    pthread_mutex_lock(&lock);
    sample_locked(guard);
    pthread_mutex_unlock(&lock);
}

void guard_enqueue(Guard *guard, uint32_t number) {
    guard->enqueued = number;
    enqueued_collectives++;
    if (is_dozing && atomic_exchange(&is_dozing, false)) word_wake(&is_dozing);
}

bool guard_describe(Guard *guard, const char *job, const char *heading) {
    pthread_mutex_lock(&lock);
    if (!guard->heading) guard->heading = strdup(heading);
    if (guard->heading && !guard->job) guard->job = strdup(job);
    pthread_mutex_unlock(&lock);
    return guard->job;
}

void guard_visit_all(void (*visit)(Guard *guard, void *context), void *context) {
    pthread_mutex_lock(&lock);
    for (Guard *guard = guards; guard; guard = guard->next) visit(guard, context);
    pthread_mutex_unlock(&lock);
}

static void watch_guard(Guard *guard) {
    for (Link *link = guard->links; link; link = link->next) {
        watch_link(guard, link);
        link_update_intake(link);
    }
    for (int i = 0; i < 2; i++)
        if (guard->alarms[i] && *guard->alarms[i]) fail_locked(guard, UNANNOUNCED, -1);
    if (guard->finished) watch_stream(guard, now_ns());
}

static void *watchdog(void *unused) {
    int64_t next_round = 0, moved_at = now_ns() - QUIET_SAMPLES * ROUND_NS;
    pthread_mutex_lock(&lock);
    while (guards) {
        int64_t now = now_ns();
        /* This comes before the samples, so that a call enqueued after them ends the sleep. */
        bool dozes = is_dozing = now - moved_at > QUIET_SAMPLES * SAMPLE_NS;
        for (Guard *guard = guards; guard; guard = guard->next) {
            if (sample_locked(guard)) moved_at = now;
            if (now >= next_round) watch_guard(guard);
        }
        if (now >= next_round) next_round = now + ROUND_NS;
        pthread_mutex_unlock(&lock);
        int64_t ns = (now - moved_at) / QUIET_SAMPLES;
        if (ns < SAMPLE_NS) ns = SAMPLE_NS;
        word_sleep(&is_dozing, dozes, ns < next_round - now ? ns : next_round - now);
        pthread_mutex_lock(&lock);
    }
    watchdog_running = false;
    pthread_mutex_unlock(&lock);
    return NULL;
}

/* For a forked child, which has no watchdog and must not touch its parent's links. */
void guard_forget_all(void) {
    pthread_mutex_init(&lock, NULL);
    for (; guards; guards = guards->next) {
        guards->links = NULL;
        guards->failure = ABORTED;
    }
    watchdog_running = false;
}

static int start_watchdog(void) {
    pthread_t thread;
    int error = start_thread(&thread, "hetccl-watchdog", watchdog, NULL);
    return error ? error : pthread_detach(thread);
}

int guard_open(Guard *guard) {
    pthread_mutex_lock(&lock);
    int error = watchdog_running ? 0 : start_watchdog();
    if (!error) {
        watchdog_running = true;
        guard->last_progress = now_ns();
        guard->next = guards;
        guards = guard;
    }
    pthread_mutex_unlock(&lock);
    return error;
}

void guard_close(Guard *guard) {
    pthread_mutex_lock(&lock);
    for (Guard **entry = &guards; *entry; entry = &(*entry)->next) {
        if (*entry == guard) {
            *entry = guard->next;
            break;
        }
    }
    guard->links = NULL;
    guard->finished = NULL;
    while (guard->own_timeouts) drop_first_own_timeout(guard);
    pthread_mutex_unlock(&lock);
}

void guard_free(Guard *guard) {
    free(guard->log);
    free(guard->job);
    free(guard->heading);
}
