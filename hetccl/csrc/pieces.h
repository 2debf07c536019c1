/* The pieces of long sends and receives in host memory, which are too many for Python to handle. */
#pragma once
#include "channel.h"

/* The stamp of a piece, among the kinds of message in hetccl/p2p/protocol.py. */
enum { PIECE = 3 };

typedef struct {
    uint64_t transfer;
    char *next;
    size_t left, total;
} Pieces;

/* Sends and takes pieces until one side ends, other messages may be waiting, or the peer pauses. */
void pieces_move(Link *link, Pieces *out, Pieces *in);
