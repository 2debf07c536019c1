/* Clocks, futexes and threads. */
#pragma once
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef _Atomic uint32_t Word;

/* A store that needs no ordering, and so costs no more than a plain one. */
#define STORE(place, value) atomic_store_explicit(&(place), value, memory_order_relaxed)
/* The same for an addition, to a count that only one thread at a time adds to. */
#define ADD(place, amount) STORE(place, (place) + (uint64_t)(amount))

#define MICROSECOND INT64_C(1000)
#define MILLISECOND INT64_C(1000000)

int64_t now_ns(void);
void cpu_pause(void);
/* The number of the core that runs this thread, counted from 1. It is 0 if unknown. */
uint32_t own_core(void);

/* Offers this thread's core to other threads, and returns true. But a yield to a thread that never
 * waits, such as a data loader's, costs a whole time slice. So for a while after a slow yield, this
 * only returns false. The caller should then sleep, since a woken thread gets a core sooner. */
bool try_yield(void);

/* Sleeps while *word == seen, for at most `ns`. Works across processes. */
void word_sleep(Word *word, uint32_t seen, int64_t ns);
/* The same for up to 128 words. Returns false at once if the kernel cannot do that. */
bool words_sleep(Word *const *words, const uint32_t *seen, size_t count, int64_t ns);
void word_wake(Word *word);

/* Whether `value` is at least `target`. Counters wrap, so this tests the sign of the difference, as
 * CUDA's stream wait does. */
static inline bool reached(uint32_t value, uint32_t target) {
    return (int32_t)(value - target) >= 0;
}

/* How long to sleep between polls of a counter whose writer wakes no thread. The interval grows
 * with the time already waited. */
int64_t poll_interval(int64_t waited_ns);

/* Starts a thread with all signals blocked, for the caller to join or detach. Returns 0 or an
 * errno. */
int start_thread(pthread_t *thread, const char *name, void *(*body)(void *), void *argument);
