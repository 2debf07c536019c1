/* A pipelined all-reduce on two ranks: each sums one half, and sends that back. */
#include "pair.h"
#include "pool.h"

enum { INPUT, OUTPUT, CHUNKS = 3 };

typedef struct {
    End *end;
    int64_t count; /* of a chunk */
    uint32_t calls;
    bool in_parts, queued, slow;
    bool brief; /* it and the runner's thread take turns at its tasks */
    uint32_t vendor_calls, vendor_fails_at;
    Step steps[5];
    Operand operands[10];
    Link *link;
    Program program;
} Rank;

static Operand local(const Rank *rank, int tensor, int half, int64_t first) {
    int64_t stride = rank->count * 4;
    return (Operand){.link = -1,
                     .tensor = tensor,
                     .offset = half * CHUNKS * stride + first * 4,
                     .stride = stride,
                     .lender = -1};
}

static Operand part(int64_t first, bool last, int lender) {
    return (Operand){.offset = first * 4, .last = last, .lender = lender};
}

static void add_step(Rank *rank, int lag, int64_t count, int sources, int targets,
                     const Operand *operands) {
    Step *step = &rank->steps[rank->program.step_count++];
    int64_t first =
        step == rank->steps ? 0 : step[-1].operands + step[-1].sources + step[-1].targets;
    *step = (Step){.lag = lag,
                   .end_chunk = CHUNKS,
                   .count = count,
                   .sources = sources,
                   .targets = targets,
                   .operands = first};
    for (int i = 0; i < sources + targets; i++) rank->operands[first + i] = operands[i];
}

static void compile(Rank *rank) {
    int own = rank->end->rank, other = !own;
    int64_t count = rank->count, head = rank->in_parts ? count / 3 : 0;
    rank->link = &rank->end->link;
    rank->program = (Program){.steps = rank->steps,
                              .operands = rank->operands,
                              .links = &rank->link,
                              .link_count = 1,
                              .tensor_count = 2,
                              .end_tick = CHUNKS + 2,
                              .checksum = 77,
                              .ranks = 2};
    CHECK(arithmetic_find(&rank->program.arithmetic, "int32", "sum"));
    if (head)
        add_step(rank, 0, head, 1, 1,
                 (Operand[]){local(rank, INPUT, other, 0), part(0, false, -1)});
    add_step(rank, 0, count - head, 1, 1,
             (Operand[]){local(rank, INPUT, other, head), part(head, true, head ? -1 : 0)});
    add_step(rank, 1, count, 2, 2,
             (Operand[]){part(0, true, -1), local(rank, INPUT, own, 0), local(rank, OUTPUT, own, 0),
                         part(0, true, 2)});
    if (!rank->brief) add_step(rank, 2, 0, 0, 0, NULL);
    add_step(rank, 2, count, 1, 1, (Operand[]){part(0, true, -1), local(rank, OUTPUT, other, 0)});
}

static bool vendor(void *context, uint32_t number, size_t step, int64_t chunk) {
    Rank *rank = context;
    CHECK(number == rank->vendor_calls / CHUNKS + 1 && chunk == rank->vendor_calls % CHUNKS);
    CHECK(!rank->steps[step].sources);
    if (rank->slow) nap(MILLISECOND);
    return ++rank->vendor_calls != rank->vendor_fails_at;
}

static void *serve(void *rank) {
    runner_serve(&((Rank *)rank)->end->runner, &(Hooks){{NULL, rank}, vendor});
    return NULL;
}

static uint32_t element(uint32_t rank, uint32_t call, size_t index) {
    return (uint32_t)index * (2654435761u + rank) + call * 40503u;
}

static Task *new_task(Rank *rank, uint32_t number, uint32_t *input, uint32_t *output) {
    Task *task = allocate(sizeof *task + 2 * sizeof(char *));
    *task = (Task){.program = &rank->program, .number = number};
    task->tensors[INPUT] = (char *)input;
    task->tensors[OUTPUT] = (char *)output;
    return task;
}

/* The tensors are freed as the call ends, so that a mover that still read them would be caught. */
static bool all_reduce(Rank *rank, uint32_t number) {
    Runner *runner = &rank->end->runner;
    size_t count = 2 * CHUNKS * (size_t)rank->count;
    uint32_t *input = allocate(count * 4), *output = allocate(count * 4);
    uint32_t own = (uint32_t)rank->end->rank;
    for (size_t i = 0; i < count; i++) input[i] = element(own, number, i);
    Task *task = new_task(rank, number, input, output);
    if (rank->brief) {
        task->is_brief = true;
        if (number % 7 == own) nap(200 * MICROSECOND);
        if (runner_try(runner, task, 0))
            free(task);
        else
            runner_submit(runner, task);
        /* A caller may wait, poll, or do neither. */
        if (number % 3 == 0) CHECK(runner_wait(runner, number, PATIENCE_NS));
        while (number % 3 == 1 && !runner_wait(runner, number, 0)) nap(10 * MICROSECOND);
        CHECK(counter_wait(&runner->retired, number, false, PATIENCE_NS));
    } else if (rank->queued) {
        runner_submit(runner, task);
        CHECK(counter_wait(&runner->retired, number, false, PATIENCE_NS));
    } else {
        runner_execute(runner, task, &(Hooks){{NULL, rank}, vendor});
        free(task);
    }
    free(input);
    bool succeeded = runner->succeeded == number;
    for (size_t i = 0; succeeded && i < count; i++)
        CHECK(output[i] == element(0, number, i) + element(1, number, i));
    free(output);
    return succeeded;
}

static void *run_rank(void *argument) {
    Rank *rank = argument;
    compile(rank);
    pthread_t server = rank->queued ? spawn(serve, rank) : 0;
    for (uint32_t number = 1; number <= rank->calls && all_reduce(rank, number);) number++;
    runner_stop(&rank->end->runner);
    if (rank->queued) join(server);
    return NULL;
}

static void run_both(End *ends, Rank first, Rank second) {
    first.end = &ends[0];
    second.end = &ends[1];
    pthread_t thread = spawn(run_rank, &second);
    run_rank(&first);
    join(thread);
}

static void check_calls(int sockets, int64_t count, uint32_t calls) {
    End *ends = pair_open(sockets, (size_t)count * 4);
    run_both(ends, (Rank){.count = count, .calls = calls},
             (Rank){.count = count, .calls = calls, .in_parts = true, .queued = true});
    for (int rank = 0; rank < 2; rank++)
        CHECK(ends[rank].runner.succeeded == calls && !ends[rank].guard.failure);
    bool lent = false;
    for (int slot = 0; slot < RING_SLOTS; slot++) lent |= !!ends[0].link.lent[slot];
    CHECK(lent == (sockets && count * 4 >= 64 << 10));
    pair_close(ends);
}

enum { THREE_STRIPES = (768 << 10) / 4 + 5 };

TEST(a_reply_takes_the_slot_of_what_it_answers) {
    End *ends = pair_open(0, 64);
    Rank rank = {.end = &ends[0]};
    compile(&rank);
    rank.program.step_count = 0;
    rank.program.end_tick = 1;
    add_step(&rank, 0, 1, 2, 1,
             (Operand[]){part(0, true, -1), local(&rank, INPUT, 0, 0), part(0, true, -1)});
    int32_t *question = (int32_t *)link_tx_slot(&ends[1].link);
    *question = 21;
    link_publish(&ends[1].link,
                 (Descriptor){.length = 4, .stamp = call_stamp(rank.program.checksum, 1)});
    Task *task = new_task(&rank, 1, &(uint32_t){100}, NULL);
    runner_execute(&ends[0].runner, task, &(Hooks){0});
    free(task);
    CHECK(link_rx_slot(&ends[1].link) == (char *)question && *question == 121);
    pair_close(ends);
}

TEST(a_brief_task_ends_whoever_runs_it) {
    for (int sockets = 0; sockets <= 1; sockets++) {
        End *ends = pair_open(sockets, 20);
        Rank rank = {.count = 5, .calls = 90, .queued = true, .brief = true};
        run_both(ends, rank, rank);
        for (int side = 0; side < 2; side++) CHECK(ends[side].runner.succeeded == rank.calls);
        pair_close(ends);
    }
}

TEST(ranks_trade_slots_in_shared_memory) {
    check_calls(0, 5, 300);
    check_calls(0, 4099, 30);
}

TEST(ranks_reduce_over_the_pump) {
    check_calls(1, 5, 100);
    check_calls(2, 20011, 10);
}

TEST(ranks_drive_their_own_sockets) {
    for (int inline_ends = 1; inline_ends <= 2; inline_ends++) {
        for (int64_t count = 5; count < 1 << 18; count *= 30) {
            End *ends = pair_open_inline(inline_ends, (size_t)count * 4);
            EVENTUALLY(count_threads("hetccl-receive") == (inline_ends == 1));
            run_both(ends, (Rank){.count = count, .calls = 4},
                     (Rank){.count = count, .calls = 4, .in_parts = true, .queued = true});
            CHECK(ends[0].runner.succeeded == 4 && ends[1].runner.succeeded == 4);
            pair_close(ends);
        }
    }
}

static void *abort_soon(void *end) {
    EVENTUALLY(((End *)end)->link.sent != COUNTER_START);
    guard_fail(&((End *)end)->guard, ABORTED, -1);
    return NULL;
}

TEST(an_abort_ends_a_driven_wait) {
    End *ends = pair_open_inline(2, THREE_STRIPES * 4);
    pthread_t aborter = spawn(abort_soon, &ends[0]);
    run_rank(&(Rank){.end = &ends[0], .count = THREE_STRIPES, .calls = 1});
    join(aborter);
    CHECK(guard_cause(&ends[0].guard) == ABORTED && !ends[0].runner.succeeded);
    CHECK(end_expect(&ends[1], 0, 0) == PEER_CLOSED);
    pair_close(ends);
}

TEST(ranks_lend_striped_messages_and_share_the_pool) {
    pool_resize(FOR_CALLS, 3);
    check_calls(3, THREE_STRIPES, 3);
    CHECK(count_threads("hetccl-pool") == 2);
    pool_resize(FOR_CALLS, 1);
}

TEST(ranks_that_disagree_accept_nothing) {
    for (int sockets = 0; sockets < 2; sockets++) {
        End *ends = pair_open(sockets, 4096);
        run_both(ends, (Rank){.count = 100, .calls = 1}, (Rank){.count = 101, .calls = 1});
        CHECK(!ends[0].runner.succeeded && !ends[1].runner.succeeded);
        CHECK(guard_cause(&ends[0].guard) == MISMATCH || guard_cause(&ends[1].guard) == MISMATCH);
        pair_close(ends);
    }
}

TEST(a_failed_vendor_call_ends_both_ranks) {
    for (int sockets = 0; sockets < 3; sockets++) {
        End *ends = pair_open(sockets, 80000);
        run_both(ends, (Rank){.count = 20000, .calls = 9, .vendor_fails_at = 2 * CHUNKS + 1},
                 (Rank){.count = 20000, .calls = 9, .queued = true, .slow = true});
        CHECK(guard_cause(&ends[0].guard) == INTERRUPTED && ends[0].runner.succeeded == 2);
        CHECK(guard_cause(&ends[1].guard) == (sockets ? PEER_CLOSED : PEER_FAILED));
        CHECK(ends[1].runner.succeeded <= 2);
        pair_close(ends);
    }
}

TEST(an_abort_recalls_what_was_lent) {
    for (int round = 0; round < 4; round++) {
        End *ends = pair_open(3, THREE_STRIPES * 4);
        pthread_t aborter = spawn(abort_soon, &ends[0]);
        run_rank(&(Rank){.end = &ends[0], .count = THREE_STRIPES, .calls = 1});
        join(aborter);
        CHECK(ends[0].guard.failure && !ends[0].runner.succeeded && ends[0].link.lent[0]);
        EVENTUALLY(ends[1].link.rx->closed);
        pair_close(ends);
    }
}
