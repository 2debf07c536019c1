/* Walks a task's steps in the order in which runner.c runs them. For each batch it enqueues the
 * waits for the slots, then the work, and then the hand-overs of the slots.
 *
 * Usually the stream itself waits and hands over, which takes no multiprocessor. A short call is
 * *fused* instead: everything between two calls of the library goes into one table, and so takes
 * one launch. A call that a graph captures is fused too, since only a table can count from bases.
 */
#include "queue.h"

/* Each wait or write of a stream costs the host and the device a microsecond or two. From this many
 * in a row, one kernel that makes them all is quicker. */
enum { FEWEST_FOR_A_KERNEL = 6 };
/* A call is short if its folds take at most this many bytes together. */
enum { MOST_FUSED_BYTES = 128 << 10 };

/* How far the walk has got on one channel. The first four are numbers of messages. */
typedef struct {
    uint32_t first;   /* the task's first message */
    uint32_t awaited; /* the next whose slot has not been waited for */
    uint32_t next;    /* the one being read or written */
    uint32_t lent;    /* the one after the last that was lent, or `first` if none was */
    uint32_t base;    /* in a graph, the base from which those count; otherwise 0 */
    bool is_listed;   /* whether the channel is already in the batch's waits, or its hand-overs */
} Cursor;

/* A slot that is handed over at the end of the batch. */
typedef struct {
    size_t channel;
    uint32_t number;
    uint64_t header;    /* the descriptor's length and stamp */
    const char *length; /* where the device finds a counted message's length, or NULL */
    InPlace in_place;
} HandOver;

typedef struct {
    Queue *queue;
    const Script *script;
    Task *task;
    Cursor *cursors; /* by channel */
    HandOver *hand_overs;
    size_t hand_over_count;
    TableWriter *writer;
    bool is_fused;
    uint64_t senders; /* as in Opening */
    bool has_opened;  /* whether any slot has been handed over */
} Walk;

static Link *link_of(const Walk *walk, size_t channel) {
    return walk->script->program->links[channel / 2];
}

static const LinkUse *use_of(const Walk *walk, size_t channel) {
    return &walk->script->uses[channel / 2];
}

static uint64_t on_device(const Walk *walk, size_t channel, const void *in_link_page) {
    return (uintptr_t)in_link_page + (uint64_t)use_of(walk, channel)->counter_shift;
}

static void call_with(const Walk *walk, const NativeCall *call, uint64_t first, uint64_t second) {
    native_call(&walk->queue->stream, call, (uint64_t[]){first, second});
}

/* Ends a step of a batch: what comes next runs after it. */
static bool end_phase(const Walk *walk) {
    (walk->is_fused ? table_end_section : table_launch)(walk->writer);
    return !walk->queue->stream.failed;
}

/* The counter that must reach `*target` before the batch can use its slots on a channel. */
static Counter *awaited_counter(const Walk *walk, size_t channel, uint32_t *target) {
    Link *link = link_of(walk, channel);
    bool receives = channel_receives(channel);
    *target = walk->cursors[channel].awaited - (receives ? 0 : RING_SLOTS);
    return receives ? &link->rx->filled : &link->tx->drained;
}

/* Whether the slots to fill were last used by an earlier task, and have been drained since. */
static bool has_room_already(const Walk *walk, size_t channel) {
    uint32_t target;
    Counter *counter = awaited_counter(walk, channel, &target);
    return !channel_receives(channel) && !walk->queue->capture &&
           reached(walk->cursors[channel].first, target) && reached(counter->value, target);
}

/* Lists the channels on which the batch opens a message, and returns how many there are. */
static size_t list_waits(Walk *walk, size_t first, size_t end, int64_t chunk, size_t *channels) {
    const Task *task = walk->task;
    size_t count = 0;
    for (const Step *step = task->program->steps + first; first++ < end; step++) {
        if (!has_chunk(task, step, chunk)) continue;
        const Operand *operands = operands_of(task, step);
        for (int64_t i = 0; i < step->sources + step->targets; i++) {
            if (operands[i].link < 0 || operands[i].offset) continue;
            size_t channel = channel_of(step, operands, i);
            if (!has_message(task, channel, chunk)) continue;
            Cursor *cursor = &walk->cursors[channel];
            cursor->awaited++;
            if (!cursor->is_listed) channels[count++] = channel;
            cursor->is_listed = true;
        }
    }
    size_t kept = 0;
    for (size_t i = 0; i < count; i++) {
        walk->cursors[channels[i]].is_listed = false;
        if (!has_room_already(walk, channels[i])) channels[kept++] = channels[i];
    }
    return kept;
}

/* Waits until the NICs have read the lent messages on a channel, but for the last `spared`. */
static bool recall(Walk *walk, size_t channel, uint32_t spared) {
    Queue *queue = walk->queue;
    const Cursor *cursor = &walk->cursors[channel];
    if (cursor->lent == cursor->first) return true;
    Link *link = link_of(walk, channel);
    Counter *drained = &link->tx->drained;
    uint32_t target = spared ? cursor->next - spared : cursor->lent;
    if (queue->by_host) return !guard_wait_link(queue->guard, link, drained, target, NULL);
    call_with(walk, &queue->signals->wait, on_device(walk, channel, drained), target);
    return !queue->stream.failed;
}

static bool await_slots(Walk *walk, size_t first, size_t end, int64_t chunk) {
    Queue *queue = walk->queue;
    const Script *script = walk->script;
    size_t channels[2 * script->program->link_count + 1];
    size_t count = list_waits(walk, first, end, chunk, channels);
    bool by_kernel =
        walk->is_fused || (script->launch && script->may_spin && count >= FEWEST_FOR_A_KERNEL);
    for (size_t i = 0; i < count; i++) {
        uint32_t target;
        Counter *counter = awaited_counter(walk, channels[i], &target);
        uint64_t address = on_device(walk, channels[i], counter);
        if (queue->by_host) {
            if (guard_wait_link(queue->guard, link_of(walk, channels[i]), counter, target, NULL))
                return false;
        } else if (by_kernel) {
            uint32_t base = walk->cursors[channels[i]].base;
            table_add_wait(walk->writer, address, relative(target, base, 0),
                           base && !channel_receives(channels[i]));
        } else {
            call_with(walk, &queue->signals->wait, address, target);
        }
    }
    return end_phase(walk);
}

static void hand_over(Walk *walk, const HandOver *slot, bool by_kernel) {
    const Signals *signals = walk->queue->signals;
    size_t channel = slot->channel;
    Link *link = link_of(walk, channel);
    bool receives = channel_receives(channel);
    uint64_t counter = on_device(walk, channel, receives ? &link->rx->drained : &link->tx->filled);
    uint32_t base = walk->cursors[channel].base;
    Descriptor *descriptor = ring_descriptor(link->tx, base ? 0 : slot->number);
    bool describes = !receives && use_of(walk, channel)->described;
    uint64_t header_at =
        describes ? relative(on_device(walk, channel, descriptor), base, slot->number) : 0;
    uint64_t length_at = describes ? (uintptr_t)slot->length : 0;
    InPlace *in_place = ring_in_place(link->tx, slot->number);
    if (slot->header & (IS_LENT | IS_OFFER))
        call_with(walk, &signals->write_64, on_device(walk, channel, &in_place->source),
                  slot->in_place.source);
    if (slot->header & (LANDS | IS_OFFER))
        call_with(walk, &signals->write_64, on_device(walk, channel, &in_place->landing),
                  slot->in_place.landing);
    if (walk->queue->stream.failed) return;
    if (by_kernel) {
        table_add_hand_over(walk->writer, counter, relative(slot->number + 1, base, 0), !receives,
                            header_at, slot->header, length_at);
        return;
    }
    if (header_at) call_with(walk, &signals->write_64, header_at, slot->header);
    if (length_at && signals->copy_32.function)
        call_with(walk, &signals->copy_32, (uintptr_t)&descriptor->length, length_at);
    /* A slot whose descriptor could not be written must not be sent. */
    uint64_t values[] = {counter, slot->number + 1, --walk->hand_over_count};
    if (!walk->queue->stream.failed) native_call(&walk->queue->stream, &signals->set, values);
}

void queue_watch(const Queue *queue, const Task *task, Opening opening) {
    opening.by_host = queue->by_host;
    if (queue->capture)
        *queue->capture->opening = opening;
    else
        call_log_watch(queue->guard->log, task->number, opening);
}

static void watch_first_hand_over(Walk *walk) {
    const HandOver *first = walk->hand_overs;
    Opening opening = {link_of(walk, first->channel),
                       first->number,
                       channel_receives(first->channel),
                       false,
                       false,
                       walk->senders};
    for (size_t channel = 1; channel < 2 * walk->script->program->link_count; channel += 2)
        opening.needs_peer |= walk->cursors[channel].awaited != walk->cursors[channel].first;
    queue_watch(walk->queue, walk->task, opening);
    walk->has_opened = true;
}

static bool hand_over_slots(Walk *walk) {
    size_t count = walk->hand_over_count, writes = count;
    if (count && !walk->has_opened) watch_first_hand_over(walk);
    /* A section's entries are not ordered, so it cannot set one counter twice. */
    bool repeats = false;
    for (size_t i = 0; i < count; i++) {
        size_t channel = walk->hand_overs[i].channel;
        repeats |= walk->cursors[channel].is_listed;
        walk->cursors[channel].is_listed = true;
        writes += !channel_receives(channel) && use_of(walk, channel)->described;
    }
    bool by_kernel =
        walk->is_fused || (walk->script->launch && writes >= FEWEST_FOR_A_KERNEL && !repeats);
    /* Messages go first, since a peer is more likely to be waiting for one than for a free slot. */
    for (int receives = 0; receives < 2; receives++) {
        for (const HandOver *slot = walk->hand_overs; slot < walk->hand_overs + count; slot++) {
            walk->cursors[slot->channel].is_listed = false;
            if (channel_receives(slot->channel) != receives) continue;
            hand_over(walk, slot, by_kernel);
            if (repeats) table_end_section(walk->writer);
        }
    }
    walk->hand_over_count = 0;
    return end_phase(walk);
}

/* Leaves out the parts that have no place. If that is the source, the first target replaces it. */
static void add_to_table(const Walk *walk, const Step *step, const uint64_t *places, int64_t count,
                         bool touches_host) {
    const Program *program = walk->script->program;
    const Operand *operands = operands_of(walk->task, step);
    int total = 0;
    TableOperand listed[step->sources + step->targets];
    bool copies = step->sources == 1;
    for (int i = 0; i < step->sources + step->targets; i++) {
        const Operand *operand = &operands[i];
        if (operand->in_place && !places[i]) continue;
        const LinkUse *use = operand->link < 0 ? NULL : &walk->script->uses[operand->link];
        bool is_on_host = use && !use->is_direct;
        listed[total++] = (TableOperand){
            .address = places[i] + (uint64_t)(is_on_host ? use->counter_shift : 0),
            .factor = operand->scaled ? (float)((double)operand->scaled / program->ranks) : 1,
            .is_halved = operand->halved,
        };
        copies &= !operand->scaled && !operand->halved;
    }
    int64_t itemsize = (int64_t)program->arithmetic.itemsize;
    if (!copies)
        table_add_fold(walk->writer, listed, (int)step->sources, total, count, itemsize,
                       touches_host);
    else if (total > 2 || (total == 2 && listed[0].address != listed[1].address))
        table_add_fold(walk->writer, listed, 0, total, count * itemsize, 1, touches_host);
}

/* `places` has the operands' addresses, and then their lengths. */
static bool act(const Walk *walk, size_t index, const uint64_t *places, int64_t count,
                bool skips_slots) {
    Queue *queue = walk->queue;
    const Program *program = walk->script->program;
    const Step *step = &program->steps[index];
    const Action *action = &walk->script->actions[index];
    /* A failed group's communicators are about to be freed. */
    if (!step->sources && queue->guard->failure) return false;
    if (step->sources && !count) return true;
    if (skips_slots || (walk->is_fused && step->sources) ||
        count * (int64_t)program->arithmetic.itemsize < action->table_limit) {
        add_to_table(walk, step, places, count, action->touches_host);
        return !queue->stream.failed;
    }
    if (walk->is_fused) table_launch(walk->writer);
    size_t total = (size_t)(step->sources + step->targets);
    if (!action->calls) return queue->note(queue->context, index, places[total], places, total);
    /* Every call is made even if one fails, since the last may be the ncclGroupEnd that matches the
     * first. */
    for (int64_t i = 0; i < action->calls; i++)
        native_call(&queue->stream, &walk->script->calls[action->first + i], places);
    return !queue->stream.failed;
}

/* The address of a part in its slot, or NULL if the part needs no slot. If the part ends its
 * message, notes the hand-over. */
static inline char *place_part(Walk *walk, const Step *step, int64_t i, int64_t chunk,
                               int64_t bytes) {
    Task *task = walk->task;
    const Operand *operands = operands_of(task, step), *part = &operands[i];
    size_t channel = channel_of(step, operands, i);
    if (!has_message(task, channel, chunk)) return NULL;
    Link *link = link_of(walk, channel);
    Cursor *cursor = &walk->cursors[channel];
    char *slots = channel_receives(channel) ? link->rx_slots : link->tx_slots;
    int64_t offset = claim_part(task, part, channel, bytes);
    char *place = link_slot(link, slots, cursor->base ? 0 : cursor->next) + offset;
    place = (char *)(uintptr_t)relative((uintptr_t)place, cursor->base, cursor->next);
    InPlace in_place = {0, 0};
    uint32_t flags = 0;
    if (part->in_place && channel_receives(channel)) {
        if (has_landed(task, part)) place = NULL;
    } else if (part->in_place) {
        /* Only a table can leave a target out. */
        bool may_lend = walk->script->actions[step - task->program->steps].table_limit;
        flags = describe_in_place(task, operands, i, chunk, may_lend, &in_place);
        if (flags & IS_LENT) place = NULL, cursor->lent = cursor->next + 1;
    }
    if (part->last) {
        uint64_t end = (uint64_t)(offset + part_bytes(part, bytes));
        walk->hand_overs[walk->hand_over_count++] = (HandOver){
            channel,
            cursor->next++,
            (uint64_t)message_stamp(task, channel) << 32 | flags | end,
            step->counted ? local_place(task, &operands[2], chunk) : NULL,
            in_place,
        };
    }
    return place;
}

static bool queue_step(Walk *walk, size_t index, int64_t chunk) {
    const Task *task = walk->task;
    const Step *step = &task->program->steps[index];
    const Operand *operands = operands_of(task, step);
    int64_t total = step->sources + step->targets;
    int64_t itemsize = (int64_t)task->program->arithmetic.itemsize;
    int64_t count = step->sources ? chunk_count(task, step, chunk) : 0;
    uint64_t places[2 * total + 1];
    bool skips_slots = false;
    for (int64_t i = 0; i < total; i++) {
        const Operand *operand = &operands[i];
        bool is_block = task->counts && !step->sources;
        places[total + i] =
            (uint64_t)((is_block ? task->counts[operand->tensor] : count) * itemsize);
        places[i] =
            (uintptr_t)(operand->link < 0 ? local_place(task, operand, chunk)
                                          : place_part(walk, step, i, chunk, count * itemsize));
        if (!operand->in_place) continue;
        skips_slots |= !places[i];
        if (operand->in_place & RECALLS &&
            !recall(walk, 2 * (size_t)operand->link, (uint32_t)operand->landing))
            return false;
    }
    return act(walk, index, places, count, skips_slots);
}

/* Carries out a step if it only copies one operand to another, by the table. Returns whether it was
 * such a step. An all-to-all among a thousand ranks has 100,000, so they avoid `queue_step`. */
static bool queue_copy(Walk *walk, size_t index, int64_t chunk) {
    const Task *task = walk->task;
    const Step *step = &task->program->steps[index];
    const Action *action = &walk->script->actions[index];
    const Operand *ends = operands_of(task, step);
    if (step->sources != 1 || step->targets != 1) return false;
    int64_t bytes = chunk_count(task, step, chunk) * (int64_t)task->program->arithmetic.itemsize;
    if (ends[0].in_place | ends[0].scaled | ends[0].halved | ends[1].in_place | ends[1].scaled |
        ends[1].halved | (bytes >= action->table_limit))
        return false;
    uint64_t places[2];
    for (int i = 0; i < 2; i++) {
        const LinkUse *use = ends[i].link < 0 ? NULL : &walk->script->uses[ends[i].link];
        places[i] = (uintptr_t)(use ? place_part(walk, step, i, chunk, bytes)
                                    : local_place(task, &ends[i], chunk));
        if (use && !use->is_direct) places[i] += (uint64_t)use->counter_shift;
    }
    if (places[0] != places[1])
        table_add_copy(walk->writer, places[0], places[1], bytes, action->touches_host);
    return true;
}

static bool queue_batch(Walk *walk, size_t first, size_t end, int64_t chunk) {
    if (!await_slots(walk, first, end, chunk)) return false;
    const Step *steps = walk->task->program->steps;
    for (size_t index = first; index < end; index++)
        if (has_chunk(walk->task, &steps[index], chunk) && !queue_copy(walk, index, chunk) &&
            !queue_step(walk, index, chunk))
            return false;
    Queue *queue = walk->queue;
    return end_phase(walk) && queue->flush(queue->context, chunk) && hand_over_slots(walk);
}

static bool is_short(const Task *task) {
    const Program *program = task->program;
    int64_t count = 0;
    for (const Step *step = program->steps; step < program->steps + program->step_count; step++)
        if (step->sources)
            count += task->counts ? task->counts[step->block]
                                  : step->count * (step->end_chunk - step->first_chunk);
    return count * (int64_t)program->arithmetic.itemsize <= MOST_FUSED_BYTES;
}

/* Has the stream write the call's number, by the last table if there is one. */
static bool finish(const Walk *walk) {
    Queue *queue = walk->queue;
    bool by_table = queue->capture || walk->writer->section_count;
    uint64_t number = relative(walk->task->number, queue->capture ? CALL_NUMBER : 0, 0);
    if (queue->finished && by_table) table_add_finish(walk->writer, queue->finished, number);
    table_launch(walk->writer);
    if (queue->finished && !by_table)
        native_call(&queue->stream, &queue->signals->set, (uint64_t[]){queue->finished, number, 0});
    return !queue->stream.failed;
}

bool queue_run(Queue *queue, const Script *script, Task *task) {
    const Program *program = script->program;
    const Capture *capture = queue->capture;
    Cursor cursors[2 * program->link_count + 1];
    HandOver hand_overs[2 * program->link_count * RING_SLOTS + 1];
    TableWriter writer;
    table_init(&writer, &queue->stream, script->launch, script->format, script->op);
    if (capture) {
        writer.table.bases = capture->bases;
        writer.table.alarm = capture->alarm;
        writer.table.progress = FIRST_PROGRESS + capture->earlier_calls;
    }
    uint32_t firsts[2 * program->link_count + 1];
    uint64_t senders = book_task(task, capture, firsts);
    for (size_t channel = 0; channel < 2 * program->link_count; channel++) {
        uint32_t first = firsts[channel];
        uint32_t base = capture ? (uint32_t)capture->channels[channel].base : 0;
        cursors[channel] = (Cursor){first, first, first, first, base, false};
    }
    bool is_fused =
        capture || (script->suits_tables && script->may_spin && !queue->by_host && is_short(task));
    Walk walk = {queue, script, task, cursors, hand_overs, 0, &writer, is_fused, senders, false};
    for (int64_t tick = program->first_tick, last = end_tick(task); tick < last; tick++) {
        for (size_t first = 0, end; first < program->step_count; first = end) {
            const Step *step = &program->steps[first];
            int64_t chunk = tick - step->lag;
            end = (size_t)script->actions[first].batch_end;
            /* The steps of a batch have the same chunks, unless the program is open. */
            bool may_have_work = task->counts ? chunk >= 0 : has_chunk(task, step, chunk);
            if (may_have_work && !queue_batch(&walk, first, end, chunk)) return false;
        }
    }
    /* Only then may later work on the stream change the tensors. */
    for (size_t link = 0; link < program->link_count; link++)
        if (!recall(&walk, 2 * link, 0)) return false;
    return finish(&walk);
}
