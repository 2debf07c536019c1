/* Walks a task's steps in the order in which runner.c runs them, and enqueues each on a stream. */
#include "queue.h"

#include <string.h>

/* Every driver and library function is called through this one type. That works on x86-64 and
 * Arm, where an integer or a pointer takes one word, and spare arguments are ignored. */
typedef int Function(uint64_t, uint64_t, uint64_t, uint64_t, uint64_t, uint64_t, uint64_t, uint64_t,
                     uint64_t, uint64_t, uint64_t);

/* The numbers of the next message to send on a link, and of the next to receive. */
typedef struct {
    uint32_t sent, taken;
} Cursor;

typedef struct {
    Queue *queue;
    const Script *script;
    const Task *task;
    Cursor *cursors;
} Walk;

bool queue_call(Queue *queue, const NativeCall *call, const uint64_t *values,
                const uint64_t *on_device) {
    const void *parameters[] = {on_device, call->recipe};
    uint64_t a[CALL_ARGUMENTS];
    for (int i = 0; i < CALL_ARGUMENTS; i++) {
        uint64_t hole = call->arguments[i].hole, value = call->arguments[i].value;
        a[i] = hole == CONSTANT ? value
               : hole == VALUE  ? values[value]
               : hole == STREAM ? queue->stream
                                : (uintptr_t)parameters;
    }
    if (call->omission == IF_SAME_PLACES ? a[0] == a[1] : call->omission == IF_EMPTY && !a[1])
        return true;
    Function *function = (Function *)(uintptr_t)call->function;
    int status = function(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10]);
    if (status && !queue->failed) {
        queue->failed = call;
        queue->status = status;
    }
    return !status;
}

static bool signal_at(const Walk *walk, const NativeCall *call, int64_t link, void *at,
                      uint64_t value) {
    uint64_t values[] = {(uintptr_t)at + (uint64_t)walk->script->uses[link].counter_shift, value};
    return queue_call(walk->queue, call, values, NULL);
}

static bool await_slot(const Walk *walk, int64_t index, bool receives) {
    Queue *queue = walk->queue;
    Link *link = walk->script->program->links[index];
    const Cursor *cursor = &walk->cursors[index];
    Counter *counter = receives ? &link->rx->filled : &link->tx->drained;
    uint32_t target = receives ? cursor->taken + 1 : cursor->sent + 1 - RING_SLOTS;
    if (queue->by_host) return !guard_wait_link(queue->guard, link, counter, target, NULL);
    return signal_at(walk, &queue->signals->wait, index, counter, target);
}

static bool hand_over(const Walk *walk, const Operand *part, int64_t bytes, bool receives,
                      uint64_t stamp, const char *length) {
    const Signals *signals = walk->queue->signals;
    Link *link = walk->script->program->links[part->link];
    Cursor *cursor = &walk->cursors[part->link];
    if (receives)
        return signal_at(walk, &signals->set, part->link, &link->rx->drained, ++cursor->taken);
    if (walk->script->uses[part->link].described) {
        Descriptor *descriptor = ring_descriptor(link->tx, cursor->sent);
        uint64_t whole = stamp << 32 | (uint64_t)part_end(part, bytes);
        uint64_t ends[] = {(uintptr_t)&descriptor->length, (uintptr_t)length};
        if (!signal_at(walk, &signals->write_64, part->link, descriptor, whole)) return false;
        if (length && signals->copy_32.function &&
            !queue_call(walk->queue, &signals->copy_32, ends, NULL))
            return false;
    }
    return signal_at(walk, &signals->set, part->link, &link->tx->filled, ++cursor->sent);
}

static bool act(const Walk *walk, size_t index, int64_t chunk, const uint64_t *places,
                const uint64_t *on_device, size_t count) {
    Queue *queue = walk->queue;
    const Action *action = &walk->script->actions[index];
    /* A failed group's communicators are about to be freed. */
    if (!walk->script->program->steps[index].sources && queue->guard->failure) return false;
    if (!action->calls) return queue->step(queue->context, index, chunk, places, count);
    /* Every call is made even if one fails, since the last may be the ncclGroupEnd that matches
     * the first. */
    for (int64_t i = 0; i < action->calls; i++)
        queue_call(queue, &walk->script->calls[action->first + i], places, on_device);
    return !queue->failed;
}

static bool queue_step(const Walk *walk, size_t index, int64_t chunk) {
    const Program *program = walk->script->program;
    const Step *step = &program->steps[index];
    const Task *task = walk->task;
    const Operand *operands = operands_of(task, step);
    int64_t count = step->sources + step->targets, itemsize = (int64_t)program->arithmetic.itemsize;
    int64_t bytes = step->sources ? chunk_count(task, step, chunk) * itemsize : 0;
    /* The operands' addresses, and then their lengths. */
    uint64_t places[2 * count + 1], on_device[count + KERNEL_PLACES];
    for (int64_t i = 0; i < count; i++) {
        const Operand *operand = &operands[i];
        bool is_block = task->counts && !step->sources;
        places[count + i] = (uint64_t)(is_block ? task->counts[operand->tensor] * itemsize : bytes);
        if (operand->link < 0) {
            on_device[i] = places[i] = (uintptr_t)local_place(task, operand, chunk);
            continue;
        }
        bool receives = i < step->sources;
        if (!operand->offset && !await_slot(walk, operand->link, receives)) return false;
        Link *link = program->links[operand->link];
        const Cursor *cursor = &walk->cursors[operand->link];
        char *slot = receives ? link_slot(link, link->rx_slots, cursor->taken)
                              : link_slot(link, link->tx_slots, cursor->sent);
        places[i] = (uintptr_t)slot + (uint64_t)operand->offset;
        on_device[i] = places[i] + (uint64_t)walk->script->uses[operand->link].slot_shift;
    }
    if (!act(walk, index, chunk, places, on_device, 2 * (size_t)count)) return false;
    char *length = step->counted ? local_place(task, &operands[count], chunk) : NULL;
    for (int64_t i = count - 1; i >= 0; i--) {
        bool receives = i < step->sources;
        if (operands[i].last &&
            !hand_over(walk, &operands[i], bytes, receives, step_stamp(task, step), length))
            return false;
    }
    return true;
}

/* Reserves numbers for all the task's messages, and puts each link's first numbers in `cursors`.
 *
 * This is done before any step is enqueued. A long plan can fill the driver's queue, which then
 * drains only if pumps and proxies already expect the messages. */
static void book_messages(const Task *task, Cursor *cursors) {
    const Program *program = task->program;
    memset(cursors, 0, program->link_count * sizeof *cursors);
    for (const Step *step = program->steps; step < program->steps + program->step_count; step++) {
        const Operand *operands = operands_of(task, step);
        for (int64_t i = 0; i < step->sources + step->targets; i++) {
            if (!operands[i].last) continue;
            Cursor *total = &cursors[operands[i].link];
            *(i < step->sources ? &total->taken : &total->sent) +=
                (uint32_t)(end_chunk(task, step) - step->first_chunk);
        }
    }
    for (size_t index = 0; index < program->link_count; index++) {
        Link *link = program->links[index];
        Cursor total = cursors[index];
        link->streamed = true;
        cursors[index] = (Cursor){atomic_fetch_add(&link->sent, total.sent),
                                  atomic_fetch_add(&link->received, total.taken)};
        if (total.sent) link_ring_doorbell(link);
    }
}

bool queue_run(Queue *queue, const Script *script, const Task *task) {
    const Program *program = script->program;
    Cursor cursors[program->link_count + 1];
    book_messages(task, cursors);
    Walk walk = {queue, script, task, cursors};
    for (int64_t tick = program->first_tick, end = end_tick(task); tick < end; tick++) {
        for (size_t index = 0; index < program->step_count; index++) {
            const Step *step = &program->steps[index];
            int64_t chunk = tick - step->lag;
            if (has_chunk(task, step, chunk) && !queue_step(&walk, index, chunk)) return false;
        }
    }
    return true;
}
