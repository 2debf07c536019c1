/* Makes bulk traffic over TCP yield to the rest of this process's.
 *
 * While other links are in use, bulk only tops up what all the sockets hold, sent or not, to a
 * window of under a millisecond at the rate that it has measured. So a collective finds little
 * ahead of it, and has the link to itself until its own bytes are nearly gone. */
#pragma once
#include "system.h"

/* How long a refused sender waits before it asks again. */
#define PACE_NS (150 * MICROSECOND)

/* One socket's sending side. */
typedef struct Outlet {
    int socket;
    bool is_bulk;
    _Atomic int64_t written, written_at;

    /* The pacer's own. */
    struct Outlet *next;
    int64_t delivered, delivered_at;
} Outlet;

void pacer_add(Outlet *outlet);
void pacer_remove(Outlet *outlet);
void pacer_forget_all(void);

/* How many of `wanted` bytes a bulk outlet may write now. */
size_t pacer_allowance(Outlet *outlet, size_t wanted);

static inline void pacer_count(Outlet *outlet, size_t bytes) {
    atomic_store_explicit(&outlet->written_at, now_ns(), memory_order_relaxed);
    outlet->written += (int64_t)bytes;
}
