/* The mailbox's side of captured transfers; see captured.h. */
#include <string.h>

#include "mailbox.h"

void captured_describe(const Mailbox *box, int rank, CapturedTransfer *entry) {
    const Route *route = &box->peers[rank]->route;
    const Link *link = route->data;
    char *slots = entry->sends ? link->tx_slots : link->rx_slots;
    entry->slots = (uintptr_t)slots + (route->tx.slots_base ? 0 : route->shift);
    entry->ring = (uintptr_t)(entry->sends ? link->tx : link->rx) + route->shift;
    entry->describes = entry->sends && route->has_mover;
    entry->piece_bytes = (uint32_t)piece_bytes(link->slot_bytes, entry->bytes);
    entry->slot_bytes = (uint32_t)link->slot_bytes;
}

static void grant(Mailbox *box, Transfer *transfer, Pass *pass) {
    transfer->placement->granted = transfer->start.value;
    /* Until now, `moved_at` was when the kernel was seen to be waiting for this grant. */
    if (transfer->moved_at) transfer->waited_ns += pass->now - transfer->moved_at;
    transfer->moved_at = pass->now;
    transfer->is_placed = pass->moved = true;
    transfer_issue(box, transfer);
}

void captured_grant_pieces(Mailbox *box, Peer *peer, Transfer *transfer, Pass *pass) {
    Link *link = peer->route.data;
    uint64_t piece = piece_bytes(link->slot_bytes, transfer->bytes);
    uint32_t pieces = (uint32_t)((transfer->bytes + piece - 1) / piece);
    uint32_t first = atomic_fetch_add(transfer->sends ? &link->sent : &link->received, pieces);
    Direction *direction = transfer->sends ? &peer->route.tx : &peer->route.rx;
    Counter *counter = transfer->sends ? &link->tx->filled : &link->rx->drained;
    direction->last_captured = (Mark){&counter->value, first + pieces, 0};
    if (transfer->sends) link_ring_doorbell(link);
    count_piece(box, peer, transfer, transfer->bytes);
    transfer->placement->first = first;
    transfer->placement->is_kept = false;
    grant(box, transfer, pass);
}

void captured_grant_kept(Mailbox *box, Transfer *receive, Pass *pass) {
    Message *message = receive->message;
    if (message->bytes)
        memcpy((char *)receive->placement + PLACEMENT_BYTES, message->kept.address, message->bytes);
    box->totals.staged += message->bytes;
    receive->placement->is_kept = true;
    message_free(box, message);
    grant(box, receive, pass);
}

void captured_time_out(Mailbox *box, const Pass *pass) {
    FOR_EACH (Transfer, transfer, &box->transfers, in_mailbox) {
        if (!transfer->placement || transfer->stage != POSTED) continue;
        /* Later replays have not begun either. */
        if (!has_passed(transfer->start)) return;
        if (!transfer->moved_at) transfer->moved_at = pass->now;
        const Route *route = &box->peers[transfer->peer]->route;
        int64_t moved_at = (transfer->sends ? &route->tx : &route->rx)->moved_at;
        if (moved_at < transfer->moved_at) moved_at = transfer->moved_at;
        if (pass->now - moved_at > box->guard->timeout_ns)
            guard_fail(box->guard, TIMED_OUT, route->data->peer);
    }
}
