/* Sends and receives that a graph has captured.
 *
 * The hosts match such a transfer anew at each replay, as they would any other. But a graph cannot
 * take new copies, so the kernel in backends/transfers.cu moves the pieces. That kernel and the
 * mailbox talk through the transfer's *placement*, in pinned host memory. */
#pragma once
#include "../channel.h"

enum { MOST_CAPTURED_TRANSFERS = 64, TRANSFER_THREADS = 256, PLACEMENT_BYTES = 128 };

/* Every field that counts, counts replays. A short receive has room for its data after
 * PLACEMENT_BYTES, in case its message was set aside before the replay. */
typedef struct {
    /* The host writes these. Once a replay is `granted`, its first piece has the number `first`, or
     * else its message `is_kept` in that room. */
    Word announced, granted, first, is_kept, has_failed;
    /* Each of the kernel's blocks writes one of each of these. */
    Word started[RING_SLOTS], ended[RING_SLOTS];
} Placement;

/* One entry of the kernel's parameter. All addresses are as the device sees them. */
typedef struct {
    uint64_t placement, alarm, tensor, slots, ring;
    uint64_t bytes : 62, sends : 1, describes : 1;
    uint32_t piece_bytes, slot_bytes;
} CapturedTransfer;

static inline bool placement_has_ended(const Placement *placement, uint32_t replay) {
    for (int block = 0; block < RING_SLOTS; block++)
        if (!reached(placement->ended[block], replay)) return false;
    return true;
}
