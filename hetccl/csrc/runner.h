/* Runs plans on the host: inline for a blocking call, else in order on one thread. */
#pragma once
#include "fold.h"
#include "guard.h"

/* Steps and operands arrive from Python as arrays of int64, in this order. */
typedef struct {
    int64_t lag, first_chunk, end_chunk, count;
    int64_t sources, targets; /* no sources: a call of the vendor's library */
    int64_t divide;
    int64_t operands; /* the index of the first */
    /* A copy of bytes to or from one whole message, which may be cut short. One more operand has
     * its length, as 32 bits, for the sender. */
    int64_t counted;
} Step;

typedef struct {
    int64_t link;                         /* -1: local memory */
    int64_t tensor, offset, stride, wrap; /* in bytes, but for `tensor` and `wrap` */
    int64_t last, scaled;
    int64_t lender; /* the operand from which a mover may send this part in place, or -1 */
    int64_t salt;   /* what this pair of ranks adds to the call's stamp */
    int64_t halved; /* a part of a float32 call that travels as bfloat16 */
} Operand;

typedef struct {
    Step *steps;
    Operand *operands;
    Link **links;
    size_t step_count, link_count, tensor_count;
    int64_t first_tick, end_tick;
    Arithmetic arithmetic;
    uint32_t signature;
    int ranks;
} Program;

typedef struct {
    Interrupt interrupt;
    /* Makes one vendor call, or past the last step copies results back. False if it failed. */
    bool (*vendor)(void *context, uint32_t number, size_t step, int64_t chunk);
} Hooks;

typedef struct Task {
    struct Task *next;
    const Program *program;
    uint32_t number;
    bool copies_back; /* its tensors stand in for the caller's */
    char *tensors[];
} Task;

typedef struct {
    Guard *guard;
    pthread_mutex_t lock;
    pthread_cond_t wakeup;
    Task *first, *last;
    bool stopping;
    Counter retired; /* the number of the last task that will touch no more memory */
    Word succeeded;  /* the number of the last task that completed */
} Runner;

/* Both ends of a message must be in the same call. */
static inline uint32_t call_stamp(uint32_t signature, uint32_t number) {
    return signature + number * UINT32_C(0x9E3779B1);
}

static inline char *local_place(char *const *tensors, const Operand *operand, int64_t chunk) {
    int64_t turn = operand->wrap ? chunk % operand->wrap : chunk;
    return tensors[operand->tensor] + operand->offset + turn * operand->stride;
}

/* Where in its message a part ends, for a step of `bytes`. */
static inline int64_t part_end(const Operand *part, int64_t bytes) {
    return part->offset + (part->halved ? bytes / 2 : bytes);
}

/* Shows `stamp` to one peer, and fails the guard unless another shows the same. */
Cause stamps_agree(Guard *guard, Link *after, Link *before, uint32_t stamp,
                   const Interrupt *interrupt);

void runner_init(Runner *runner, Guard *guard);
void runner_execute(Runner *runner, const Task *task, const Hooks *hooks);
void runner_submit(Runner *runner, Task *task); /* takes over the task's memory */
void runner_serve(Runner *runner, const Hooks *hooks);
void runner_stop(Runner *runner);
