/* Decides which thread moves a mailbox's transfers on, and how that thread waits.
 *
 * A caller that waits for a transfer does the work itself. The mailbox's own threads stand by, and
 * one takes over once no other thread has been moving for a moment. A thread that is in the
 * device's driver does not count as moving, since it may be blocked there. */
#include <sched.h>
#include <sys/prctl.h>

#include "mailbox.h"

/* A caller that has posted a transfer often waits for it at once. Waking a thread would take longer
 * than a short transfer does. So for a while after a post, the threads look in at intervals. Those
 * are longer on a CPU rank, where each look takes a core from the caller. */
#define DEVICE_STAND_BY_NS (250 * MICROSECOND)
#define HOST_STAND_BY_NS MILLISECOND
#define STAND_BY_FOR_NS (20 * MILLISECOND)
#define TAKE_OVER_NS (100 * MICROSECOND)
#define PIECE_NS MILLISECOND
/* The longest sleep while transfers are outstanding, and while none is. */
#define DOZE_NS (25 * MILLISECOND)
#define SLEEP_NS (60000 * MILLISECOND)

void mailbox_lock(Mailbox *box) {
    box->lock_wanted++;
    pthread_mutex_lock(&box->lock);
    box->lock_wanted--;
}

void mailbox_unlock(Mailbox *box) { pthread_mutex_unlock(&box->lock); }

/* Takes the lock again, but after any thread that is already waiting for it. */
static void relock(Mailbox *box) {
    for (int i = 0; i < 64 && box->lock_wanted; i++) sched_yield();
    pthread_mutex_lock(&box->lock);
}

static bool has_work(const Mailbox *box) {
    return !list_is_empty(&box->transfers) || box->copier.count;
}

static void stop_moving(Mailbox *box) {
    box->moving_threads--;
    box->left_at = now_ns();
}

/* Makes one pass, and then the driver calls that are due. The thread must count as moving. */
static void work(Mailbox *box, Pass *pass, bool issues) {
    mailbox_pass(box, pass);
    if (!box->copier.count) return;
    pass->polls = true;
    if (!issues || box->copier.is_taken) return;
    stop_moving(box);
    copier_run(&box->copier, &box->lock);
    box->moving_threads++;
    pass->moved = true;
}

/* Sleeps until a peer moves a counter or the guard's bell rings, for at most `ns`. */
static void sleep_on_links(Mailbox *box, Pass *pass, bool issues, int64_t waited, int64_t ns) {
    Sleep sleep = {0};
    sleep_add(&sleep, &box->guard->bell);
    FOR_EACH (Peer, peer, &box->all_peers, in_mailbox) {
        if (!peer->is_attached) continue;
        Link *control = peer->route.control, *data = peer->route.data;
        sleep_add(&sleep, &control->rx->filled);
        if (!link_has_room(control)) sleep_add(&sleep, &control->tx->drained);
        if (!list_is_empty(&peer->incoming)) sleep_add(&sleep, &data->rx->filled);
        if (data->tx->drained.value != data->sent) sleep_add(&sleep, &data->tx->drained);
    }
    /* Anything that happened before the counters were read shows in this pass. */
    work(box, pass, issues);
    if (pass->moved || pass->polls) return;
    mailbox_unlock(box);
    sleep_run(&sleep, ns, poll_interval(waited));
    relock(box);
}

static bool may_spin(Mailbox *box, const Transfer *goal) {
    Peer *peer = goal && goal->peer != ANY_RANK ? box->peers[goal->peer] : NULL;
    if (!peer || !peer->is_attached) return false;
    return link_may_spin(peer->route.control, &peer->route.control->rx->filled);
}

/* Waits a little after a pass in which nothing moved. `waited` is the time since anything did. */
static void rest(Mailbox *box, Pass *pass, bool issues, int64_t waited, int64_t most) {
    bool spins = waited < BUSY_NS && may_spin(box, pass->goal), awake = box->may_spin;
    /* A peer takes about this long over one piece, so a long message is worth staying awake for. */
    int64_t yields_for = SPIN_NS + (pass->goal && pass->goal->bytes > EAGER_BYTES ? PIECE_NS : 0);
    uint32_t bell = box->guard->bell.value;
    mailbox_unlock(box);
    bool has_paused = spins || (waited < yields_for && try_yield());
    if (spins) cpu_pause();
    if (!has_paused && pass->polls) {
        int64_t ns = mover_pause(awake, waited);
        if (ns) counter_sleep(&box->guard->bell, bell, ns < most ? ns : most);
    }
    relock(box);
    if (!has_paused && !pass->polls) sleep_on_links(box, pass, issues, waited, most);
}

static void let_others_in(Mailbox *box) {
    if (!box->lock_wanted) return;
    mailbox_unlock(box);
    relock(box);
}

static void call_for_a_thread(Mailbox *box) {
    if (box->moving_threads)
        guard_ring(box->guard);
    else
        counter_set(&box->wakeups, box->wakeups.value + 1);
}

/* Stops moving, and sees to it that some thread carries on with what is left. */
static void hand_on(Mailbox *box) {
    stop_moving(box);
    if (has_work(box)) call_for_a_thread(box);
}

void mailbox_start(Mailbox *box, Transfer *transfer) {
    if (box->is_closed) {
        transfer->has_failed = true;
        transfer->stage = ENDED;
        return;
    }
    Pass pass = {.is_brief = true};
    box->moving_threads++;
    mailbox_post(box, transfer);
    /* A post enqueues no copies, since one from pageable memory would block it. */
    work(box, &pass, false);
    box->posted_at = transfer->made_at = pass.now;
    hand_on(box);
}

void mailbox_refresh(Mailbox *box) {
    if (box->is_closed) return;
    mailbox_pass(box, &(Pass){.is_brief = true});
    if (has_work(box)) call_for_a_thread(box);
}

/* Notes that a caller waits for a transfer. A receive can then urge its sender. */
static void await_transfer(Mailbox *box, Transfer *goal) {
    goal->is_awaited = true;
    Peer *peer = goal->message && !goal->sends ? box->peers[goal->peer] : NULL;
    if (peer && peer->route.has_device && !goal->is_urged && !goal->in_queue.next)
        list_append(&peer->answering, &goal->in_queue);
}

void mailbox_wait(Mailbox *box, Pass pass, int64_t ns) {
    /* Python waits in short slices. A long wait should not start spinning again with each one. */
    static _Thread_local struct {
        Transfer *goal;
        int64_t moved_at;
    } last;
    Transfer *goal = pass.goal;
    int64_t start = now_ns(), moved_at = last.goal == goal ? last.moved_at : start;
    box->moving_threads++;
    if (pass.stays) await_transfer(box, goal);
    Stage wanted = pass.only_orders ? ENQUEUED : ENDED;
    bool has_come;
    for (;;) {
        work(box, &pass, box->callers_issue);
        if (pass.moved) moved_at = pass.now;
        int64_t left = start + ns - pass.now;
        if ((has_come = goal->stage >= wanted || goal->has_failed) || left <= 0) break;
        if (box->copier.count && !box->callers_issue) {
            /* Only the mailbox's threads can make the device's calls, so they must take over. */
            counter_set(&box->wakeups, box->wakeups.value + 1);
        }
        if (!pass.moved) rest(box, &pass, box->callers_issue, pass.now - moved_at, left);
        if (pass.moved) moved_at = pass.now;
        let_others_in(box);
    }
    last.goal = has_come ? NULL : goal;
    last.moved_at = moved_at;
    goal->is_awaited = false;
    if (goal->stage == ENQUEUED && pass.only_orders && !goal->is_timed) {
        goal->is_timed = true;
        goal->moved_at = pass.now;
    }
    hand_on(box);
}

static bool is_needed(const Mailbox *box, int64_t now) {
    if (box->copier.count && !box->copier.is_taken && !box->callers_issue) return true;
    return has_work(box) && !box->moving_threads && now - box->left_at >= TAKE_OVER_NS;
}

/* Moves transfers on until none is left, or another thread is moving them. */
static void take_over(Mailbox *box) {
    Pass pass = {0};
    box->moving_threads++;
    for (int64_t moved_at = now_ns(); !box->is_closed && has_work(box);) {
        work(box, &pass, true);
        if (box->moving_threads > 1) break;
        if (!pass.moved) rest(box, &pass, true, pass.now - moved_at, DOZE_NS);
        if (pass.moved) moved_at = pass.now;
        let_others_in(box);
    }
    if (--box->moving_threads) guard_ring(box->guard);
}

void mailbox_serve(Mailbox *box) {
    prctl(PR_SET_TIMERSLACK, 1000);
    int64_t interval = box->copier.calls ? DEVICE_STAND_BY_NS : HOST_STAND_BY_NS;
    while (!box->is_closed) {
        if (is_needed(box, now_ns())) take_over(box);
        int64_t now = now_ns();
        bool is_idle = !has_work(box);
        bool is_due = !is_idle && !box->moving_threads && !box->copier.is_taken;
        /* A caller that stays in one long wait wakes this thread as it leaves. */
        int64_t lately = box->moving_threads ? interval : STAND_BY_FOR_NS;
        bool stands_by = is_due || now - box->posted_at < lately;
        bool is_wakeable = !stands_by || (box->copier.calls && !box->callers_issue);
        uint32_t seen = box->wakeups.value;
        if (box->is_closed) break;
        mailbox_unlock(box);
        int64_t ns = stands_by ? interval : is_idle ? SLEEP_NS : DOZE_NS;
        if (is_wakeable)
            counter_sleep(&box->wakeups, seen, ns);
        else
            word_sleep(&box->wakeups.value, seen, ns);
        mailbox_lock(box);
    }
}

bool mailbox_close(Mailbox *box) {
    if (has_work(box)) return false;
    /* A stream may still be setting an early message aside. */
    FOR_EACH (Peer, peer, &box->all_peers, in_mailbox)
        if (!has_passed(peer->route.rx.last_mark)) return false;
    if (pthread_mutex_trylock(&box->start_lock)) return false;
    box->is_closed = true;
    pthread_mutex_unlock(&box->start_lock);
    counter_set(&box->wakeups, box->wakeups.value + 1);
    guard_ring(box->guard);
    return true;
}
