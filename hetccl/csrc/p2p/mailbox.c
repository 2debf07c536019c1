/* The life of transfers and messages: posting, matching, ending and failing. */
#include "mailbox.h"

#include <stdlib.h>

#include "../pump.h"

atomic_int demands[DEMANDS];
_Atomic int64_t early_limit;
static _Atomic int64_t early_bytes;

void mailbox_forget_all(void) {
    demands[PATIENT] = demands[PRESSING] = 0;
    early_bytes = 0;
}

void mailbox_init(Mailbox *box, Guard *guard, Peer **peers, int rank, int ranks) {
    box->guard = guard;
    box->peers = peers;
    box->rank = rank;
    box->ranks = ranks;
    pthread_mutex_init(&box->lock, NULL);
    pthread_mutex_init(&box->start_lock, NULL);
    Node *lists[] = {&box->all_peers, &box->transfers,  &box->posted,
                     &box->unmatched, &box->collecting, &box->finishing};
    for (size_t i = 0; i < sizeof lists / sizeof *lists; i++) list_init(lists[i]);
}

void mailbox_free(Mailbox *box) {
    FOR_EACH (Message, message, &box->unmatched, in_unmatched) message_free(box, message);
    FOR_EACH (Peer, peer, &box->all_peers, in_mailbox) {
        FOR_EACH (Message, message, &peer->offered, in_queue) message_free(box, message);
        FOR_EACH (Message, message, &peer->incoming, in_queue) message_free(box, message);
        box->peers[peer->rank] = NULL;
        list_remove(&peer->in_mailbox);
        free(peer);
    }
    free(box->copier.operations);
    box->copier = (Copier){0};
}

void mailbox_fail(Mailbox *box, Fault fault) {
    if (!box->guard->failure) box->fault = fault;
    guard_fail(box->guard, ABORTED, -1);
}

/* Returns NULL, and fails the mailbox, if there is no memory for a new peer. */
static Peer *peer_of(Mailbox *box, int rank) {
    if (box->peers[rank]) return box->peers[rank];
    Peer *peer = box->peers[rank] = calloc(1, sizeof *peer);
    if (!peer) {
        mailbox_fail(box, (Fault){.kind = OUT_OF_MEMORY});
        return NULL;
    }
    peer->rank = rank;
    Node *lists[] = {&peer->unoffered, &peer->offered_short, &peer->offered_long,
                     &peer->claimed,   &peer->outgoing,      &peer->offered,
                     &peer->incoming,  &peer->answering,     &peer->reading};
    for (size_t i = 0; i < sizeof lists / sizeof *lists; i++) list_init(lists[i]);
    list_append(&box->all_peers, &peer->in_mailbox);
    return peer;
}

void mailbox_attach(Mailbox *box, int rank, Route route) {
    Peer *peer = box->is_closed ? NULL : peer_of(box, rank);
    if (!peer) return;
    peer->route = route;
    peer->is_attached = route.data;
    if (!route.data) return;
    peer->credit = full_credit(peer);
    route.data->streamed = box->copier.calls;
}

void transfer_set_demand(Transfer *transfer, Demand demand) {
    if (demand) demands[demand]++;
    if (transfer->demand) demands[transfer->demand]--;
    transfer->demand = demand;
}

static int64_t cost_of(const Message *message) {
    return (int64_t)message->bytes + MESSAGE_OVERHEAD;
}

static void return_credit(Mailbox *box, Message *message) {
    if (message->is_on_credit) box->peers[message->peer]->owed_credit += cost_of(message);
    message->is_on_credit = false;
}

void message_keep(Mailbox *box, Message *message) {
    list_remove(&message->in_queue);
    message->is_kept = true;
    if ((early_bytes += cost_of(message)) <= early_limit) return_credit(box, message);
    if (message->receive) list_append(&box->collecting, &message->receive->in_queue);
}

void message_free(Mailbox *box, Message *message) {
    return_credit(box, message);
    if (message->is_kept && !message->own_send) {
        early_bytes -= cost_of(message);
        free(message->kept.address);
    }
    if (message->receive) message->receive->message = NULL;
    list_remove(&message->in_queue);
    list_remove(&message->in_unmatched);
    free(message);
}

static bool matches(const Transfer *receive, const Message *message) {
    return receive->tag == message->tag &&
           (receive->peer == ANY_RANK || receive->peer == message->peer);
}

static void pair_up(Mailbox *box, Transfer *receive, Message *message) {
    if (receive->bytes != message->bytes) {
        mailbox_fail(
            box, (Fault){WRONG_SIZE, message->peer, message->tag, message->bytes, receive->bytes});
        return;
    }
    list_remove(&message->in_unmatched);
    list_remove(&receive->in_queue);
    receive->peer = message->peer;
    receive->message = message;
    message->receive = receive;
    if (message->is_kept)
        list_append(&box->collecting, &receive->in_queue);
    else if (!message->is_started)
        list_append(&box->peers[message->peer]->answering, &receive->in_queue);
}

void message_arrive(Mailbox *box, Message *message) {
    list_append(&box->unmatched, &message->in_unmatched);
    FOR_EACH (Transfer, receive, &box->posted, in_queue) {
        if (!matches(receive, message)) continue;
        pair_up(box, receive, message);
        return;
    }
}

static void post_receive(Mailbox *box, Transfer *receive) {
    list_append(&box->posted, &receive->in_queue);
    FOR_EACH (Message, message, &box->unmatched, in_unmatched) {
        if (!matches(receive, message)) continue;
        pair_up(box, receive, message);
        return;
    }
}

/* A message to this rank itself stays in its tensor until a receive collects it. */
static void post_own_send(Mailbox *box, Transfer *send) {
    Message *message = malloc(sizeof *message);
    if (!message) {
        mailbox_fail(box, (Fault){.kind = OUT_OF_MEMORY});
        return;
    }
    *message = (Message){.peer = box->rank,
                         .tag = send->tag,
                         .bytes = send->bytes,
                         .is_kept = true,
                         .own_send = send,
                         .kept = send->data,
                         .kept_at = send->start};
    send->message = message;
    send->is_placed = true;
    message_arrive(box, message);
}

void mailbox_mark_start(Mailbox *box, Transfer *transfer, uint64_t handle) {
    Mark *start = &transfer->start;
    Stream stream = {.handle = handle};
    pthread_mutex_lock(&box->start_lock);
    start->value = box->is_closed ? 0 : ++start->word[1];
    uint64_t values[] = {(uintptr_t)start->word + start->shift, start->value, 0};
    if (!box->is_closed && !native_call(&stream, &box->copier.calls->set, values)) {
        start->word[1]--;
        mailbox_lock(box);
        box->copier.failure = stream;
        mailbox_unlock(box);
    }
    pthread_mutex_unlock(&box->start_lock);
}

void mailbox_post(Mailbox *box, Transfer *transfer) {
    list_append(&box->transfers, &transfer->in_mailbox);
    transfer->stage = POSTED;
    transfer->collectives = enqueued_collectives;
    bool is_own_send = transfer->sends && transfer->peer == box->rank;
    if (transfer->placement) {
        Placement *placement = transfer->placement;
        transfer->start = (Mark){placement->started, ++placement->announced, 0};
        box->has_captured = transfer->is_timed = true;
    } else if (box->copier.calls && transfer->bytes && !is_own_send) {
        transfer_set_demand(transfer, transfer->sends ? PRESSING : PATIENT);
    }
    Peer *peer = transfer->sends ? peer_of(box, transfer->peer) : NULL;
    if (!transfer->sends) {
        post_receive(box, transfer);
    } else if (peer && is_own_send) {
        post_own_send(box, transfer);
    } else if (peer) {
        peer->posted_sends++;
        list_append(&peer->unoffered, &transfer->in_queue);
    }
}

int64_t transfer_moved_at(const Mailbox *box, const Transfer *transfer) {
    const Peer *peer = transfer->peer == ANY_RANK ? NULL : box->peers[transfer->peer];
    if (!peer) return 0;
    if (!transfer->is_placed && transfer->stage == POSTED)
        return transfer->sends ? peer->read_at : 0;
    int64_t on_link = transfer->sends ? peer->route.tx.moved_at : peer->route.rx.moved_at;
    return on_link > transfer->moved_at ? on_link : transfer->moved_at;
}

bool transfer_is_next(Mailbox *box, const Transfer *transfer) {
    bool is_later = false;
    FOR_EACH (Transfer, other, &box->transfers, in_mailbox) {
        is_later |= other == transfer;
        bool competes = other != transfer && other->sends == transfer->sends &&
                        other->stage == POSTED && !other->is_placed &&
                        (other->peer == transfer->peer || other->peer == ANY_RANK);
        if (competes && !(is_later && other->start.word == transfer->start.word)) return false;
    }
    return true;
}

static bool can_wait_for(const Mailbox *box, Mark mark) {
    const uint32_t margin = 1 << 20;
    return box->copier.calls->wait.function &&
           (box->waits_wrap || mark.value + margin > 2 * margin);
}

/* Whether a transfer should take its place before its stream is ready, so that a caller can go on.
 *
 * Later messages then queue behind it. That is safe if the caller's goal has to wait for that point
 * of the stream anyway. Later receives on that stream are hurried too, or a batch could never be
 * enqueued whole. If one of those then holds up a message, the sender spills. */
static bool is_hurried(const Transfer *transfer, const Pass *pass) {
    if (transfer->is_urged || !pass->only_orders) return transfer->is_urged;
    Mark own = transfer->start, goals = pass->goal->start;
    return own.word == goals.word && (!transfer->sends || reached(goals.value, own.value));
}

bool transfer_may_go(Mailbox *box, const Transfer *transfer, Pass *pass) {
    if (has_passed(transfer->start)) return true;
    if (!transfer->placement && is_hurried(transfer, pass) && can_wait_for(box, transfer->start) &&
        transfer_is_next(box, transfer))
        return true;
    pass->polls = true;
    return false;
}

void transfer_issue(Mailbox *box, Transfer *transfer) {
    transfer->stage = ISSUED;
    transfer->last_operation = transfer->uses_stream ? box->copier.added : 0;
    list_append(&box->finishing, &transfer->in_queue);
}

static void announce_ending(Mailbox *box) {
    counter_set(&box->endings, box->endings.value + 1);
    /* Another thread may be waiting for the transfer. */
    guard_ring(box->guard);
}

void mailbox_abandon(Mailbox *box, Transfer *transfer) {
    if (transfer->stage != POSTED) return;
    /* A graph goes on with whatever is in the tensor, so no one transfer of it can fail alone. */
    if (transfer->placement)
        guard_fail(box->guard, PEER_CLOSED, box->peers[transfer->peer]->route.data->peer);
    Message *message = transfer->message;
    transfer->has_failed = true;
    transfer->message = NULL;
    if (message && message->own_send) {
        Transfer *other = transfer->sends ? message->receive : message->own_send;
        if (other) other->message = NULL;
        message_free(box, message);
        if (other) mailbox_abandon(box, other);
    } else if (message) {
        /* The message stays, since its pieces may still come or a stream may still be saving it. */
        message->receive = NULL;
        message->is_dropped = true;
        if (message->is_kept) list_append(&box->peers[message->peer]->offered, &message->in_queue);
    }
    transfer_issue(box, transfer);
    announce_ending(box);
}

/* Adds to a transfer's wait. A receive from any rank has no link to charge until it is matched. */
static void count_wait(Mailbox *box, Transfer *transfer, int64_t ns) {
    transfer->waited_ns += ns;
    Peer *peer = transfer->peer == ANY_RANK ? NULL : box->peers[transfer->peer];
    if (!peer || !peer->is_attached) return;
    ADD(peer->route.data->counts.waited_ns, transfer->waited_ns - transfer->counted_ns);
    transfer->counted_ns = transfer->waited_ns;
}

static void count_success(Mailbox *box, Transfer *transfer, Link *link, int64_t now) {
    count_wait(box, transfer, 0);
    if (link) {
        ADD(link->counts.calls, 1);
        ADD(link->counts.bytes[!transfer->sends], transfer->bytes);
    }
    int64_t made_at = transfer->made_at ? transfer->made_at : now;
    box->log[box->succeeded++ % LOGGED_TRANSFERS] = (LoggedTransfer){
        transfer->sends, transfer->peer,     transfer->tag, transfer->bytes, made_at,
        now,             transfer->waited_ns};
}

static void finish_transfers(Mailbox *box, Pass *pass) {
    FOR_EACH (Transfer, transfer, &box->finishing, in_queue) {
        if (box->copier.made < transfer->last_operation) {
            pass->polls = true;
            continue;
        }
        if (transfer->stage == ISSUED) {
            transfer_set_demand(transfer, NO_DEMAND);
            transfer->stage = ENQUEUED;
            pass->moved = true;
        }
        Peer *peer = transfer->peer == ANY_RANK ? NULL : box->peers[transfer->peer];
        Link *link = peer ? peer->route.data : NULL;
        Placement *placement = transfer->placement;
        if (placement ? !placement_has_ended(placement, transfer->start.value)
                      : !has_passed(transfer->end)) {
            pass->polls |= transfer->uses_stream && (!transfer->is_timed || transfer == pass->goal);
            bool is_late = pass->now - transfer_moved_at(box, transfer) > box->guard->timeout_ns;
            if (link && transfer->is_timed && is_late)
                guard_fail(box->guard, TIMED_OUT, link->peer);
            continue;
        }
        /* A failed peer's released stream may have written the data, or the counter. */
        if (link && link->page->failed) guard_fail(box->guard, PEER_FAILED, link->peer);
        if (box->guard->failure && !transfer->has_failed) continue;
        if (!transfer->has_failed && !transfer->is_heir)
            count_success(box, transfer, link, pass->now);
        list_remove(&transfer->in_queue);
        list_remove(&transfer->in_mailbox);
        free(transfer->memory);
        if (transfer->is_heir)
            free(transfer);
        else
            transfer->stage = ENDED;
        announce_ending(box);
        pass->moved = true;
    }
}

/* Fails every transfer. Each ends once its stream or pump has stopped using its tensor. */
static void fail_transfers(Mailbox *box) {
    FOR_EACH (Transfer, transfer, &box->transfers, in_mailbox) {
        if (transfer->has_failed && box->failed_at) continue;
        mailbox_abandon(box, transfer);
        transfer->has_failed = true;
        transfer_set_demand(transfer, NO_DEMAND);
        Route *route = transfer->end.word ? &box->peers[transfer->peer]->route : NULL;
        transfer->end = (Mark){0};
        if (transfer->uses_stream) {
            /* The link's counters no longer show how far the stream has got. */
            bool is_outgoing = transfer->sends && transfer->peer != box->rank;
            transfer->end = mark_stream(box, is_outgoing ? &route->tx : &route->rx);
            transfer->last_operation = box->copier.added;
        } else if (route && route->data->pump) {
            pump_settle(route->data->pump);
        }
        announce_ending(box);
    }
}

static void wind_down(Mailbox *box, Pass *pass) {
    fail_transfers(box);
    if (!box->failed_at) box->failed_at = pass->now;
    finish_transfers(box, pass);
    if (list_is_empty(&box->finishing) || pass->now - box->failed_at < GRACE_NS) return;
    box->releases++;
    FOR_EACH (Transfer, transfer, &box->finishing, in_queue)
        if (transfer->placement) transfer->placement->has_failed = true;
    FOR_EACH (Peer, peer, &box->all_peers, in_mailbox)
        if (peer->is_attached) link_release_stream(peer->route.data, box->releases);
}

static void note_movement(Direction *direction, Ring *ring, int64_t now) {
    uint32_t counted = ring->filled.value + ring->drained.value;
    if (counted != direction->counted) direction->moved_at = now;
    direction->counted = counted;
}

static void serve_peer(Mailbox *box, Peer *peer, Pass *pass) {
    Route *route = &peer->route;
    if (route->control->page->failed || route->data->page->failed)
        guard_fail(box->guard, PEER_FAILED, route->data->peer);
    if (!box->guard->failure) control_read(box, peer, pass);
    if (box->guard->failure) return;
    note_movement(&route->tx, route->data->tx, pass->now);
    note_movement(&route->rx, route->data->rx, pass->now);
    control_write(box, peer, pass);
    spill_sends(box, peer, pass);
    pieces_send(box, peer, pass);
    pieces_receive(box, peer, pass);
    read_from_sender(box, peer, pass);
    if (!box->guard->failure) control_write(box, peer, pass);
}

void mailbox_pass(Mailbox *box, Pass *pass) {
    int64_t before = pass->now;
    pass->now = now_ns();
    /* A caller's time between passes is waiting, unless the earlier pass moved something. */
    if (pass->goal && before && !pass->moved) count_wait(box, pass->goal, pass->now - before);
    pass->moved = pass->polls = false;
    if (box->copier.failure.failed) mailbox_fail(box, (Fault){.kind = DEVICE_ERROR});
    if (box->copier.is_out_of_memory) mailbox_fail(box, (Fault){.kind = OUT_OF_MEMORY});
    FOR_EACH (Peer, peer, &box->all_peers, in_mailbox)
        if (peer->is_attached) serve_peer(box, peer, pass);
    if (!box->guard->failure) collect_kept(box, pass);
    if (!box->guard->failure && box->has_captured) captured_time_out(box, pass);
    if (!box->guard->failure) finish_transfers(box, pass);
    if (box->guard->failure) wind_down(box, pass);
}
