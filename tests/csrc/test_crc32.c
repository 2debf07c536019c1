#include <string.h>

#include "check.h"
#include "crc32.h"

enum { MOST_RUNS = 8, LONGEST = 1500, WIDEST_GAP = 70, ROOM = MOST_RUNS * (LONGEST + WIDEST_GAP) };

static void scatter_at_random(int bits, uint64_t *chance) {
    char *got = allocate(ROOM), *wanted = allocate(ROOM), *end = got;
    struct iovec runs[MOST_RUNS];
    size_t count = 1 + next_random(chance) % MOST_RUNS, size = 0;
    /* Half of the cases have only whole cache lines. */
    size_t unit = next_random(chance) % 2 ? 1 : 64;
    for (size_t run = 0; run < count; run++) {
        end += next_random(chance) % WIDEST_GAP / unit * unit;
        runs[run] = (struct iovec){end, (1 + next_random(chance) % (LONGEST / unit)) * unit};
        end += runs[run].iov_len, size += runs[run].iov_len;
    }
    char *data = allocate(size), *from = data;
    for (size_t at = 0; at < size; at++) data[at] = (char)(1 + next_random(chance) % 255);
    for (size_t run = 0; run < count; from += runs[run++].iov_len)
        memcpy(wanted + ((char *)runs[run].iov_base - got), from, runs[run].iov_len);
    uint32_t seed = (uint32_t)next_random(chance);
    CHECK(crc32_scatter(bits, seed, data, runs, count) == crc32_update(0, seed, data, size));
    crc32_fence();
    CHECK(!memcmp(got, wanted, ROOM));
    free(got), free(wanted), free(data);
}

TEST(every_method_scatters_and_checksums_alike) {
    uint64_t chance = 1;
    for (int turn = 0; turn < 4000; turn++)
        scatter_at_random((int[]){0, 128, 256, 512}[turn % 4], &chance);
}
