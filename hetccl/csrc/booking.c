#include "booking.h"

#include <string.h>

Booking book_messages(Booking wanted) {
    Link *link = wanted.link;
    link->streamed = true;
    STORE(link->is_booked, true);
    ADD(link->counts.calls, wanted.calls);
    ADD(link->counts.bytes[0], wanted.bytes_sent);
    ADD(link->counts.bytes[1], wanted.bytes_received);
    Booking first = {.link = link,
                     .sent = atomic_fetch_add(&link->sent, wanted.sent),
                     .received = atomic_fetch_add(&link->received, wanted.received)};
    if (wanted.sent) link_ring_doorbell(link);
    return first;
}

uint64_t book_task(const Task *task, const Capture *capture, uint32_t *firsts) {
    const Program *program = task->program;
    uint32_t totals[2 * program->link_count + 1];
    uint64_t bytes[2 * program->link_count + 1], senders = 0;
    memset(totals, 0, sizeof totals);
    memset(bytes, 0, sizeof bytes);
    for (const Step *step = program->steps; step < program->steps + program->step_count; step++) {
        const Operand *operands = operands_of(task, step);
        for (int64_t i = 0; i < step->sources + step->targets; i++) {
            if (operands[i].link < 0) continue;
            size_t channel = channel_of(step, operands, i);
            int64_t chunks = step->end_chunk - step->first_chunk;
            int64_t count = task->counts ? task->counts[step->block] : step->count * chunks;
            bytes[channel] +=
                (uint64_t)part_bytes(&operands[i], count * (int64_t)program->arithmetic.itemsize);
            if (!operands[i].last) continue;
            totals[channel] += (uint32_t)(task->counts ? task->flows[channel].messages : chunks);
        }
    }
    for (size_t channel = 0; channel < 2 * program->link_count; channel += 2) {
        Link *link = program->links[channel / 2];
        if (totals[channel + 1]) senders |= link_peer_bit(link);
        if (capture) {
            for (size_t each = channel; each < channel + 2; each++)
                firsts[each] = capture_messages(capture, each, totals[each], bytes[each]);
        } else {
            Booking first = book_messages((Booking){link, totals[channel], totals[channel + 1], 1,
                                                    bytes[channel], bytes[channel + 1]});
            firsts[channel] = first.sent, firsts[channel + 1] = first.received;
        }
    }
    return senders;
}

void watch_replay(Guard *guard, uint32_t number, const Opening *openings, size_t count) {
    for (size_t i = 0; i < count; i++) {
        Opening opening = openings[i];
        if (!opening.link) continue;
        opening.message += opening.receives ? opening.link->received : opening.link->sent;
        call_log_watch(guard->log, number + (uint32_t)i, opening);
    }
}

void book_replay(TableWriter *writer, uint64_t bases, uint32_t number, const Booking *bookings,
                 size_t count) {
    uint64_t at = bases;
    const uint64_t fixed[FIRST_CHANNEL_BASE] = {FIRST_PROGRESS, number, call_stamp(0, number)};
    for (int base = 0; base < FIRST_CHANNEL_BASE; base++, at += 8)
        table_add_store(writer, at, fixed[base]);
    for (size_t index = 0; index < count; index++, at += 4 * 8) {
        Booking first = book_messages(bookings[index]);
        uint64_t slot_bytes = (uint64_t)first.link->slot_bytes << 32;
        table_add_store(writer, at, slot_bytes | first.sent);
        table_add_store(writer, at + 8, first.link->tx->drained.value);
        table_add_store(writer, at + 16, slot_bytes | first.received);
    }
    table_launch(writer);
}
