/* The pacer makes bulk TCP traffic, such as KV transfers, give way to the process's other traffic.
 *
 * While other links are in use, a bulk socket may write only if all the sockets together hold less
 * than a window of unacknowledged bytes. The window is under a millisecond at the measured rate. So
 * a collective finds little queued ahead of it, and has the network to itself until its own bytes
 * are nearly gone. */
#pragma once
#include "system.h"

/* How long a sender that was allowed nothing waits before it asks again. */
#define PACE_NS (150 * MICROSECOND)

/* One socket's sending side. */
typedef struct Outlet {
    int socket;
    bool is_bulk;
    _Atomic int64_t written, written_at;

    /* Only the pacer uses these fields. */
    struct Outlet *next;
    int64_t delivered, delivered_at;
} Outlet;

void pacer_add(Outlet *outlet);
void pacer_remove(Outlet *outlet);
/* Gives an outlet a new socket, which holds nothing yet. */
void pacer_move(Outlet *outlet, int socket);
void pacer_forget_all(void);

/* How many of `wanted` bytes a bulk outlet may write now. */
size_t pacer_allowance(Outlet *outlet, size_t wanted);

static inline void pacer_count(Outlet *outlet, size_t bytes) {
    atomic_store_explicit(&outlet->written_at, now_ns(), memory_order_relaxed);
    outlet->written += (int64_t)bytes;
}
