/* Plays a script to a pump's receiving side, with no threads or sockets, and checks what it
 * delivers.
 *
 * The first byte chooses the number of sockets. Each action then begins with a byte that holds its
 * kind and, above that, a socket. */
#pragma once
#include <stddef.h>
#include <stdint.h>

enum { FUZZ_SOCKETS = 4, FUZZ_STRIPE = 256 << 10, FUZZ_SLOT = 4 * FUZZ_STRIPE, ACTION_BITS = 3 };

typedef enum {
    RAW_FRAME,  /* a frame's bytes follow, and are queued on the socket */
    NEAR_FRAME, /* the same, from a byte each: number past the first, stripes, odd bytes, tag */
    READ_SOME,  /* the next byte says how much the socket has ready */
    READ_ALL,
    READ_ALL_SOCKETS,
    CONSUME, /* the rank takes a message */
    HANG_UP,
    SOCKET_ERROR,
} Action;

typedef struct {
    unsigned delivered;
    int refused;
} Outcome;

Outcome play_frames(const uint8_t *script, size_t size);
