/* An all-to-all whose blocks the caller's own kernels write into the slots, and read from them.
 *
 * The call has two *halves*, each of which is one kernel: one sends and the other receives. The
 * blocks must all be of one size, fit a ring, and be counted. Peers see the same messages as from
 * the plan's own steps. hetccl/moe/ports.cu is the kernels' side of this. */
#pragma once
#include "queue.h"

/* With the kernel's second parameter, and the 256 bytes that HIP adds, this many fit in 4 KiB. */
enum { MOST_PORTS = 80 };

/* One direction of a link, as a kernel needs it. Addresses are those that the device sees. */
typedef struct {
    uint64_t slots;           /* the first slot of the ring */
    uint64_t awaited, handed; /* the counter that the other end sets, and the one that this does */
    uint64_t descriptors;     /* the first slot's, or 0 if the kernel is to write none */
    uint64_t number;          /* of the call's first message; in a graph it is `relative` */
} Port;

/* The first parameter of a half's kernel. It has a port for each peer, in the order of the ranks.
 */
typedef struct {
    uint32_t count, messages, slot_bytes, stamp;
    uint32_t waits;    /* whether the kernel must itself wait for the slots */
    uint32_t progress; /* as in Table, and so are the next two */
    uint64_t bases, alarm;
    /* At its end the receiving half writes `call_number` to `finished`, unless that is 0. */
    uint64_t finished, call_number;
    Port of[MOST_PORTS];
} Ports;

typedef struct {
    const NativeCall *launch; /* takes the same values as a Script's */
    uint64_t blocks, threads;
    const void *parameter; /* the kernel's second */
} HalfKernel;

/* Launches a half's kernel. With no ports, the kernel uses no link. */
bool half_launch(Stream *stream, const HalfKernel *kernel, const Ports *ports);

/* Enqueues the half of a task that sends, or else the one that `receives`. If the call `overlaps`
 * other work, the second kernel starts only once its messages have come. */
bool half_queue(Queue *queue, const Script *script, const Task *task, const HalfKernel *kernel,
                bool receives, bool overlaps);
