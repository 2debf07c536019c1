#include <string.h>

#include "pair.h"
#include "pieces.h"

enum { SLOT = 4096, BYTES = 50 * SLOT + 77 };

static char byte_of(int rank, size_t at) { return (char)(at % 251 + 3 * (size_t)rank); }

static void *swap(void *given) {
    End *end = given;
    char *mine = allocate(BYTES), *theirs = allocate(BYTES);
    for (size_t at = 0; at < BYTES; at++) mine[at] = byte_of(end->rank, at);
    Pieces out = {(uint64_t)end->rank + 7, mine, BYTES, BYTES};
    Pieces in = {(uint64_t)!end->rank + 7, theirs, BYTES, BYTES};
    EVENTUALLY((pieces_move(&end->link, &out, &in), !out.left && !in.left));
    for (size_t at = 0; at < BYTES; at++) CHECK(theirs[at] == byte_of(!end->rank, at));
    free(mine);
    free(theirs);
    return NULL;
}

TEST(two_ends_swap_long_transfers) {
    for (int sockets = 0; sockets < 2; sockets++) {
        End *ends = pair_open(sockets, SLOT);
        pthread_t other = spawn(swap, &ends[1]);
        swap(&ends[0]);
        join(other);
        pair_close(ends);
    }
}

TEST(any_other_message_is_left_for_the_caller) {
    enum { WANTED = 100, TRANSFER = 5 };
    static const Descriptor OTHERS[] = {
        {WANTED, PIECE - 1, 0, 0, TRANSFER},
        {WANTED, PIECE, 0, 0, TRANSFER + 1},
        {WANTED + 1, PIECE, 0, 0, TRANSFER},
    };
    for (size_t index = 0; index < COUNT(OTHERS); index++) {
        End *ends = pair_open(0, SLOT);
        link_publish(&ends[0].link, OTHERS[index]);
        char room[WANTED];
        Pieces in = {TRANSFER, room, WANTED, WANTED};
        pieces_move(&ends[1].link, &(Pieces){0}, &in);
        CHECK(in.left == WANTED && ends[1].link.received == COUNTER_START);
        pair_close(ends);
    }
}
