/* Runs a task's steps on the host, and keeps the runner's queue of tasks. A task is "brief" if it
 * takes less time than waking the runner's thread would. */
#include "runner.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "bypass.h"
#include "pump.h"

/* How long a failed call waits for the RDMA proxy to take the NICs off its tensors. */
#define SETTLE_NS (2000 * MILLISECOND)

/* Returns the counter that must reach `*target` before a step can use the link's next slot. */
static Counter *slot_counter(Link *link, bool receives, uint32_t *target) {
    *target = receives ? link_message_target(link) : link_room_target(link);
    return receives ? &link->rx->filled : &link->tx->drained;
}

/* Whether a step's operand is a part of a message that exists for this chunk. */
static bool is_in_message(const Task *task, const Step *step, int64_t i, int64_t chunk) {
    const Operand *operands = operands_of(task, step);
    return operands[i].link >= 0 && has_message(task, channel_of(step, operands, i), chunk);
}

/* Whether the step's slots are all ready within `ns`. It changes nothing. */
static bool is_ready(const Task *task, const Step *step, int64_t chunk, int64_t ns) {
    const Operand *operands = operands_of(task, step);
    int64_t deadline = 0;
    for (int64_t i = 0; i < step->sources + step->targets; i++) {
        if (operands[i].offset || !is_in_message(task, step, i, chunk)) continue;
        Link *link = task->program->links[operands[i].link];
        uint32_t target;
        Counter *counter = slot_counter(link, i < step->sources, &target);
        while (!reached(counter->value, target)) {
            if (!deadline) deadline = now_ns() + ns;
            if (now_ns() > deadline) return false;
            if (link->is_inline)
                pump_progress(link, counter, target, 0);
            else if (link_may_spin(link, counter))
                cpu_pause();
            else if (!try_yield())
                return false;
        }
    }
    return true;
}

/* Waits for the step's slots, and checks the stamp and length of each message received. Several
 * steps may share a message, and only the step with the first part waits for its slot.
 *
 * Sets `offsets` to where each part begins in its slot, or to -1 for any other operand. */
static Cause open_slots(Guard *guard, Task *task, const Step *step, int64_t chunk, int64_t bytes,
                        int64_t *offsets, const Interrupt *interrupt) {
    const Operand *operands = operands_of(task, step);
    for (int64_t i = 0; i < step->sources + step->targets; i++) {
        offsets[i] = -1;
        if (!is_in_message(task, step, i, chunk)) continue;
        size_t channel = channel_of(step, operands, i);
        Link *link = task->program->links[operands[i].link];
        bool receives = i < step->sources;
        offsets[i] = claim_part(task, &operands[i], channel, bytes);
        if (!operands[i].offset) {
            uint32_t target;
            Counter *counter = slot_counter(link, receives, &target);
            if (guard_wait_link(guard, link, counter, target, interrupt)) break;
        }
        if (!receives) continue;
        if (operands[i].in_place & RECALLS && link->lending) {
            uint32_t target = link->sent - (uint32_t)operands[i].landing;
            if (guard_wait_link(guard, link, &link->tx->drained, target, interrupt)) break;
        }
        const Descriptor *got = ring_descriptor(link->rx, link->received);
        int64_t end = offsets[i] + part_bytes(&operands[i], bytes);
        if (got->stamp != message_stamp(task, channel) ||
            (operands[i].last && (step->counted ? got->length > end : got->length != end))) {
            guard_fail(guard, MISMATCH, link->peer);
            break;
        }
    }
    return guard_cause(guard);
}

/* If this step reads a whole message, no later step needs it. So its slot can be reused for the
 * next message that this rank sends on the link. */
static void trade_slot(Link *link, const Operand *source) {
    bool whole = source->last && !source->offset;
    if (link->trades && whole && !link->drafting && link_has_room(link)) link_trade(link);
}

/* The bytes to copy in a counted step, whose sender may cut the message short. The sender reads
 * the length from the step's extra operand, and the receiver from the slot's descriptor. */
static int64_t counted_length(const Task *task, const Step *step, int64_t chunk, int64_t most) {
    const Operand *operands = operands_of(task, step);
    uint32_t length;
    if (operands[0].link < 0) {
        memcpy(&length, local_place(task, &operands[2], chunk), sizeof length);
    } else {
        Link *link = task->program->links[operands[0].link];
        length = ring_descriptor(link->rx, link->received)->length;
    }
    return length < most ? length : most;
}

/* Whether a long copy should write past the cache. A reduction should not, since it writes where it
 * has just read. Nor should a step whose slots a pump or a device reads. */
static bool bypasses_cache(const Task *task, const Step *step, int64_t bytes) {
    const Program *program = task->program;
    const Operand *operands = operands_of(task, step);
    if (program->arithmetic.combine || step->counted) return false;
    int64_t total = task->counts ? task->counts[step->block] * (int64_t)program->arithmetic.itemsize
                                 : bytes * (step->end_chunk - step->first_chunk);
    if (!bypass_pays((size_t)total)) return false;
    for (int64_t i = 0; i < step->sources + step->targets; i++) {
        const Link *link = operands[i].link < 0 ? NULL : program->links[operands[i].link];
        if (link && (!link->trades || (i >= step->sources && link->traded))) return false;
    }
    return true;
}

/* Whether a step only copies local data, unchanged, to be one whole message on a link. */
static bool only_sends(const Step *step, const Operand *operands) {
    const Operand *source = operands, *target = operands + 1;
    return step->sources == 1 && step->targets == 1 && !step->divide && source->link < 0 &&
           !source->scaled && !source->halved && !target->halved && !target->offset && target->last;
}

static Cause run_fold(Guard *guard, Task *task, const Step *step, int64_t chunk,
                      const Interrupt *interrupt) {
    const Program *program = task->program;
    const Operand *operands = operands_of(task, step);
    int64_t operand_count = step->sources + step->targets;
    int64_t count = chunk_count(task, step, chunk);
    int64_t bytes = count * (int64_t)program->arithmetic.itemsize;
    int64_t offsets[operand_count];
    if (open_slots(guard, task, step, chunk, bytes, offsets, interrupt)) return guard_cause(guard);
    if (step->counted) count = bytes = counted_length(task, step, chunk, count);

    char *places[operand_count];
    int scaled[operand_count];
    bool halved[operand_count], any_halved = false;
    uint32_t flags[operand_count];
    int placed = 0;
    bool skips_slot = false;
    for (int64_t i = 0; i < operand_count; i++) {
        const Operand *operand = &operands[i];
        Link *link = operand->link < 0 ? NULL : program->links[operand->link];
        scaled[i] = (int)operand->scaled;
        any_halved |= halved[placed] = operand->halved;
        flags[i] = 0;
        if (operand->in_place && i >= step->sources) {
            InPlace *in_place = ring_in_place(link->tx, link->sent);
            flags[i] = describe_in_place(task, operands, i, chunk, true, in_place);
        }
        if (!link) {
            places[placed++] = local_place(task, operand, chunk);
        } else if (offsets[i] < 0) {
            places[placed++] = NULL;
        } else if (i < step->sources) {
            /* The first target of a message that has landed serves as the source for the rest. */
            if (has_landed(task, operand)) continue;
            places[placed++] = link_rx_slot(link) + offsets[i];
            trade_slot(link, operand);
        } else if (flags[i] & IS_LENT) {
            link->lending = true;
        } else if (link->pump && operand->lender >= 0 && bytes >= LEND_BYTES) {
            link->lent[link->sent % RING_SLOTS] =
                local_place(task, &operands[operand->lender], chunk);
            link->lending = true;
        } else if (pump_sends_at_once(link, (size_t)bytes) && only_sends(step, operands)) {
            skips_slot = true;
        } else {
            link->lent[link->sent % RING_SLOTS] = NULL;
            link->drafting = !operand->last;
            places[placed++] = link_tx_slot(link) + offsets[i];
        }
    }
    fold_run(&(Fold){&program->arithmetic, (size_t)count, (int)step->sources,
                     placed - (int)step->sources, places, scaled, step->divide, program->ranks,
                     any_halved ? halved : NULL, bypasses_cache(task, step, bytes),
                     program->canonical});

    /* A failed peer's released stream may have overwritten a slot while it was being read. */
    for (int64_t i = 0; i < step->sources; i++) {
        Link *link = operands[i].link < 0 ? NULL : program->links[operands[i].link];
        if (link && link->page->failed) guard_fail(guard, PEER_FAILED, link->peer);
    }
    if (guard->failure) return guard_cause(guard);
    for (int64_t i = operand_count - 1; i >= 0; i--) {
        if (!operands[i].last || offsets[i] < 0) continue;
        Link *link = program->links[operands[i].link];
        uint32_t length = (uint32_t)(offsets[i] + part_bytes(&operands[i], bytes));
        uint32_t stamp = message_stamp(task, channel_of(step, operands, i));
        ADD(link->counts.bytes[i < step->sources], length);
        Descriptor descriptor = {length | flags[i], stamp, 0, 0, 0};
        if (i < step->sources)
            link_release(link);
        else if (skips_slot)
            pump_hand_over_from(link, descriptor, places[0]);
        else
            pump_hand_over(link, descriptor);
    }
    return OK;
}

typedef enum { COMPLETED, FAILED, PAUSED } Outcome;

/* Runs the task's remaining steps. If `hooks` is NULL, it returns PAUSED instead of calling the
 * library, or waiting longer than `ns` for a slot. */
static Outcome run_program(Guard *guard, Task *task, const Hooks *hooks, int64_t ns) {
    const Program *program = task->program;
    const Interrupt *interrupt = hooks ? &hooks->interrupt : NULL;
    if (guard->failure) return FAILED;
    if (task->awaits_prelude && !hooks) return PAUSED;
    if (task->awaits_prelude && !run_prelude(guard, task, interrupt)) return FAILED;
    int64_t ticks = end_tick(task) - program->first_tick;
    for (; task->ticks_done < ticks; task->ticks_done++, task->steps_done = 0) {
        for (; task->steps_done < program->step_count; task->steps_done++) {
            const Step *step = &program->steps[task->steps_done];
            int64_t chunk = program->first_tick + task->ticks_done - step->lag;
            if (!has_chunk(task, step, chunk)) continue;
            if (!hooks && !(step->sources && is_ready(task, step, chunk, ns))) return PAUSED;
            if (step->sources) {
                if (run_fold(guard, task, step, chunk, interrupt)) return FAILED;
            } else if (!hooks->python(interrupt->context, task->number, task->steps_done, chunk)) {
                guard_fail(guard, INTERRUPTED, -1);
                return FAILED;
            }
        }
    }
    return COMPLETED;
}

bool run_prelude(Guard *guard, Task *task, const Interrupt *interrupt) {
    Task *exchange = malloc(sizeof *exchange + sizeof(char *));
    if (!exchange) {
        guard_fail(guard, INTERRUPTED, -1);
        return false;
    }
    *exchange = (Task){.program = task->program->prelude, .number = task->number};
    exchange->tensors[0] = task->counts ? (char *)task->counts : (char *)task->tensors;
    task->awaits_prelude = run_program(guard, exchange, &(Hooks){*interrupt, NULL}, 0) != COMPLETED;
    free(exchange);
    if (task->counts && !task->awaits_prelude) task_measure(task);
    return !task->awaits_prelude;
}

/* Waits, after a failure, until no NIC can read or write the call's tensors. */
static void settle_proxies(const Program *program) {
    int64_t deadline = now_ns() + SETTLE_NS;
    for (const Step *step = program->steps; step < program->steps + program->step_count; step++) {
        const Operand *operands = program->operands + step->operands;
        for (int64_t i = 0; i < step->sources + step->targets; i++) {
            Link *link = operands[i].in_place ? program->links[operands[i].link] : NULL;
            while (link && !link->rx->closed && now_ns() < deadline)
                nanosleep(&(struct timespec){0, MILLISECOND}, NULL);
            /* A proxy that has died closes nothing, and later tasks need not wait for it again. */
            if (link) link->rx->closed = 1;
        }
    }
}

/* Waits until the movers have sent every message lent to them from the call's tensors. Only then
 * may the caller change those tensors. */
static bool recall_loans(Guard *guard, const Program *program, const Interrupt *interrupt) {
    bool recalled = true;
    for (size_t index = 0; index < program->link_count; index++) {
        Link *link = program->links[index];
        if (!link->lending) continue;
        link->lending = false;
        if (guard_wait_link(guard, link, &link->tx->drained, link->sent, interrupt)) {
            recalled = false;
            link->page->failed = 1;
            if (link->pump) pump_settle(link->pump);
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

/* Runs the task until it ends or pauses. Returns whether it has ended. */
static bool advance(Runner *runner, Task *task, const Hooks *hooks, int64_t ns) {
    const Program *program = task->program;
    Outcome outcome = run_program(runner->guard, task, hooks, ns);
    if (outcome != PAUSED) {
        bool ran = recall_loans(runner->guard, program, hooks ? &hooks->interrupt : NULL) &&
                   outcome == COMPLETED;
        if (!ran) settle_proxies(program);
        if (ran && task->copies_back)
            ran = hooks->python(hooks->interrupt.context, task->number, program->step_count, 0);
        CallTimes *times = ran ? call_log_find(runner->guard->log, task->number) : NULL;
        if (times) STORE(times->ended, now_ns());
        if (ran) runner->succeeded = task->number;
    }
    /* This thread will not wait on the links again soon, so their pumps must send what is left. */
    for (size_t index = 0; index < program->link_count; index++) {
        Link *link = program->links[index];
        if (outcome == COMPLETED) ADD(link->counts.calls, 1);
        if (link->is_inline && link->tx->drained.value != link->sent) link_ring_doorbell(link);
    }
    if (outcome == PAUSED) return false;
    atomic_store_explicit(&runner->guard->retired, task->number, memory_order_relaxed);
    counter_set(&runner->retired, task->number);
    return true;
}

void runner_execute(Runner *runner, Task *task, const Hooks *hooks) {
    advance(runner, task, hooks, 0);
}

bool runner_try(Runner *runner, Task *task, int64_t ns) { return advance(runner, task, NULL, ns); }

void runner_submit(Runner *runner, Task *task) {
    task->next = NULL;
    pthread_mutex_lock(&runner->lock);
    *(runner->first ? &runner->last->next : &runner->first) = task;
    runner->last = task;
    pthread_cond_signal(&runner->wakeup);
    pthread_mutex_unlock(&runner->lock);
}

/* Advances the first task, with the lock released meanwhile. Returns whether it has ended. */
static bool advance_first(Runner *runner, const Hooks *hooks, int64_t ns) {
    Task *task = runner->first;
    runner->is_taken = true;
    pthread_mutex_unlock(&runner->lock);
    bool ended = advance(runner, task, hooks, ns);
    pthread_mutex_lock(&runner->lock);
    runner->is_taken = false;
    if (!ended) return false;
    runner->first = task->next;
    free(task);
    return true;
}

bool runner_wait(Runner *runner, uint32_t number, int64_t ns) {
    pthread_mutex_lock(&runner->lock);
    while (runner->first && runner->first->is_brief && !runner->is_taken &&
           !reached(runner->retired.value, number) && advance_first(runner, NULL, BRIEF_WAIT_NS)) {
    }
    /* The runner's thread may have gone to sleep because this thread was running the first task. */
    if (runner->first || runner->stopping) pthread_cond_signal(&runner->wakeup);
    pthread_mutex_unlock(&runner->lock);
    return counter_wait(&runner->retired, number, false, ns);
}

void runner_serve(Runner *runner, const Hooks *hooks) {
    pthread_mutex_lock(&runner->lock);
    while (runner->first || !runner->stopping) {
        if (runner->first && !runner->is_taken)
            advance_first(runner, hooks, 0);
        else
            pthread_cond_wait(&runner->wakeup, &runner->lock);
    }
    pthread_mutex_unlock(&runner->lock);
}

void runner_stop(Runner *runner) {
    pthread_mutex_lock(&runner->lock);
    runner->stopping = true;
    pthread_cond_signal(&runner->wakeup);
    pthread_mutex_unlock(&runner->lock);
}
