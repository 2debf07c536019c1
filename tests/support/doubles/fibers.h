// Runs the threads of a block as fibers, for kernels whose threads work together. A warp has LANES
// threads. With __HIP__ defined the warp's functions are AMD's, and otherwise NVIDIA's.
//
// A thread runs alone until it has to wait for others, and the threads take turns in an order that
// changes with every block. So a missing barrier gives a wrong result. If the lanes that a warp's
// function names do not all call it, the process ends with a message.

#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <ucontext.h>

#define __shared__ static

namespace fibers {

typedef unsigned long long Word;
enum Wait { NOTHING, ENDED, BLOCK_BARRIER, WARP_BARRIER, VOTE, SHUFFLE, MATCH };
enum { MOST_THREADS = 1024, STACK_BYTES = 32 << 10 };
static const Word ALL = ~0ULL >> (64 - LANES);

struct Thread {
    ucontext_t context;
    Wait waits_for;
    // The lanes that must take part, this lane's value, and the values of all that took part.
    Word mask, given, seen[LANES];
};

static Thread threads[MOST_THREADS];
alignas(16) static char stacks[MOST_THREADS][STACK_BYTES];
static ucontext_t scheduler;
static void (*kernel)(void **), **parameters;
static unsigned blocks_run;
static pthread_mutex_t one_block_at_a_time = PTHREAD_MUTEX_INITIALIZER;

static void require(bool holds, const char *fault) {
    if (!holds) fprintf(stderr, "block %u of a kernel: %s\n", blockIdx.x, fault), abort();
}

static unsigned lane() { return threadIdx.x % LANES; }

// Waits until the lanes in `mask` make the same call, and returns each lane's value.
static const Word *meet(Wait kind, Word mask, Word value = 0) {
    Thread &own = threads[threadIdx.x];
    require(mask >> lane() & 1, "a lane is not in its own mask");
    own.waits_for = kind, own.mask = mask, own.given = value;
    swapcontext(&own.context, &scheduler);
    return own.seen;
}

template <typename T>
static T shuffle(Word mask, T value, unsigned source) {
    require(source < LANES && mask >> source & 1, "a shuffle reads a lane that takes no part");
    return (T)meet(SHUFFLE, mask, value)[source];
}

static Word lanes_with(Wait kind, Word mask, Word value, Word wanted) {
    const Word *seen = meet(kind, mask, value);
    Word found = 0;
    for (unsigned k = 0; k < LANES; k++) found |= Word(mask >> k & 1 && seen[k] == wanted) << k;
    return found;
}

// Lets the lanes go on that are waiting with `first`, if none of them is missing.
static bool release(Thread *warp, Thread first) {
    for (unsigned k = 0; k < LANES; k++) {
        if (!(first.mask >> k & 1)) continue;
        if (warp[k].waits_for != first.waits_for || warp[k].mask != first.mask) return false;
        first.seen[k] = warp[k].given;
    }
    for (unsigned k = 0; k < LANES; k++) {
        if (!(first.mask >> k & 1)) continue;
        __builtin_memcpy(warp[k].seen, first.seen, sizeof first.seen);
        warp[k].waits_for = NOTHING;
    }
    return true;
}

// The `k`th of `count` turns. The order starts anywhere, and is reversed in every other block.
static unsigned turn(unsigned k, unsigned count) {
    return ((blocks_run % 2 ? count - 1 - k : k) + blocks_run * 7) % count;
}

// Runs a warp until each of its threads has ended, or is at the block's barrier.
static void run_warp(unsigned first) {
    Thread *warp = threads + first;
    for (bool can_go_on = true; can_go_on;) {
        for (unsigned k = 0; k < LANES; k++) {
            threadIdx.x = first + turn(k, LANES);
            if (!threads[threadIdx.x].waits_for)
                swapcontext(&scheduler, &threads[threadIdx.x].context);
        }
        can_go_on = false;
        for (unsigned k = 0; k < LANES; k++)
            if (warp[k].waits_for >= WARP_BARRIER) can_go_on |= release(warp, warp[k]);
    }
    for (unsigned k = 0; k < LANES; k++)
        require(warp[k].waits_for < WARP_BARRIER, "some lanes wait for others that never come");
}

static void run_thread() {
    kernel(parameters);
    threads[threadIdx.x].waits_for = ENDED;
}

} // namespace fibers

static void run_block(unsigned count, void (*body)(void **), void **given) {
    using namespace fibers;
    require(count % LANES == 0, "the block is not made of whole warps");
    pthread_mutex_lock(&one_block_at_a_time);
    kernel = body, parameters = given, blocks_run++;
    for (unsigned k = 0; k < count; k++) {
        ucontext_t &context = threads[k].context;
        getcontext(&context);
        context.uc_stack.ss_sp = stacks[k], context.uc_stack.ss_size = STACK_BYTES;
        context.uc_link = &scheduler;
        makecontext(&context, run_thread, 0);
    }
    for (unsigned ended = 0; !ended;) {
        for (unsigned k = 0; k < count; k++) threads[k].waits_for = NOTHING;
        for (unsigned k = 0; k < count / LANES; k++) run_warp(turn(k, count / LANES) * LANES);
        for (unsigned k = 0; k < count; k++) ended += threads[k].waits_for == ENDED;
        require(!ended || ended == count, "some threads never reach __syncthreads");
    }
    pthread_mutex_unlock(&one_block_at_a_time);
}

static void __syncthreads() { fibers::meet(fibers::BLOCK_BARRIER, fibers::ALL); }
static unsigned __float2uint_rn(float value) { return (unsigned)rintf(value); }

// These take only operands of one type, since the vendors convert mixed ones differently.
template <typename T>
static T min(T one, T other) {
    return other < one ? other : one;
}

template <typename T>
static T max(T one, T other) {
    return one < other ? other : one;
}

template <typename T>
static T atomicAdd(T *to, T value) {
    return (*to += value) - value;
}

#ifdef __HIP__
static int __popcll(unsigned long long bits) { return __builtin_popcountll(bits); }
static void __builtin_amdgcn_fence(int order, const char *scope) {}
static void __builtin_amdgcn_wave_barrier() { fibers::meet(fibers::WARP_BARRIER, fibers::ALL); }

static unsigned long long __ballot(int vote) {
    return fibers::lanes_with(fibers::VOTE, fibers::ALL, vote != 0, 1);
}

template <typename T>
static T __shfl(T value, int source) {
    return fibers::shuffle(fibers::ALL, value, source);
}

template <typename T>
static T __shfl_up(T value, unsigned by) {
    return __shfl(value, fibers::lane() < by ? fibers::lane() : fibers::lane() - by);
}

// HIP's functions have no mask. This one is right as long as both lanes of each pair are active.
template <typename T>
static T __shfl_xor(T value, int flip) {
    unsigned other = fibers::lane() ^ flip;
    return fibers::shuffle(1ULL << fibers::lane() | 1ULL << other, value, other);
}
#else
static int __popc(unsigned bits) { return __builtin_popcount(bits); }
static void __syncwarp() { fibers::meet(fibers::WARP_BARRIER, fibers::ALL); }

static unsigned __ballot_sync(unsigned mask, int vote) {
    return fibers::lanes_with(fibers::VOTE, mask, vote != 0, 1);
}

static unsigned __match_any_sync(unsigned mask, int value) {
    return fibers::lanes_with(fibers::MATCH, mask, value, value);
}

template <typename T>
static T __shfl_sync(unsigned mask, T value, int source) {
    return fibers::shuffle(mask, value, source);
}

template <typename T>
static T __shfl_up_sync(unsigned mask, T value, unsigned by) {
    return __shfl_sync(mask, value, fibers::lane() < by ? fibers::lane() : fibers::lane() - by);
}

template <typename T>
static T __shfl_xor_sync(unsigned mask, T value, int flip) {
    return __shfl_sync(mask, value, fibers::lane() ^ flip);
}
#endif
