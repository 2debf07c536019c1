/* The copies that use no slot: from the sender's memory, from a kept message, and spills. */
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>

#include "../fold.h"
#include "../pool.h"
#include "mailbox.h"

/* One pass reads at most READ_BYTES, which the pool's threads take READ_SHARE at a time. */
enum { READ_SHARE = 512 << 10, READ_BYTES = 8 * READ_SHARE };

void copy_bytes(char *target, char *source, size_t bytes, bool bypasses_cache) {
    static const Arithmetic BYTES = {.itemsize = 1};
    char *places[] = {source, target};
    fold_run(
        &(Fold){&BYTES, bytes, 1, 1, places, &(int){0}, false, 1, NULL, bypasses_cache, false});
}

Mark mark_stream(Mailbox *box, Direction *direction) {
    direction->last_mark.value++;
    copier_set(&box->copier, direction->stream, direction->last_mark);
    return direction->last_mark;
}

typedef struct {
    int pid;
    char *target;
    uint64_t source, bytes;
    atomic_bool *has_failed;
} Read;

static void read_share(const void *job, size_t share) {
    const Read *read = job;
    size_t first = share * READ_SHARE, rest = read->bytes - first;
    size_t bytes = rest < READ_SHARE ? rest : READ_SHARE;
    struct iovec own = {read->target + first, bytes};
    struct iovec theirs = {(void *)(uintptr_t)(read->source + first), bytes};
    if (process_vm_readv(read->pid, &own, 1, &theirs, 1, 0) != (ssize_t)bytes)
        *read->has_failed = true;
}

void read_from_sender(Mailbox *box, Peer *peer, Pass *pass) {
    Transfer *receive = FIRST(&peer->reading, Transfer, in_queue);
    if (!receive || pass->is_brief) return;
    Message *message = receive->message;
    uint64_t rest = message->bytes - message->moved;
    atomic_bool has_failed = false;
    Read read = {peer->route.pid, receive->data.address + message->moved,
                 message->address + message->moved, rest < READ_BYTES ? rest : READ_BYTES,
                 &has_failed};
    pool_run(FOR_CALLS, read_share, &read, (read.bytes + READ_SHARE - 1) / READ_SHARE);
    message->moved += read.bytes;
    peer->route.rx.moved_at = pass->now;
    pass->moved = true;
    if (has_failed) {
        /* The sender has died, or the kernel cannot pin this memory. Claim it whole instead. */
        message->address = message->moved = 0;
        receive->is_placed = false;
    }
    if (has_failed || message->moved == message->bytes)
        list_append(&peer->answering, &receive->in_queue);
}

void collect_kept(Mailbox *box, Pass *pass) {
    FOR_EACH (Transfer, receive, &box->collecting, in_queue) {
        Message *message = receive->message;
        if (!has_passed(receive->start) || !has_passed(message->kept_at)) {
            pass->polls = true;
            continue;
        }
        if (receive->placement) {
            captured_grant_kept(box, receive, pass);
            continue;
        }
        bool by_stream = receive->data.base || message->kept.base;
        if (pass->is_brief && !by_stream && message->bytes > EAGER_BYTES) continue;
        if (message->bytes && by_stream) {
            Direction *rx = &box->peers[message->peer]->route.rx;
            copier_copy(&box->copier, rx->stream, receive->data, message->kept, message->bytes);
            receive->end = mark_stream(box, rx);
            receive->uses_stream = true;
            bool is_counted = message->own_send || rx->slots_base;
            if (!is_counted) box->totals.staged += message->bytes;
        } else if (message->bytes) {
            copy_bytes(receive->data.address, message->kept.address, message->bytes, false);
        }
        Transfer *own_send = message->own_send;
        if (own_send) {
            own_send->end = receive->end;
            own_send->uses_stream = receive->uses_stream;
            own_send->message = NULL;
            transfer_issue(box, own_send);
        } else {
            receive->memory = message->kept.address;
            message->kept.address = NULL;
        }
        message_free(box, message);
        transfer_issue(box, receive);
        pass->moved = true;
    }
}

/* Ends a send, and leaves a transfer of the mailbox's own to send the rest from host memory. */
static void spill(Mailbox *box, Peer *peer, Transfer *send) {
    uint64_t rest = send->bytes - send->moved;
    Transfer *heir = malloc(sizeof *heir);
    char *memory = malloc(rest);
    if (!heir || !memory) {
        free(heir);
        free(memory);
        return;
    }
    Place source = place_plus(send->data, send->moved);
    if (source.base) {
        copier_copy(&box->copier, peer->route.tx.stream, (Place){memory, 0}, source, rest);
        send->end = mark_stream(box, &peer->route.tx);
        send->uses_stream = true;
    } else {
        copy_bytes(memory, source.address, rest, false);
    }
    *heir = (Transfer){.sends = true,
                       .peer = send->peer,
                       .tag = send->tag,
                       .data = {(char *)((uintptr_t)memory - send->moved), 0},
                       .bytes = send->bytes,
                       .start = source.base ? send->end : (Mark){0},
                       .number = send->number,
                       .moved = send->moved,
                       .is_placed = true,
                       .is_heir = true,
                       /* Its memory must outlive the copy, even if the group fails. */
                       .uses_stream = source.base,
                       .end = source.base ? send->end : (Mark){0},
                       .memory = memory};
    if (peer->route.tx.slots_base) transfer_set_demand(heir, PRESSING);
    list_append(&box->transfers, &heir->in_mailbox);
    /* Appending to a node puts the heir just before that node. */
    list_append(&send->in_queue, &heir->in_queue);
    if (send->bytes > short_bytes(peer)) box->totals.spilled += rest;
    if (source.base) box->totals.staged += rest;
    transfer_issue(box, send);
}

/* A short send must not wait for other messages, so it spills whenever its channel stands still.
 * The sender's credit limits how many do. */
void spill_sends(Mailbox *box, Peer *peer, Pass *pass) {
    if (pass->is_brief || !(peer->must_spill || pass->now - peer->route.tx.moved_at > STALL_NS))
        return;
    FOR_EACH (Transfer, send, &peer->outgoing, in_queue) {
        if (send->placement) continue;
        bool is_stuck = send->bytes <= short_bytes(peer) && pass->now - send->moved_at > STALL_NS;
        if (!(peer->must_spill || is_stuck) || send->is_heir || !has_passed(send->start)) continue;
        if (send->bytes)
            spill(box, peer, send);
        else
            transfer_issue(box, send);
        pass->moved = true;
    }
    peer->must_spill = false;
}
