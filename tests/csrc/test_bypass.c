#include <string.h>

#include "check.h"
#include "fold.h"
#include "pool.h"

enum { LINE = 64, PIECE = 128 << 10 };

static void copy_and_compare(size_t out_offset, size_t in_offset, size_t bytes) {
    char *in = allocate(in_offset + bytes), *out = allocate(out_offset + bytes + LINE);
    for (size_t at = 0; at < bytes; at++) in[in_offset + at] = (char)(1 + at % 251);
    char *places[] = {in + in_offset, out + out_offset};
    fold_run(&(Fold){&(Arithmetic){.itemsize = 1}, bytes, 1, 1, places, &(int){0}, false, 1, NULL,
                     true, false});
    CHECK(!memcmp(out + out_offset, in + in_offset, bytes));
    for (size_t at = 0; at < out_offset; at++) CHECK(!out[at]);
    for (size_t at = 0; at < LINE; at++) CHECK(!out[out_offset + bytes + at]);
    free(in);
    free(out);
}

TEST(a_bypassing_copy_starts_and_ends_anywhere_in_a_line) {
    for (size_t offset = 0; offset < LINE; offset++)
        for (size_t bytes = 0; bytes <= 3 * LINE; bytes++)
            copy_and_compare(offset, 1 + (offset + bytes) % 17, bytes);
}

TEST(the_pool_shares_a_bypassing_copy) {
    pool_resize(FOR_CALLS, 3);
    copy_and_compare(0, 0, 5 * PIECE);
    copy_and_compare(3, 1, 5 * PIECE + 7);
    pool_resize(FOR_CALLS, 1);
}
