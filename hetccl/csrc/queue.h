/* Enqueues tasks on a device's stream, a batch of steps at a time.
 *
 * hetccl/planner/batches.py says what a batch is, and hetccl/executor/script.py builds the arrays.
 */
#pragma once
#include "booking.h"

/* Each takes a counter's address and a value. The last takes two addresses, and may be missing.
 * `set` also gets the number of sets that follow at once, so that they can all share one event. */
typedef struct {
    NativeCall wait, set, write_64, copy_32;
} Signals;

/* What carries out one step. A fold of under `table_limit` bytes goes into its batch's table. For
 * any other step the core makes the calls or, if there are none, asks Python. With -1 calls, it
 * does nothing, since Python carries the step out together with another. */
typedef struct {
    int64_t first, calls;
    int64_t table_limit;
    int64_t touches_host; /* whether any operand is in host memory */
    int64_t batch_end;    /* the index of the step after this step's batch */
} Action;

typedef struct {
    int64_t counter_shift; /* from a host address to the one at which the device sees it */
    int64_t is_direct;     /* whether the slots are in device memory */
    int64_t described;     /* whether the other end reads descriptors */
} LinkUse;

typedef struct {
    const Program *program;
    const Action *actions;
    const NativeCall *calls;
    const LinkUse *uses;
    const NativeCall *launch; /* of the kernel that takes a table; NULL if the device has none */
    uint32_t format, op;      /* the call's dtype and op, as that kernel numbers them */
    bool may_spin;            /* whether a kernel may wait, as no peer shares the device */
    bool suits_tables;        /* whether tables can have every fold, wait and hand-over */
} Script;

typedef struct {
    Guard *guard;
    const Signals *signals;
    Stream stream;
    bool by_host; /* this thread waits for each slot, and the stream never does */
    /* Where the stream writes the call's number at the call's end, or 0. */
    uint64_t finished;
    const Capture *capture; /* NULL unless the stream is capturing a graph */
    /* `note` is told of each step that has no calls, with its length and its operands' addresses.
     * At the end of the batch, `flush` carries them all out. Each returns false if it failed. */
    bool (*note)(void *context, size_t step, uint64_t bytes, const uint64_t *places, size_t count);
    bool (*flush)(void *context, int64_t chunk);
    void *context;
} Queue;

/* Stops early, and returns false, if a call, a step or the guard fails. */
bool queue_run(Queue *queue, const Script *script, Task *task);

/* Tells the watchdog how it can see that the stream has reached a call. */
void queue_watch(const Queue *queue, const Task *task, Opening opening);
