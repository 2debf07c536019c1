/* Moves long sends and receives between host memory and a link. Such a message goes as slot-sized
 * pieces, which are too many for Python to handle one by one. */
#pragma once
#include "channel.h"

/* The stamp that marks a piece. hetccl/p2p/protocol.py has the other kinds of message. */
enum { PIECE = 3 };

/* One direction's transfer: its number, its next byte, and its remaining and total bytes. */
typedef struct {
    uint64_t transfer;
    char *next;
    size_t left, total;
} Pieces;

/* Sends and receives pieces for up to a millisecond. Returns sooner if either transfer ends,
 * another kind of message arrives, or the peer pauses. */
void pieces_move(Link *link, Pieces *out, Pieces *in);
