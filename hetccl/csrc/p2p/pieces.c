/* Moves messages through the data link, as pieces of at most one slot.
 *
 * The host copies a piece if both ends of the copy are in host memory. Otherwise a stream copies
 * it, and then advances the link's counter. A piece usually goes to the stream only once its slot
 * is ready. But if a caller would go on without its transfer, and no deadlock can come of it, all
 * pieces go to the stream at once, and the stream waits for their slots. */
#include <stdlib.h>

#include "../bypass.h"
#include "../pump.h"
#include "mailbox.h"

enum {
    SMALLEST_PIECE = 256 << 10,
    /* With more pieces than this, their calls could fill the driver's queue and block. */
    MOST_AWAITED_PIECES = 128,
};

/* A message fills the whole ring if it can, so that its copies at the two ends overlap. */
uint64_t piece_bytes(uint64_t slot_bytes, uint64_t total) {
    uint64_t share = (total / RING_SLOTS / SMALLEST_PIECE + 1) * SMALLEST_PIECE;
    return share < slot_bytes ? share : slot_bytes;
}

static uint64_t next_piece(const Link *link, uint64_t total, uint64_t moved) {
    uint64_t piece = piece_bytes(link->slot_bytes, total);
    return total - moved < piece ? total - moved : piece;
}

/* Whether a channel must let the other direction and other peers go on, after `pieces` pieces. The
 * host takes a while over a long message's piece, in which another channel could run dry. */
static bool has_had_its_turn(const Link *link, uint64_t total, uint64_t pieces,
                             uint64_t awaitable) {
    uint64_t most = link->streamed || total <= EAGER_BYTES ? RING_SLOTS : 1;
    return pieces >= most && pieces >= awaitable;
}

static Mark counter_mark(const Peer *peer, Counter *counter, uint32_t value) {
    return (Mark){&counter->value, value, peer->route.shift};
}

/* The transfers at the head of one channel that a stream could carry out with no further help. */
typedef struct {
    uint64_t pieces;
    int demands[DEMANDS];
    bool has_goal;
} Run;

/* Returns false if the run must end. It ends with the goal, since the caller's next work must not
 * depend on a transfer that it has not waited for. */
static bool extend(Run *run, const Peer *peer, const Transfer *transfer, uint64_t moved,
                   const Pass *pass) {
    /* A copy to or from pageable memory would block the thread that enqueues it. */
    if (!transfer->data.base || transfer->placement) return false;
    uint64_t piece = piece_bytes(peer->route.data->slot_bytes, transfer->bytes);
    run->pieces += (transfer->bytes - moved + piece - 1) / piece;
    run->demands[transfer->demand]++;
    run->has_goal = transfer == pass->goal;
    return !run->has_goal;
}

/* Whether a stream may wait for a run's slots, the first of which has the number `first`.
 *
 * While a stream waits, the driver may take no more calls, and its hardware queue may run nothing
 * else. So no other transfer may have copies left to enqueue, unless it can bear that. */
static bool may_await(const Mailbox *box, const Peer *peer, const Run *run, uint32_t first) {
    uint32_t lowest = first - RING_SLOTS;
    bool wraps = (uint32_t)(lowest + run->pieces + 2 * RING_SLOTS) < lowest;
    return box->copier.calls->wait.function && run->has_goal &&
           run->pieces <= MOST_AWAITED_PIECES && peer->route.allows_waits &&
           (box->waits_wrap || !wraps) && demands[PRESSING] == run->demands[PRESSING] &&
           (box->isolates_streams || demands[PATIENT] == run->demands[PATIENT]);
}

/* Whether the receiver is sure to empty the send's slots, and so will not ask for a spill. */
static bool will_be_drained(const Peer *peer, const Transfer *send) {
    return send->is_promised || !peer->route.has_device;
}

static uint64_t awaitable_sends(Mailbox *box, Peer *peer, const Pass *pass) {
    Run run = {0};
    if (!pass->allows_waits) return 0;
    FOR_EACH (Transfer, send, &peer->outgoing, in_queue)
        if (!will_be_drained(peer, send) || !extend(&run, peer, send, send->moved, pass)) break;
    return may_await(box, peer, &run, peer->route.data->sent) ? run.pieces : 0;
}

static uint64_t awaitable_receives(Mailbox *box, Peer *peer, Pass *pass) {
    Run run = {0};
    if (!pass->allows_waits) return 0;
    FOR_EACH (Message, message, &peer->incoming, in_queue) {
        Transfer *receive = message->receive;
        if (receive && !receive->is_placed)
            receive->is_placed = transfer_may_go(box, receive, pass);
        if (!receive || !receive->is_placed || !extend(&run, peer, receive, message->moved, pass))
            break;
    }
    return may_await(box, peer, &run, peer->route.data->received) ? run.pieces : 0;
}

void count_piece(Mailbox *box, const Peer *peer, const Transfer *transfer, uint64_t bytes) {
    if (transfer->sends && peer->route.is_abroad) box->totals.crossed += bytes;
    if (transfer->data.base && !peer->route.tx.slots_base) box->totals.staged += bytes;
}

/* Whether a graph's kernel has pieces left to hand over, which no other piece may overtake. */
static bool is_behind_graph(Direction *direction, Pass *pass) {
    if (has_passed(direction->last_captured)) direction->last_captured = (Mark){0};
    pass->polls |= !!direction->last_captured.word;
    return direction->last_captured.word;
}

/* Orders a direction's stream after the caller's, before a transfer's first copy. */
static void follow_caller(Mailbox *box, Transfer *transfer, Direction *direction) {
    if (!transfer->uses_stream && !has_passed(transfer->start)) {
        copier_wait(&box->copier, direction->stream, transfer->start);
        direction->last_start = transfer->start;
    }
    transfer->uses_stream = true;
}

static void send_by_stream(Mailbox *box, Peer *peer, Transfer *send, uint64_t bytes) {
    Link *link = peer->route.data;
    Copier *copier = &box->copier;
    uint64_t stream = peer->route.tx.stream;
    Descriptor *descriptor = ring_descriptor(link->tx, link->sent);
    follow_caller(box, send, &peer->route.tx);
    if (link_has_room(link)) {
        *descriptor = (Descriptor){.length = (uint32_t)bytes};
    } else {
        copier_wait(copier, stream, counter_mark(peer, &link->tx->drained, link_room_target(link)));
        uint64_t address = (uintptr_t)descriptor + peer->route.shift;
        if (peer->route.has_mover) copier_write_64(copier, stream, address, bytes);
    }
    Place slot = {link_tx_slot(link), peer->route.tx.slots_base};
    copier_copy(copier, stream, slot, place_plus(send->data, send->moved), bytes);
    send->end = counter_mark(peer, &link->tx->filled, ++link->sent);
    copier_set(copier, stream, send->end);
    link_ring_doorbell(link);
}

static void send_by_host(Peer *peer, Transfer *send, uint64_t bytes) {
    Link *link = peer->route.data;
    char *source = place_plus(send->data, send->moved).address;
    bool lends = link->pump && bytes >= LEND_BYTES && send->bytes > short_bytes(peer) &&
                 will_be_drained(peer, send) && !link->streamed;
    Descriptor descriptor = {.length = (uint32_t)bytes};
    if (!lends && pump_sends_at_once(link, bytes))
        return pump_hand_over_from(link, descriptor, source);
    if (link->pump) link->lent[link->sent % RING_SLOTS] = lends ? source : NULL;
    if (lends)
        send->end = counter_mark(peer, &link->tx->drained, link->sent + 1);
    else
        copy_bytes(link_tx_slot(link), source, bytes, link->trades && bypass_pays(send->bytes));
    pump_hand_over(link, descriptor);
}

/* Returns whether the send's next piece has gone. */
static bool send_piece(Mailbox *box, Peer *peer, Transfer *send, bool awaits, Pass *pass) {
    Link *link = peer->route.data;
    uint64_t bytes = next_piece(link, send->bytes, send->moved);
    bool by_stream = send->data.base || peer->route.tx.slots_base;
    if (is_behind_graph(&peer->route.tx, pass)) return false;
    if (!awaits && !link_has_room(link)) {
        pass->polls |= link->polled;
        return false;
    }
    /* The counter must advance in order, and spilled data must have reached the host. */
    bool is_behind_stream = !by_stream && link->tx->filled.value != link->sent;
    if (is_behind_stream || (send->is_heir && !has_passed(send->start))) {
        pass->polls = true;
        return false;
    }
    if (pass->is_brief && !by_stream && send->bytes > EAGER_BYTES) return false;
    if (link->tx->drained.value == link->sent) peer->route.tx.moved_at = pass->now;
    if (by_stream)
        send_by_stream(box, peer, send, bytes);
    else
        send_by_host(peer, send, bytes);
    count_piece(box, peer, send, bytes);
    send->moved += bytes;
    return true;
}

void pieces_send(Mailbox *box, Peer *peer, Pass *pass) {
    if (list_is_empty(&peer->outgoing)) return;
    uint64_t awaitable = awaitable_sends(box, peer, pass), pieces = 0;
    FOR_EACH (Transfer, send, &peer->outgoing, in_queue) {
        if (send->is_heir && peer->route.data->rx->closed) {
            mailbox_abandon(box, send);
            continue;
        }
        if (send->placement) {
            captured_grant_pieces(box, peer, send, pass);
            continue;
        }
        for (; send->moved < send->bytes; pieces++) {
            if (has_had_its_turn(peer->route.data, send->bytes, pieces, awaitable)) return;
            if (!send_piece(box, peer, send, pieces < awaitable, pass)) return;
            pass->moved = true;
        }
        transfer_issue(box, send);
        pass->moved = true;
    }
}

/* Whether a message that no receive is ready for must leave its slot, as it holds up others. */
static bool is_in_the_way(const Mailbox *box, Peer *peer, const Message *first) {
    int count = 0;
    FOR_EACH (Message, message, &peer->incoming, in_queue) {
        if (message != first && message->receive) return true;
        if (++count == RING_SLOTS) return !list_is_empty(&box->transfers);
    }
    return false;
}

/* Empties the next slot into `target`, or drops its piece if that has no address. Returns the mark
 * at which a stream has done so. */
static Mark take_piece(Mailbox *box, Peer *peer, Message *message, Place target, bool by_stream) {
    Link *link = peer->route.data;
    Direction *rx = &peer->route.rx;
    uint64_t bytes = next_piece(link, message->bytes, message->moved);
    Place slot = {link_rx_slot(link), rx->slots_base};
    message->moved += bytes;
    if (!by_stream) {
        /* Beside a device or a pump, bypassing pays only while a send needs the memory too. */
        bool bypasses =
            (link->trades || !list_is_empty(&peer->outgoing)) && bypass_pays(message->bytes);
        if (target.address) copy_bytes(target.address, slot.address, bytes, bypasses);
        link_release(link);
        return (Mark){0};
    }
    if (!link_has_message(link))
        copier_wait(&box->copier, rx->stream,
                    counter_mark(peer, &link->rx->filled, link_message_target(link)));
    copier_copy(&box->copier, rx->stream, target, slot, bytes);
    Mark drained = counter_mark(peer, &link->rx->drained, ++link->received);
    copier_set(&box->copier, rx->stream, drained);
    return drained;
}

/* Moves a short message from its slot to host memory of its own. */
static void set_aside(Mailbox *box, Peer *peer, Message *message) {
    bool is_direct = peer->route.rx.slots_base;
    if (message->bytes) {
        if (!(message->kept.address = malloc(message->bytes))) {
            mailbox_fail(box, (Fault){.kind = OUT_OF_MEMORY});
            return;
        }
        take_piece(box, peer, message, message->kept, is_direct);
    }
    if (message->bytes && is_direct) {
        message->kept_at = mark_stream(box, &peer->route.rx);
        box->totals.staged += message->bytes;
    }
    message_keep(box, message);
}

/* Returns whether the first incoming message has moved on. */
static bool receive_piece(Mailbox *box, Peer *peer, Message *message, bool awaits, Pass *pass) {
    Link *link = peer->route.data;
    Transfer *receive = message->receive;
    if (receive && !receive->is_placed) receive->is_placed = transfer_may_go(box, receive, pass);
    bool is_wanted = receive && receive->is_placed, is_early = !is_wanted && !message->is_dropped;
    if (is_early && message->bytes && !is_in_the_way(box, peer, message)) return false;
    if (is_wanted && receive->placement) {
        message_free(box, message);
        captured_grant_pieces(box, peer, receive, pass);
        return true;
    }
    if (is_behind_graph(&peer->route.rx, pass)) return false;
    bool by_stream = is_wanted ? receive->data.base || peer->route.rx.slots_base
                               : is_early && peer->route.rx.slots_base;
    if (message->bytes) {
        if (!awaits && !link_has_message(link)) {
            pass->polls |= link->polled;
            return false;
        }
        bool is_idle = link->rx->drained.value == link->received;
        pass->polls |= !is_idle;
        if (!by_stream && (!is_idle || (pass->is_brief && message->bytes > EAGER_BYTES)))
            return false;
        if (is_idle) peer->route.rx.moved_at = pass->now;
    }
    if (is_early) {
        set_aside(box, peer, message);
        return true;
    }
    if (message->bytes && is_wanted) {
        if (by_stream) follow_caller(box, receive, &peer->route.rx);
        Place target = place_plus(receive->data, message->moved);
        receive->end = take_piece(box, peer, message, target, by_stream);
        count_piece(box, peer, receive, message->moved - receive->moved);
        receive->moved = message->moved;
    } else if (message->bytes) {
        take_piece(box, peer, message, (Place){0}, false);
    }
    if (message->moved < message->bytes) return true;
    message_free(box, message);
    if (receive) transfer_issue(box, receive);
    return true;
}

void pieces_receive(Mailbox *box, Peer *peer, Pass *pass) {
    if (list_is_empty(&peer->incoming)) return;
    uint64_t awaitable = awaitable_receives(box, peer, pass);
    Message *message;
    for (uint64_t pieces = 0; (message = FIRST(&peer->incoming, Message, in_queue));) {
        uint64_t total = message->bytes;
        if (box->guard->failure || has_had_its_turn(peer->route.data, total, pieces, awaitable) ||
            !receive_piece(box, peer, message, pieces < awaitable, pass))
            return;
        pieces += total > 0;
        pass->moved = true;
    }
}
