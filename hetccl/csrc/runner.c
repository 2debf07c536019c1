#include "runner.h"

#include <stdlib.h>
#include <string.h>

#include "bypass.h"
#include "pump.h"

/* A shorter message is cheaper to copy than to wait for. */
enum { LEND_BYTES = 64 << 10 };

/* Waits for each slot in which the step has the first part, and checks what has arrived. */
static Cause open_slots(Guard *guard, const Task *task, const Step *step, uint32_t stamp,
                        int64_t bytes, const Interrupt *interrupt) {
    const Operand *operands = task->program->operands + step->operands;
    for (int64_t i = 0; i < step->sources + step->targets; i++) {
        if (operands[i].link < 0) continue;
        Link *link = task->program->links[operands[i].link];
        bool receives = i < step->sources;
        if (!operands[i].offset) {
            Counter *counter = receives ? &link->rx->filled : &link->tx->drained;
            uint32_t target = receives ? link_message_target(link) : link_room_target(link);
            if (guard_wait_link(guard, link, counter, target, interrupt)) break;
        }
        if (!receives) continue;
        const Descriptor *got = ring_descriptor(link->rx, link->received);
        int64_t end = part_end(&operands[i], bytes);
        if (got->stamp != stamp + (uint32_t)operands[i].salt ||
            (operands[i].last && (step->counted ? got->length > end : got->length != end))) {
            guard_fail(guard, MISMATCH, link->peer);
            break;
        }
    }
    return guard_cause(guard);
}

/* A message that this step reads whole is no longer needed, so its slot can take the next to go. */
static void trade_slot(Link *link, const Operand *source) {
    bool whole = source->last && !source->offset;
    if (link->trades && whole && !link->drafting && link_has_room(link)) link_trade(link);
}

/* Waking a mover takes longer than sending a short message does. */
static void hand_over(Link *link, Descriptor descriptor) {
    link_fill(link, descriptor);
    bool pushed =
        link->pump && (link->driven || descriptor.length < LEND_BYTES) && pump_push(link->pump);
    if (!pushed && !link->driven) link_ring_doorbell(link);
}

static int64_t counted_length(const Task *task, const Step *step, int64_t chunk) {
    const Operand *operands = task->program->operands + step->operands;
    uint32_t length;
    if (operands[0].link < 0) {
        memcpy(&length, local_place(task->tensors, &operands[2], chunk), sizeof length);
    } else {
        Link *link = task->program->links[operands[0].link];
        length = ring_descriptor(link->rx, link->received)->length;
    }
    return length < step->count ? length : step->count;
}

/* A reduction writes where it has just read, and a mover or a device reads slots in its own way. */
static bool bypasses_cache(const Program *program, const Step *step, int64_t bytes) {
    const Operand *operands = program->operands + step->operands;
    if (program->arithmetic.combine || step->counted ||
        !bypass_pays((size_t)(bytes * (step->end_chunk - step->first_chunk))))
        return false;
    for (int64_t i = 0; i < step->sources + step->targets; i++) {
        const Link *link = operands[i].link < 0 ? NULL : program->links[operands[i].link];
        if (link && (!link->trades || (i >= step->sources && link->traded))) return false;
    }
    return true;
}

static Cause run_fold(Guard *guard, const Task *task, const Step *step, int64_t chunk,
                      const Interrupt *interrupt) {
    const Program *program = task->program;
    const Operand *operands = program->operands + step->operands;
    int64_t operand_count = step->sources + step->targets;
    int64_t bytes = step->count * (int64_t)program->arithmetic.itemsize;
    uint32_t stamp = call_stamp(program->signature, task->number);
    if (open_slots(guard, task, step, stamp, bytes, interrupt)) return guard_cause(guard);
    int64_t count = step->count;
    if (step->counted) count = bytes = counted_length(task, step, chunk);

    char *places[operand_count];
    bool scaled[operand_count], halved[operand_count], any_halved = false;
    int placed = 0;
    for (int64_t i = 0; i < operand_count; i++) {
        const Operand *operand = &operands[i];
        Link *link = operand->link < 0 ? NULL : program->links[operand->link];
        scaled[i] = operand->scaled;
        any_halved |= halved[placed] = operand->halved;
        if (!link) {
            places[placed++] = local_place(task->tensors, operand, chunk);
        } else if (i < step->sources) {
            places[placed++] = link_rx_slot(link) + operand->offset;
            trade_slot(link, operand);
        } else if (link->pump && operand->lender >= 0 && bytes >= LEND_BYTES) {
            link->lent[link->sent % RING_SLOTS] = places[operand->lender];
            link->lending = true;
        } else {
            link->lent[link->sent % RING_SLOTS] = NULL;
            link->drafting = !operand->last;
            places[placed++] = link_tx_slot(link) + operand->offset;
        }
    }
    fold_run(&(Fold){&program->arithmetic, (size_t)count, (int)step->sources,
                     placed - (int)step->sources, places, scaled, step->divide, program->ranks,
                     any_halved ? halved : NULL, bypasses_cache(program, step, bytes)});

    /* A failed peer's released stream may have overwritten a slot while it was being read. */
    for (int64_t i = 0; i < step->sources; i++) {
        Link *link = operands[i].link < 0 ? NULL : program->links[operands[i].link];
        if (link && link->page->failed) guard_fail(guard, PEER_FAILED, link->peer);
    }
    if (guard->failure) return guard_cause(guard);
    for (int64_t i = operand_count - 1; i >= 0; i--) {
        if (!operands[i].last) continue;
        Link *link = program->links[operands[i].link];
        uint32_t length = (uint32_t)part_end(&operands[i], bytes);
        if (i < step->sources)
            link_release(link);
        else
            hand_over(link, (Descriptor){length, stamp + (uint32_t)operands[i].salt, 0, 0, 0});
    }
    return OK;
}

static bool run_program(Guard *guard, const Task *task, const Hooks *hooks) {
    const Program *program = task->program;
    const Interrupt *interrupt = &hooks->interrupt;
    if (guard->failure) return false;
    for (int64_t tick = program->first_tick; tick < program->end_tick; tick++) {
        for (size_t index = 0; index < program->step_count; index++) {
            const Step *step = &program->steps[index];
            int64_t chunk = tick - step->lag;
            if (chunk < step->first_chunk || chunk >= step->end_chunk) continue;
            if (step->sources) {
                if (run_fold(guard, task, step, chunk, interrupt)) return false;
            } else if (!hooks->vendor(hooks->interrupt.context, task->number, index, chunk)) {
                guard_fail(guard, INTERRUPTED, -1);
                return false;
            }
        }
    }
    return true;
}

/* The caller gets its tensors back only when no mover reads them any more. */
static bool recall_loans(Guard *guard, const Program *program, const Interrupt *interrupt) {
    bool recalled = true;
    for (size_t index = 0; index < program->link_count; index++) {
        Link *link = program->links[index];
        if (!link->lending) continue;
        link->lending = false;
        if (guard_wait_link(guard, link, &link->tx->drained, link->sent, interrupt)) {
            recalled = false;
            link->page->failed = 1;
            pump_settle(link->pump);
        }
    }
    return recalled;
}

Cause stamps_agree(Guard *guard, Link *after, Link *before, uint32_t stamp,
                   const Interrupt *interrupt) {
    if (guard_wait_link(guard, after, &after->tx->drained, link_room_target(after), interrupt))
        return guard_cause(guard);
    link_publish(after, (Descriptor){0, stamp, 0, 0, 0});
    if (guard_wait_link(guard, before, &before->rx->filled, link_message_target(before), interrupt))
        return guard_cause(guard);
    if (ring_descriptor(before->rx, before->received)->stamp == stamp)
        link_release(before);
    else
        guard_fail(guard, MISMATCH, before->peer);
    return guard_cause(guard);
}

void runner_init(Runner *runner, Guard *guard) {
    runner->guard = guard;
    pthread_mutex_init(&runner->lock, NULL);
    pthread_cond_init(&runner->wakeup, NULL);
}

void runner_execute(Runner *runner, const Task *task, const Hooks *hooks) {
    bool ran = run_program(runner->guard, task, hooks);
    ran = recall_loans(runner->guard, task->program, &hooks->interrupt) && ran;
    if (ran && task->copies_back)
        ran = hooks->vendor(hooks->interrupt.context, task->number, task->program->step_count, 0);
    if (ran) runner->succeeded = task->number;
    for (size_t index = 0; index < task->program->link_count; index++) {
        Link *link = task->program->links[index];
        if (link->driven && link->tx->drained.value != link->sent) link_ring_doorbell(link);
    }
    atomic_store_explicit(&runner->guard->retired, task->number, memory_order_relaxed);
    counter_set(&runner->retired, task->number);
}

void runner_submit(Runner *runner, Task *task) {
    task->next = NULL;
    pthread_mutex_lock(&runner->lock);
    *(runner->first ? &runner->last->next : &runner->first) = task;
    runner->last = task;
    pthread_cond_signal(&runner->wakeup);
    pthread_mutex_unlock(&runner->lock);
}

void runner_serve(Runner *runner, const Hooks *hooks) {
    for (;;) {
        pthread_mutex_lock(&runner->lock);
        while (!runner->first && !runner->stopping)
            pthread_cond_wait(&runner->wakeup, &runner->lock);
        Task *task = runner->first;
        if (task) runner->first = task->next;
        pthread_mutex_unlock(&runner->lock);
        if (!task) return;
        runner_execute(runner, task, hooks);
        free(task);
    }
}

void runner_stop(Runner *runner) {
    pthread_mutex_lock(&runner->lock);
    runner->stopping = true;
    pthread_cond_signal(&runner->wakeup);
    pthread_mutex_unlock(&runner->lock);
}
