#include "halves.h"

bool half_launch(Stream *stream, const HalfKernel *kernel, const Ports *ports) {
    static const Ports none;
    const void *parameters[] = {ports ? ports : &none, kernel->parameter};
    return !stream->failed &&
           native_call(stream, kernel->launch,
                       (uint64_t[]){kernel->blocks, 1, (uintptr_t)parameters, kernel->threads});
}

/* Reserves numbers for a channel's messages, and returns the first as a Port has it. */
static uint64_t number_messages(const Capture *capture, Link *link, size_t channel,
                                uint32_t messages, uint64_t bytes) {
    if (capture) {
        uint32_t first = capture_messages(capture, channel, messages, bytes);
        return relative(first, (uint32_t)capture->channels[channel].base, 0);
    }
    if (channel_receives(channel))
        return book_messages((Booking){link, 0, messages, 0, 0, bytes}).received;
    return book_messages((Booking){link, messages, 0, 1, bytes, 0}).sent;
}

static Counter *awaited_counter(const Link *link, bool receives) {
    return receives ? &link->rx->filled : &link->tx->drained;
}

static Port port_of(const Link *link, const LinkUse *use, bool receives, uint64_t number) {
    uint64_t shift = (uint64_t)use->counter_shift;
    char *slots = receives ? link->rx_slots : link->tx_slots;
    return (Port){
        .slots = (uintptr_t)slots + (use->is_direct ? 0 : shift),
        .awaited = (uintptr_t)awaited_counter(link, receives) + shift,
        .handed = (uintptr_t)(receives ? &link->rx->drained : &link->tx->filled) + shift,
        .descriptors =
            !receives && use->described ? (uintptr_t)ring_descriptor(link->tx, 0) + shift : 0,
        .number = number,
    };
}

/* Waits for the ports' slots in the cheapest way that is safe, which may be to leave it to their
 * kernel. A whole grid that waits takes every multiprocessor, so it must not overlap other work. */
static bool await_ports(Queue *queue, const Script *script, Ports *ports, bool receives,
                        bool overlaps) {
    const Capture *capture = queue->capture;
    bool may_spin = capture || (script->may_spin && script->launch);
    TableWriter writer;
    table_init(&writer, &queue->stream, script->launch, 0, 0);
    writer.table.bases = ports->bases;
    writer.table.alarm = ports->alarm;
    writer.table.progress = ports->progress;
    for (uint32_t index = 0; index < ports->count; index++) {
        const Port *port = &ports->of[index];
        Link *link = script->program->links[index];
        Counter *counter = awaited_counter(link, receives);
        uint32_t target = (uint32_t)port->number + ports->messages - (receives ? 0 : RING_SLOTS);
        if (!receives && !capture && reached(counter->value, target)) continue;
        if (queue->by_host) {
            if (guard_wait_link(queue->guard, link, counter, target, NULL)) return false;
        } else if (!may_spin) {
            native_call(&queue->stream, &queue->signals->wait, (uint64_t[]){port->awaited, target});
        } else if (receives && overlaps) {
            table_add_wait(&writer, port->awaited, port->number >> 32 << 32 | target, false);
        } else {
            ports->waits = true;
        }
    }
    table_launch(&writer);
    return true;
}

bool half_queue(Queue *queue, const Script *script, const Task *task, const HalfKernel *kernel,
                bool receives, bool overlaps) {
    const Program *program = script->program;
    const Capture *capture = queue->capture;
    Ports ports = {
        .count = (uint32_t)program->link_count,
        .messages = (uint32_t)task->flows[0].messages,
        .slot_bytes = (uint32_t)program->links[0]->slot_bytes,
        .stamp = message_stamp(task, 0),
        .progress = capture ? FIRST_PROGRESS + capture->earlier_calls : 0,
        .bases = capture ? capture->bases : 0,
        .alarm = capture ? capture->alarm : 0,
        .finished = receives ? queue->finished : 0,
        .call_number = relative(task->number, capture ? CALL_NUMBER : 0, 0),
    };
    /* The peers' blocks all have one size, of which only the kernel knows the part in use. */
    int64_t count = task->counts[0] > task->counts[1] ? task->counts[0] : task->counts[1];
    uint64_t bytes = (uint64_t)count * program->arithmetic.itemsize;
    Opening opening = {.link = program->links[0]};
    for (size_t index = 0; index < program->link_count; index++) {
        Link *link = program->links[index];
        uint64_t number =
            number_messages(capture, link, 2 * index + receives, ports.messages, bytes);
        ports.of[index] = port_of(link, &script->uses[index], receives, number);
        /* A caller that overlaps the call does other work, and does not wait. */
        if (!overlaps) opening.senders |= link_peer_bit(link);
    }
    opening.message = (uint32_t)ports.of[0].number;
    if (!receives) queue_watch(queue, task, opening);
    return await_ports(queue, script, &ports, receives, overlaps) &&
           half_launch(&queue->stream, kernel, &ports);
}
