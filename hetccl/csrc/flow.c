#include "flow.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

enum { MOST_COPIES_BYTES = 512 << 10 };
/* The mender decides whether a peer that closed its socket has gone. If it has not run for this
 * long, a thread may be holding the GIL while it waits for this very link, so the link ends. */
#define HANG_UP_NS (1500 * MILLISECOND)

static _Atomic int64_t mender_ran_at;

void pump_note_mender(void) { mender_ran_at = now_ns(); }

static int stripes_of(const Pump *pump, const Descriptor *descriptor) {
    uint32_t stripes = descriptor->length / pump->least_stripe_bytes;
    return stripes < 1 ? 1 : stripes < (uint32_t)pump->sockets ? (int)stripes : pump->sockets;
}

/* Where a stripe begins in its message. */
static size_t stripe_start(const Pump *pump, const Frame *frame, int stripe) {
    size_t length = frame->descriptor.length;
    return length * (size_t)stripe / (size_t)stripes_of(pump, &frame->descriptor);
}

static size_t stripe_bytes(const Flow *flow, const Frame *frame) {
    return stripe_start(flow->pump, frame, flow->stripe + 1) -
           stripe_start(flow->pump, frame, flow->stripe);
}

static bool is_short(const Flow *flow, const Frame *frame) {
    return !flow->stripe && stripe_bytes(flow, frame) <= SHORT_STRIPE_BYTES;
}

/* The part of the message that remains of this flow's stripe, once `done` bytes have moved. */
static struct iovec stripe_rest(const Flow *flow, const Frame *frame, const char *message,
                                size_t done) {
    size_t start = stripe_start(flow->pump, frame, flow->stripe) + done;
    return (struct iovec){(char *)message + start, stripe_bytes(flow, frame) - done};
}

/* The size of the ring of copies. The receiver acknowledges each half of it, and a short stripe
 * fits in the other half, so a sender never waits for an acknowledgement that is not due. */
static size_t copies_bytes(const Link *link) {
    size_t bytes = 8 * (link->slot_bytes + sizeof(Frame));
    return bytes < MOST_COPIES_BYTES ? bytes : MOST_COPIES_BYTES;
}

/* Counts a finished stripe, and advances the counter past each message whose stripes are all
 * done. */
static void finish_stripe(Pump *pump, int direction, uint32_t number) {
    Ring *ring = direction == SEND ? pump->link->tx : pump->link->rx;
    Counter *counter = direction == SEND ? &ring->drained : &ring->filled;
    int *done = pump->stripes_done[direction];
    pthread_mutex_lock(&pump->lock);
    done[number % RING_SLOTS]++;
    for (uint32_t next = counter->value; done[next % RING_SLOTS]; next++) {
        if (done[next % RING_SLOTS] < stripes_of(pump, ring_descriptor(ring, next))) break;
        done[next % RING_SLOTS] = 0;
        if (direction == RECEIVE) pump->stripes_admitted[next % RING_SLOTS] = 0;
        counter_set(counter, next + 1);
    }
    pthread_mutex_unlock(&pump->lock);
}

static State refuse(Link *link) {
    link_page_fail(link->page);
    return MOVED;
}

/* What a call that moved nothing means. After an error, the socket waits to be replaced. */
static State after_failure(SocketUse *socket, ssize_t result) {
    socket->is_blocked = socket->is_usable = result < 0 && (errno == EAGAIN || errno == EINTR);
    return socket->is_usable ? BLOCKED : IDLE;
}

/* Holds the next filled message that has a stripe for this flow, if there is one. */
static bool hold_next_message(Flow *flow) {
    Pump *pump = flow->pump;
    Ring *ring = pump->link->tx;
    int stripes = 0;
    /* The lock stops `drained` from advancing, so the rank cannot reuse these descriptors. */
    pthread_mutex_lock(&pump->lock);
    uint32_t drained = ring->drained.value, filled = ring->filled.value;
    if (flow->cursor - drained > RING_SLOTS) flow->cursor = drained;
    /* A stream that has been released fills slots that it does not have. */
    if (filled - drained > RING_SLOTS) filled = drained + RING_SLOTS;
    for (; flow->stripe >= stripes && !reached(flow->cursor, filled); flow->cursor++) {
        Frame frame = {*ring_descriptor(ring, flow->cursor), flow->cursor, 0};
        stripes = stripes_of(pump, &frame.descriptor);
        if (flow->stripe < stripes) flow->kept.held[flow->kept.held_count++] = frame;
    }
    pthread_mutex_unlock(&pump->lock);
    for (int stripe = 1; !flow->stripe && stripe < stripes; stripe++) pump_wake_sender(stripe);
    return flow->stripe < stripes;
}

/* The rest of a held stripe and of its frame, once `done` of their bytes have been written. */
static void held_rest(const Flow *flow, const Frame *frame, size_t done, struct iovec parts[2]) {
    const Link *link = flow->pump->link;
    size_t framed = done < sizeof(Frame) ? done : sizeof(Frame);
    const char *message = link->lent[frame->number % RING_SLOTS];
    if (!message) message = link_slot(link, link->tx_slots, frame->number);
    parts[0] = (struct iovec){(char *)frame + framed, sizeof(Frame) - framed};
    parts[1] = stripe_rest(flow, frame, message, done - framed);
}

/* The place of `bytes` bytes from `position` in the ring of copies, on either side of its end. */
static void copies_at(const Flow *flow, uint64_t position, size_t bytes, struct iovec parts[2]) {
    size_t size = copies_bytes(flow->pump->link), at = position % size;
    parts[0] = (struct iovec){flow->kept.copies + at, bytes < size - at ? bytes : size - at};
    parts[1] = (struct iovec){flow->kept.copies, bytes - parts[0].iov_len};
}

/* Copies the first held stripe, which ends at `end`, unless it is long or there is no room. */
static bool copy_first_stripe(Flow *flow, uint64_t end) {
    Kept *kept = &flow->kept;
    if (!is_short(flow, kept->held) || end - kept->acknowledged > copies_bytes(flow->pump->link))
        return false;
    struct iovec sources[2], targets[2];
    held_rest(flow, kept->held, 0, sources);
    uint64_t position = kept->copied;
    for (struct iovec *source = sources; source < sources + 2; source++) {
        copies_at(flow, position, source->iov_len, targets);
        const char *bytes = source->iov_base;
        memcpy(targets[0].iov_base, bytes, targets[0].iov_len);
        memcpy(targets[1].iov_base, bytes + targets[0].iov_len, targets[1].iov_len);
        position += source->iov_len;
    }
    return true;
}

/* Lets go of the written stripes that have been acknowledged, or can be copied. */
static void release_held(Flow *flow) {
    Kept *kept = &flow->kept;
    while (kept->held_count) {
        uint64_t end = kept->copied + sizeof(Frame) + stripe_bytes(flow, kept->held);
        if (flow->position < end || (kept->acknowledged < end && !copy_first_stripe(flow, end)))
            return;
        uint32_t number = kept->held->number;
        kept->copied = end;
        memmove(kept->held, kept->held + 1, (size_t)--kept->held_count * sizeof(Frame));
        finish_stripe(flow->pump, SEND, number);
    }
}

void flow_read_acks(Flow *flow) {
    Kept *kept = &flow->kept;
    /* After a failure, the memory of a lent stripe may have been freed. */
    if (flow->pump->link->page->failed) return;
    for (bool has_more = flow->acks.is_usable; has_more;) {
        size_t room = sizeof kept->reports - kept->report_bytes;
        ssize_t result = recv(flow->acks.fd, (char *)kept->reports + kept->report_bytes, room, 0);
        if (result <= 0) {
            after_failure(&flow->acks, result);
            break;
        }
        has_more = (size_t)result == room;
        flow->acks.is_blocked = !has_more;
        kept->report_bytes += (size_t)result;
        size_t whole = kept->report_bytes / sizeof *kept->reports;
        if (!whole) continue;
        uint64_t position = kept->reports[whole - 1];
        kept->report_bytes %= sizeof *kept->reports;
        memmove(kept->reports, kept->reports + whole, kept->report_bytes);
        if (position > flow->position) return (void)refuse(flow->pump->link);
        if (position > kept->acknowledged) kept->acknowledged = position;
    }
    release_held(flow);
}

bool flow_rewind(Flow *flow, uint64_t position) {
    if (position < flow->kept.acknowledged || position > flow->position) return false;
    flow->position = flow->kept.acknowledged = position;
    if (!flow->pump->link->page->failed) release_held(flow);
    return true;
}

/* Finds the next bytes to write, if there are any. */
static bool next_bytes(Flow *flow, struct iovec parts[2]) {
    Kept *kept = &flow->kept;
    if (flow->position < kept->copied) {
        copies_at(flow, flow->position, kept->copied - flow->position, parts);
        return true;
    }
    size_t done = flow->position - kept->copied;
    for (int index = 0; index < kept->held_count || hold_next_message(flow); index++) {
        size_t bytes = sizeof(Frame) + stripe_bytes(flow, &kept->held[index]);
        if (done < bytes) {
            held_rest(flow, &kept->held[index], done, parts);
            return true;
        }
        done -= bytes;
    }
    return false;
}

bool flow_has_written_all(Flow *flow) {
    return !next_bytes(flow, (struct iovec[2]){0}) && flow->cursor == flow->pump->link->sent;
}

static State send_some(Flow *flow) {
    if (flow_awaits_ack(flow) && !flow->acks.is_blocked) flow_read_acks(flow);
    if (!flow->data.is_usable) return IDLE;
    if (flow->data.is_blocked) return BLOCKED;
    struct iovec parts[2];
    if (!next_bytes(flow, parts))
        return !flow->stripe && flow->cursor != flow->pump->link->sent ? POLLING : IDLE;
    Outlet *outlet = &flow->pump->outlets[flow->stripe];
    if (outlet->is_bulk && parts[1].iov_len) {
        parts[1].iov_len = pacer_allowance(outlet, parts[1].iov_len);
        if (!parts[1].iov_len) return PACED;
    }
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = 2};
    ssize_t result = sendmsg(flow->data.fd, &message, MSG_NOSIGNAL);
    if (result <= 0) return after_failure(&flow->data, result);
    pacer_count(outlet, (size_t)result);
    flow->position += (size_t)result;
    release_held(flow);
    return MOVED;
}

/* Checks a frame from the peer. Every message has a first stripe, so the first socket must see
 * every message number in turn. */
static bool frame_is_plausible(Flow *flow) {
    const Frame *frame = &flow->frame;
    Link *link = flow->pump->link;
    return frame->descriptor.length <= link->slot_bytes &&
           flow->stripe < stripes_of(flow->pump, &frame->descriptor) &&
           reached(frame->number, link->rx->filled.value) &&
           (flow->stripe || frame->number == flow->cursor++);
}

/* Accepts a stripe unless it is repeated, late, or disagrees with the descriptor of the message's
 * other stripes. Such a stripe would leave a hole in the message, or overwrite a slot that is being
 * read. */
static bool admit_stripe(Flow *flow) {
    Pump *pump = flow->pump;
    const Frame *frame = &flow->frame;
    Ring *ring = pump->link->rx;
    Descriptor *descriptor = ring_descriptor(ring, frame->number);
    uint32_t *admitted = &pump->stripes_admitted[frame->number % RING_SLOTS];
    uint32_t own = UINT32_C(1) << flow->stripe;
    pthread_mutex_lock(&pump->lock);
    if (frame->number - ring->filled.value < RING_SLOTS && !(*admitted & own)) {
        if (!*admitted) *descriptor = frame->descriptor;
        flow->admitted = !memcmp(descriptor, &frame->descriptor, sizeof *descriptor);
        *admitted |= own;
    }
    pthread_mutex_unlock(&pump->lock);
    return flow->admitted;
}

void flow_acknowledge(Flow *flow) {
    SocketUse *acks = &flow->acks;
    flow->reported = flow->position;
    if (!acks->is_usable) return;
    if (send(acks->fd, &flow->reported, sizeof(uint64_t), MSG_NOSIGNAL) == sizeof(uint64_t)) return;
    /* Even a socket that is only full is given up. Its replacement begins with the position. */
    acks->is_usable = false;
    shutdown(acks->fd, SHUT_RD);
}

static State end_receiving(Flow *flow) {
    Pump *pump = flow->pump;
    flow->ended = true;
    if (!--pump->open_receivers) {
        pump_read_last_acks(pump);
        link_page_close(pump->link->page, pump->link->rx);
    }
    return IDLE;
}

/* The turn of a receiving flow whose socket has nothing more to give. */
static State await_socket(Flow *flow) {
    int64_t long_ago = now_ns() - HANG_UP_NS;
    bool is_unheeded = flow->hung_up_at && flow->hung_up_at < long_ago && mender_ran_at < long_ago;
    if (flow->is_last_socket || is_unheeded) return end_receiving(flow);
    return flow->hung_up_at ? POLLING : IDLE;
}

static bool was_reset(int fd) {
    struct tcp_info info = {0};
    getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
    return info.tcpi_state == TCP_CLOSE;
}

static State receive_bytes(Flow *flow, void *target, size_t bytes) {
    ssize_t result = recv(flow->data.fd, target, bytes, 0);
    if (result > 0) {
        flow->moved += (size_t)result, flow->position += (size_t)result;
        return MOVED;
    }
    /* A reset that the sending thread saw first also looks like the end of the data here. */
    if (!result && !was_reset(flow->data.fd)) flow->hung_up_at = now_ns();
    if (after_failure(&flow->data, result) == BLOCKED && !flow->is_last_socket) return BLOCKED;
    return await_socket(flow);
}

static State receive_some(Flow *flow) {
    Link *link = flow->pump->link;
    const Frame *frame = &flow->frame;
    if (!flow->data.is_usable) return await_socket(flow);
    if (flow->data.is_blocked) return BLOCKED;
    if (flow->moved < sizeof(Frame)) {
        State state = receive_bytes(flow, (char *)frame + flow->moved, sizeof(Frame) - flow->moved);
        if (flow->moved < sizeof(Frame)) return state;
        if (!frame_is_plausible(flow)) return refuse(link);
    }
    if (!flow->admitted) {
        if (!reached(link->rx->drained.value, frame->number + 1 - RING_SLOTS)) return POLLING;
        if (!admit_stripe(flow)) return refuse(link);
    }
    const char *slot = link_slot(link, link->rx_slots, frame->number);
    struct iovec rest = stripe_rest(flow, frame, slot, flow->moved - sizeof(Frame));
    size_t bytes = stripe_bytes(flow, frame);
    if (rest.iov_len) {
        State state = receive_bytes(flow, rest.iov_base, rest.iov_len);
        if (flow->moved < sizeof(Frame) + bytes) return state;
    }
    flow->admitted = false, flow->moved = 0;
    finish_stripe(flow->pump, RECEIVE, frame->number);
    if (!is_short(flow, frame) || flow->position - flow->reported >= copies_bytes(link) / 2)
        flow_acknowledge(flow);
    return MOVED;
}

State flow_advance(Flow *flow, int direction) {
    Pump *pump = flow->pump;
    if (flow->ended) return IDLE;
    if (!pump->link->page->failed) return direction == SEND ? send_some(flow) : receive_some(flow);
    /* Forward nothing more, and let the peer see at once that nothing more will come. */
    pthread_mutex_lock(&pump->lock);
    for (int k = 0; k < pump->sockets; k++) shutdown(pump->flows[SEND][k].data.fd, SHUT_RDWR);
    pthread_mutex_unlock(&pump->lock);
    flow->ended = true;
    return direction == SEND ? IDLE : end_receiving(flow);
}

Pump *flows_new(Link *link, int sockets, uint32_t least_stripe_bytes) {
    Pump *pump = calloc(1, sizeof *pump);
    char *copies = pump ? malloc(copies_bytes(link)) : NULL;
    if (!copies) return free(pump), NULL;
    pump->link = link;
    pump->least_stripe_bytes = least_stripe_bytes;
    pump->sockets = pump->open_receivers = sockets;
    pthread_mutex_init(&pump->lock, NULL);
    pthread_mutex_init(&pump->receiving, NULL);
    for (int k = 0; k < sockets; k++) {
        pump->outlets[k] = (Outlet){.socket = -1, .is_bulk = link->is_bulk};
        pump->flows[SEND][k] = pump->flows[RECEIVE][k] = (Flow){
            .pump = pump, .stripe = k, .data.fd = -1, .acks.fd = -1, .cursor = COUNTER_START};
    }
    pump->flows[SEND][0].kept.copies = copies;
    return pump;
}

void flows_free(Pump *pump) {
    pthread_mutex_destroy(&pump->lock);
    pthread_mutex_destroy(&pump->receiving);
    free(pump->flows[SEND][0].kept.copies);
    free(pump);
}
