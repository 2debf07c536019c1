/* Enqueues tasks on a device's stream, through C functions that the backend names.
 *
 * No vendor is known here. A call is a function's address, and arguments with holes to fill.
 * hetccl/device/native_call.py lays calls out. */
#pragma once
#include "program.h"

enum { CALL_ARGUMENTS = 11, KERNEL_PLACES = 24 };

typedef enum {
    CONSTANT,
    VALUE, /* one of the values given: a step's are its operands' addresses, then their lengths */
    STREAM,
    PARAMETERS, /* a kernel's two: all the values, and the recipe */
} Hole;

/* When a call would do nothing, and so is left out. */
typedef enum { NEVER, IF_SAME_PLACES, IF_EMPTY } Omission;

typedef struct {
    uint64_t function; /* takes integers and pointers, and returns 0 for success */
    uint64_t omission; /* it looks at the first two arguments: two places, or a place and a size */
    struct {
        uint64_t hole, value;
    } arguments[CALL_ARGUMENTS];
    uint64_t recipe[4];
    char name[32];
} NativeCall;

/* Each takes a counter's address and a value. The last takes two addresses, and may be missing. */
typedef struct {
    NativeCall wait, set, write_64, copy_32;
} Signals;

/* What carries out one step. With no calls, Python does. */
typedef struct {
    int64_t first, calls;
} Action;

typedef struct {
    int64_t counter_shift; /* from a host address to the one at which the device sees it */
    int64_t slot_shift;
    int64_t described; /* whether the other end reads descriptors */
} LinkUse;

typedef struct {
    const Program *program;
    const Action *actions;
    const NativeCall *calls;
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
    const NativeCall *failed;
    int status;
} Queue;

/* `on_device` are the values as a kernel must see them. Returns whether it succeeded. */
bool queue_call(Queue *queue, const NativeCall *call, const uint64_t *values,
                const uint64_t *on_device);

/* Stops early, and returns false, if a call, a step or the guard fails. */
bool queue_run(Queue *queue, const Script *script, const Task *task);
