/* Two ranks in one process, so that ThreadSanitizer sees both ends of their link. */
#pragma once
#include "check.h"
#include "pump.h"
#include "runner.h"

typedef struct {
    Guard guard;
    Runner runner;
    Link link;
    int rank;
    Pump *pump;
    int sockets[2 * MAX_SOCKETS], socket_count;
} End;

/* Returns the two ends. With no sockets they share memory and trade slots; else each has a pump. */
End *pair_open(int sockets, size_t slot_bytes);
/* The same on one socket, where the first `inline_ends` ends do their own moving. */
End *pair_open_inline(int inline_ends, size_t slot_bytes);
void pair_close(End *ends);

/* Stops the end's pump and closes its sockets, as a rank that exits does. */
void end_leave(End *end);

/* A message whose bytes follow from its length and tag. Both wait for the link. */
Cause end_send(End *end, uint32_t length, int64_t tag);
Cause end_expect(End *end, uint32_t length, int64_t tag);
