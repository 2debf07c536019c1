/* What the core's C tests share. scripts/test-sanitizers builds and runs them. */
#pragma once
#include <stdio.h>
#include <stdlib.h>

#include "system.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))

#define CHECK(condition) \
    ((condition)         \
         ? (void)0       \
         : (fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #condition), abort()))

#define EVENTUALLY(condition)                                                             \
    for (int64_t deadline = now_ns() + PATIENCE_NS; !(condition); nap(100 * MICROSECOND)) \
    CHECK(now_ns() < deadline && #condition)

#define PATIENCE_NS (20000 * MILLISECOND)

#define TEST(name)                                                                       \
    static void name(void);                                                              \
    __attribute__((constructor)) static void add_##name(void) { add_test(#name, name); } \
    static void name(void)

void add_test(const char *name, void (*body)(void));
void nap(int64_t ns);
pthread_t spawn(void *(*body)(void *), void *argument);
void *join(pthread_t thread);

/* Zeroed, aligned for counters, and with no slack behind it. */
void *allocate(size_t bytes);

/* This process's threads whose names begin with `prefix`, and its open descriptors. */
int count_threads(const char *prefix);
int count_descriptors(void);

static inline uint64_t next_random(uint64_t *state) {
    *state = *state * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
    return (*state ^ *state >> 32) * UINT64_C(0x9E3779B97F4A7C15) >> 16 ^ *state << 16;
}
