/* Known bad frames, and seeded mutations of good ones. */
#include <string.h>

#include "../../csrc/check.h"
#include "frames.h"

#define ON(socket, action) (uint8_t)((socket) << ACTION_BITS | (action))
#define FRAME(socket, number, stripes, odd, tag) ON(socket, NEAR_FRAME), number, stripes, odd, tag
#define ARRIVES(socket, ...) FRAME(socket, __VA_ARGS__), ON(socket, READ_ALL)
#define REFUSED_AFTER(messages, ...)                              \
    do {                                                          \
        const uint8_t script[] = {FUZZ_SOCKETS - 1, __VA_ARGS__}; \
        Outcome outcome = play_frames(script, sizeof script);     \
        CHECK(outcome.refused && outcome.delivered == messages);  \
    } while (0)

TEST(a_frame_that_does_not_fit_is_refused) {
    REFUSED_AFTER(0, ARRIVES(0, 0, 4, 1, 0));
    REFUSED_AFTER(0, ARRIVES(0, 0, 0, 0xFF, 0));
    REFUSED_AFTER(0, ARRIVES(2, 0, 2, 0, 0));
}

TEST(a_frame_out_of_turn_is_refused) {
    REFUSED_AFTER(0, ARRIVES(0, 9, 0, 1, 0));
    REFUSED_AFTER(1, ARRIVES(0, 0, 0, 1, 0), ARRIVES(0, 0, 0, 1, 0));
    REFUSED_AFTER(1, ARRIVES(0, 0, 0, 1, 0), ARRIVES(1, 0, 2, 0, 0));
}

TEST(a_stripe_that_comes_twice_is_refused) {
    REFUSED_AFTER(0, ARRIVES(1, 0, 2, 0, 0), ARRIVES(1, 0, 2, 0, 0));
}

TEST(stripes_that_disagree_are_refused) {
    REFUSED_AFTER(0, ARRIVES(0, 0, 2, 0, 0), ARRIVES(1, 0, 2, 9, 0));
    REFUSED_AFTER(0, ARRIVES(0, 0, 2, 0, 0), ARRIVES(1, 0, 2, 0, 1));
    REFUSED_AFTER(0, FRAME(1, 0, 2, 0, 0), ON(1, READ_SOME), 99, ARRIVES(0, 0, 0, 1, 0));
}

enum { MESSAGES = 24 };

/* What an honest sender's messages look like, cut anywhere, to a rank that is three behind. */
static size_t honest_script(uint8_t *script, uint64_t *seed) {
    uint8_t *at = script, sockets = 1 + next_random(seed) % FUZZ_SOCKETS;
    *at++ = sockets - 1;
    for (uint8_t number = 0; number < MESSAGES; number++) {
        uint8_t stripes = next_random(seed) % 5, odd = stripes < 4 ? next_random(seed) % 128 : 0;
        for (int socket = 0; socket < sockets && (!socket || socket < stripes); socket++) {
            uint8_t actions[] = {FRAME(socket, number, stripes, odd, number), ON(socket, READ_SOME),
                                 (uint8_t)next_random(seed)};
            at = mempcpy(at, actions, sizeof actions);
        }
        if (number >= 4) *at++ = CONSUME;
        *at++ = ON(next_random(seed) % sockets, READ_ALL_SOCKETS);
    }
    return (size_t)(at - script);
}

TEST(honest_frames_are_delivered_and_mutated_ones_do_no_harm) {
    enum { SCRIPTS = 200, MUTATIONS = 50 };
    uint8_t honest[1 + MESSAGES * (7 * FUZZ_SOCKETS + 2)], mutant[sizeof honest];
    uint64_t seed = 1;
    int refusals = 0;
    for (int round = 0; round < SCRIPTS; round++) {
        size_t size = honest_script(honest, &seed);
        Outcome outcome = play_frames(honest, size);
        CHECK(!outcome.refused && outcome.delivered == MESSAGES);
        for (int mutation = 0; mutation < MUTATIONS; mutation++) {
            memcpy(mutant, honest, size);
            for (int edit = 0; edit <= mutation % 3; edit++) {
                uint8_t change = mutation % 2 ? next_random(&seed) : 1u << next_random(&seed) % 8;
                mutant[next_random(&seed) % size] ^= change;
            }
            refusals += play_frames(mutant, size).refused;
        }
    }
    CHECK(refusals > SCRIPTS * MUTATIONS / 10);
}
