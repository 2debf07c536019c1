/* Queues plans on a device's stream, through functions that the backend names. No vendor is known
 * here: a call is an address, and arguments with holes to fill. hetccl/foreign.py lays them out. */
#pragma once
#include "runner.h"

enum { CALL_ARGUMENTS = 11, KERNEL_PLACES = 24 };

typedef enum {
    CONSTANT,
    VALUE, /* one of those given with the call: in a step, an operand's address */
    STREAM,
    PARAMETERS, /* a kernel's two: all the values, and the recipe */
} Hole;

typedef struct {
    uint64_t function; /* takes integers and pointers, and returns 0 for success */
    uint64_t is_copy;  /* then it is left out if its first two arguments are the same */
    struct {
        uint64_t hole, value;
    } arguments[CALL_ARGUMENTS];
    uint64_t recipe[4];
    char name[32];
} Call;

/* Each takes a counter's address and a value. The last takes two addresses, and may be missing. */
typedef struct {
    Call wait, set, write_64, copy_32;
} Signals;

/* What carries out one step. With no calls, Python does. */
typedef struct {
    int64_t first, calls;
} Action;

typedef struct {
    int64_t sends, receives; /* messages in the whole plan */
    int64_t counter_shift;   /* from a host address to the one at which the device sees it */
    int64_t slot_shift;
    int64_t described; /* whether the other end reads descriptors */
} LinkUse;

typedef struct {
    const Program *program;
    const Action *actions;
    const Call *calls;
    const LinkUse *uses;
} Script;

typedef struct {
    Guard *guard;
    const Signals *signals;
    uint64_t stream;
    bool by_host; /* this thread waits for each slot, and the stream never does */
    /* Carries out a step that has no calls. Returns false if it failed. */
    bool (*step)(void *context, size_t step, int64_t chunk, const uint64_t *places, size_t count);
    void *context;
    /* The first call that failed, and what it returned. */
    const Call *failed;
    int status;
} Queue;

/* `on_device` are the values as a kernel must see them. Returns whether it succeeded. */
bool queue_call(Queue *queue, const Call *call, const uint64_t *values, const uint64_t *on_device);

/* Stops early, and returns false, if a call, a step or the guard fails. */
bool queue_run(Queue *queue, const Script *script, uint32_t number, char *const *tensors);
