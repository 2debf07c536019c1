#include "pump.h"

#include <errno.h>
#include <poll.h>
#include <sched.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "flow.h"

/* A pump thread. It serves one direction of the k-th socket of every link in the process. */
typedef struct {
    pthread_mutex_t lock;
    atomic_int lock_wanted;
    Flow *flows;
    size_t flow_count;
    int doorbell;
    pthread_t thread;
    bool started, stopping, sends;
} Mover;

/* Held while a pump starts or stops. The pump threads never take this lock. */
static pthread_mutex_t movers_lock = PTHREAD_MUTEX_INITIALIZER;
static Mover movers[2][MAX_SOCKETS];
static Pump *pumps;

void pump_wake_sender(int stripe) { eventfd_write(movers[SEND][stripe].doorbell, 1); }

static void watch(SocketUse *socket, short events, struct pollfd *watched, nfds_t *count) {
    socket->watched = *count;
    watched[(*count)++] = (struct pollfd){socket->fd, events, 0};
}

static void take_result(SocketUse *socket, const struct pollfd *watched) {
    if (socket->watched && watched[socket->watched].revents) socket->is_blocked = false;
    socket->watched = 0;
}

/* The body of a pump thread: gives each flow a turn, and sleeps when none can move. */
static void *move(void *argument) {
    Mover *mover = argument;
    int64_t last_moved = now_ns();
    prctl(PR_SET_TIMERSLACK, 1000);
    pthread_mutex_lock(&mover->lock);
    while (!mover->stopping) {
        struct pollfd watched[2 * mover->flow_count + 1];
        nfds_t count = 0;
        bool moved = false, polling = false, awake = false, paced = false;
        watched[count++] = (struct pollfd){mover->doorbell, POLLIN, 0};
        for (Flow *flow = mover->flows; flow; flow = flow->next) {
            State state = flow_advance(flow, mover->sends ? SEND : RECEIVE);
            moved |= state == MOVED;
            polling |= state == POLLING;
            awake |= state == POLLING && flow->pump->link->spins && flow->pump->link->streamed;
            paced |= state == PACED;
            if (state == BLOCKED)
                watch(&flow->data, mover->sends ? POLLOUT : POLLIN, watched, &count);
            /* An inline link's rank polls this socket too, and would miss what this thread read. */
            if (flow_awaits_ack(flow) && !flow->pump->link->is_inline)
                watch(&flow->acks, POLLIN, watched, &count);
        }
        pthread_mutex_unlock(&mover->lock);

        int64_t now = now_ns();
        if (moved) last_moved = now;
        if (!moved || count > 1) {
            struct timespec limit = {0, moved ? 0 : mover_pause(awake, now - last_moved)};
            if (paced && !moved && (!polling || limit.tv_nsec > PACE_NS)) limit.tv_nsec = PACE_NS;
            ppoll(watched, count, moved || polling || paced ? &limit : NULL, NULL);
        }
        if (watched[0].revents) {
            eventfd_read(mover->doorbell, &(eventfd_t){0});
            last_moved = now_ns();
        }
        while (mover->lock_wanted) sched_yield();

        pthread_mutex_lock(&mover->lock);
        for (Flow *flow = mover->flows; flow; flow = flow->next) {
            take_result(&flow->data, watched);
            take_result(&flow->acks, watched);
        }
    }
    pthread_mutex_unlock(&mover->lock);
    return NULL;
}

static void free_mover(Mover *mover) {
    close(mover->doorbell);
    pthread_mutex_destroy(&mover->lock);
    mover->started = false;
}

static int start_mover(Mover *mover, bool sends) {
    if (mover->started) return 0;
    int doorbell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (doorbell < 0) return errno;
    *mover = (Mover){.doorbell = doorbell, .started = true, .sends = sends};
    pthread_mutex_init(&mover->lock, NULL);
    int error = start_thread(&mover->thread, sends ? "hetccl-send" : "hetccl-receive", move, mover);
    if (error) free_mover(mover);
    return error;
}

/* Takes a pump thread's lock, and asks the thread to let go of it between rounds. */
static void pause_mover(Mover *mover) {
    mover->lock_wanted++;
    pthread_mutex_lock(&mover->lock);
    mover->lock_wanted--;
}

static void stop_unused_movers(void) {
    for (int k = 0; k < 2 * MAX_SOCKETS; k++) {
        Mover *mover = &movers[k % 2][k / 2];
        if (!mover->started || mover->flows) continue;
        pause_mover(mover);
        mover->stopping = true;
        pthread_mutex_unlock(&mover->lock);
        eventfd_write(mover->doorbell, 1);
        pthread_join(mover->thread, NULL);
        free_mover(mover);
    }
}

/* An inline link has no receiving thread. */
static int directions_of(const Pump *pump) { return pump->link->is_inline ? 1 : 2; }

/* Adds the pump's flows to their threads, or removes them. */
static void enrol(Pump *pump, bool joining) {
    for (int k = 0; k < pump->sockets; k++) (joining ? pacer_add : pacer_remove)(&pump->outlets[k]);
    for (int direction = SEND; direction < directions_of(pump); direction++) {
        for (int k = 0; k < pump->sockets; k++) {
            Mover *mover = &movers[direction][k];
            Flow *flow = &pump->flows[direction][k], **entry = &mover->flows;
            pause_mover(mover);
            while (*entry && *entry != flow) entry = &(*entry)->next;
            *entry = joining ? flow : flow->next;
            mover->flow_count += joining ? 1 : (size_t)-1;
            pthread_mutex_unlock(&mover->lock);
            eventfd_write(mover->doorbell, 1);
        }
    }
}

Pump *pump_start(Link *link, int count, uint32_t least_stripe_bytes) {
    Pump *pump = flows_new(link, count, least_stripe_bytes);
    if (!pump) return NULL;
    int error = 0;
    pthread_mutex_lock(&movers_lock);
    for (int k = 0; k < 2 * count && !error; k++)
        if (k % 2 < directions_of(pump)) error = start_mover(&movers[k % 2][k / 2], k % 2 == SEND);
    if (error) {
        stop_unused_movers();
        flows_free(pump);
    } else {
        pump->next = pumps;
        pumps = link->pump = pump;
        link->doorbell = movers[SEND][0].doorbell;
        enrol(pump, true);
    }
    pthread_mutex_unlock(&movers_lock);
    errno = error;
    return error ? NULL : pump;
}

int pump_socket_count(const Pump *pump) { return 2 * pump->sockets; }

/* Keeps every thread away from the two flows of the k-th stripe. */
static void pause_flows(Pump *pump, int k) {
    if (pump->link->is_inline)
        pthread_mutex_lock(&pump->receiving);
    else
        pause_mover(&movers[RECEIVE][k]);
    pause_mover(&movers[SEND][k]);
}

static void wake_flows(Pump *pump, int k) {
    if (pump->link->is_inline) pthread_mutex_unlock(&pump->receiving);
    for (int direction = SEND; direction < directions_of(pump); direction++) {
        pthread_mutex_unlock(&movers[direction][k].lock);
        eventfd_write(movers[direction][k].doorbell, 1);
    }
}

/* How one direction uses the socket with that index. */
static SocketUse *socket_of(Pump *pump, int direction, int index) {
    Flow *flow = &pump->flows[direction][index % pump->sockets];
    return index < pump->sockets ? &flow->data : &flow->acks;
}

bool pump_suspend(Pump *pump, int index, uint64_t *received) {
    int k = index % pump->sockets;
    Flow *receiver = &pump->flows[RECEIVE][k];
    pause_flows(pump, k);
    if (index >= pump->sockets) flow_read_acks(&pump->flows[SEND][k]);
    socket_of(pump, SEND, index)->is_usable = socket_of(pump, RECEIVE, index)->is_usable = false;
    if (index < pump->sockets) receiver->hung_up_at = 0;
    *received = index < pump->sockets ? receiver->position : 0;
    bool goes_on = !receiver->ended && !pump->link->page->failed;
    wake_flows(pump, k);
    return goes_on;
}

bool pump_resume(Pump *pump, int index, int fd, uint64_t peer_received) {
    int k = index % pump->sockets;
    Flow *sender = &pump->flows[SEND][k];
    pause_flows(pump, k);
    bool can = index >= pump->sockets || flow_rewind(sender, peer_received);
    pthread_mutex_lock(&pump->lock);
    *socket_of(pump, SEND, index) = *socket_of(pump, RECEIVE, index) =
        (SocketUse){.fd = fd, .is_usable = can};
    pthread_mutex_unlock(&pump->lock);
    if (index < pump->sockets) {
        pacer_move(&pump->outlets[k], fd);
    } else {
        /* Acknowledgements are not sent again, since the latest stands for all. */
        sender->kept.report_bytes = 0;
        sender->acks.is_blocked = true;
        if (pump->flows[RECEIVE][k].position) flow_acknowledge(&pump->flows[RECEIVE][k]);
    }
    if (!can) link_page_fail(pump->link->page);
    wake_flows(pump, k);
    return can;
}

void pump_end(Pump *pump, int index) {
    if (index >= pump->sockets) return;
    Flow *receiver = &pump->flows[RECEIVE][index];
    pause_flows(pump, index);
    pump->flows[SEND][index].data.is_usable = false;
    receiver->data = (SocketUse){.fd = receiver->data.fd, .is_usable = true};
    receiver->is_last_socket = true;
    wake_flows(pump, index);
}

bool pump_has_written_all(Pump *pump) {
    bool has = true;
    for (int k = 0; k < pump->sockets; k++) {
        pause_flows(pump, k);
        flow_read_acks(&pump->flows[SEND][k]);
        has &= flow_has_written_all(&pump->flows[SEND][k]);
        wake_flows(pump, k);
    }
    return has;
}

void pump_read_last_acks(Pump *pump) {
    for (int k = 0; k < pump->sockets; k++) {
        pause_mover(&movers[SEND][k]);
        flow_read_acks(&pump->flows[SEND][k]);
        pthread_mutex_unlock(&movers[SEND][k].lock);
    }
}

/* Sends all that the first socket will take. The caller must hold the sending thread's lock. */
static State send_all(Pump *pump, bool *moved) {
    Flow *flow = &pump->flows[SEND][0];
    uint32_t drained = pump->link->tx->drained.value;
    State state;
    flow->data.is_blocked = flow->acks.is_blocked = false;
    while ((state = flow_advance(flow, SEND)) == MOVED) *moved = true;
    *moved |= pump->link->tx->drained.value != drained;
    flow->acks.is_blocked = true;
    return state;
}

bool pump_push(Pump *pump) {
    /* Do not wait for the lock: the thread may be sending another link's long message. */
    Mover *mover = &movers[SEND][0];
    if (!pump->sockets || pthread_mutex_trylock(&mover->lock)) return false;
    bool is_done = send_all(pump, &(bool){false}) == IDLE && !pump->flows[SEND][0].kept.held_count;
    pthread_mutex_unlock(&mover->lock);
    return is_done;
}

void pump_hand_over(Link *link, Descriptor descriptor) {
    link_fill(link, descriptor);
    bool pushed =
        link->pump && (link->is_inline || descriptor.length < LEND_BYTES) && pump_push(link->pump);
    if (!pushed && !link->is_inline) link_ring_doorbell(link);
}

bool pump_sends_at_once(const Link *link, size_t bytes) {
    const Pump *pump = link->pump;
    if (!pump || !pump->sockets) return false;
    return link->is_inline ? bytes <= SHORT_STRIPE_BYTES
                           : bytes < LEND_BYTES && bytes < pump->least_stripe_bytes;
}

void pump_hand_over_from(Link *link, Descriptor descriptor, const char *source) {
    Mover *mover = &movers[SEND][0];
    const char **lent = &link->lent[link->sent % RING_SLOTS];
    char *slot = link_tx_slot(link);
    if (pthread_mutex_trylock(&mover->lock)) {
        *lent = NULL;
        memcpy(slot, source, descriptor.length);
        return pump_hand_over(link, descriptor);
    }
    /* The message has one stripe, so no thread reads it without this lock. */
    *lent = source;
    link_fill(link, descriptor);
    send_all(link->pump, &(bool){false});
    bool is_held = link->tx->drained.value != link->sent;
    if (is_held) memcpy(slot, source, descriptor.length);
    *lent = NULL;
    pthread_mutex_unlock(&mover->lock);
    if (is_held && !link->is_inline) link_ring_doorbell(link);
}

/* An inline link's turn to send. Adds what it waits for to `watched`. */
static void send_inline(Pump *pump, bool *moved, struct pollfd *watched, nfds_t *count) {
    Flow *flow = &pump->flows[SEND][0];
    pause_mover(&movers[SEND][0]);
    if (send_all(pump, moved) == BLOCKED)
        watched[(*count)++] = (struct pollfd){flow->data.fd, POLLOUT, 0};
    if (flow_awaits_ack(flow)) watched[(*count)++] = (struct pollfd){flow->acks.fd, POLLIN, 0};
    pthread_mutex_unlock(&movers[SEND][0].lock);
}

/* The same for receiving. It receives only once, so that the caller reads each message while that
 * is in the cache. */
static void receive_inline(Pump *pump, bool *moved, struct pollfd *watched, nfds_t *count) {
    Flow *flow = &pump->flows[RECEIVE][0];
    pthread_mutex_lock(&pump->receiving);
    flow->data.is_blocked = false;
    State state = flow_advance(flow, RECEIVE);
    *moved |= state == MOVED;
    if (state == BLOCKED) watched[(*count)++] = (struct pollfd){flow->data.fd, POLLIN, 0};
    pthread_mutex_unlock(&pump->receiving);
}

void pump_progress(Link *links, Counter *counter, uint32_t target, int64_t ns) {
    nfds_t count = 0;
    for (Link *link = links; link; link = link->next) count += link->is_inline;
    struct pollfd watched[3 * count + 1];
    bool moved = false;
    count = 0;
    for (Link *link = links; link; link = link->next) {
        Pump *pump = link->pump;
        if (!link->is_inline || !pump || !pump->sockets) continue;
        if (link->tx->drained.value != link->sent) send_inline(pump, &moved, watched, &count);
        receive_inline(pump, &moved, watched, &count);
    }
    /* The sending thread may have finished a send since the caller read the counter. */
    if (moved || !ns || reached(counter->value, target)) return;
    ppoll(watched, count, &(struct timespec){0, ns}, NULL);
}

void pump_settle(Pump *pump) {
    for (int k = 0; k < pump->sockets; k++) {
        pause_mover(&movers[SEND][k]);
        pthread_mutex_unlock(&movers[SEND][k].lock);
    }
}

void pump_stop(Pump *pump) {
    pthread_mutex_lock(&movers_lock);
    Pump **entry = &pumps;
    while (*entry != pump) entry = &(*entry)->next;
    *entry = pump->next;
    pump->link->pump = NULL;
    link_drop_doorbell(pump->link);
    enrol(pump, false);
    stop_unused_movers();
    pthread_mutex_unlock(&movers_lock);
    flows_free(pump);
}

void pump_before_fork(void) { pthread_mutex_lock(&movers_lock); }
void pump_after_fork(void) { pthread_mutex_unlock(&movers_lock); }

void pump_forget_all(void) {
    for (Pump *pump = pumps; pump; pump = pump->next) {
        pump->sockets = 0;
        pump->link->doorbell = -1;
        pump->link->ringers = 0;
    }
    for (int k = 0; k < 2 * MAX_SOCKETS; k++)
        if (movers[k % 2][k / 2].started) close(movers[k % 2][k / 2].doorbell);
    memset(movers, 0, sizeof movers);
    pacer_forget_all();
    pthread_mutex_unlock(&movers_lock);
}
