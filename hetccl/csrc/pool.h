/* A thread pool shares out long copies and reductions, which one core cannot do at the memory's
 * full speed. */
#pragma once
#include <stddef.h>

/* KV has a pool of its own. Its sender is idle while it is read, so the reader can use more cores
 * than a rank can in a collective; and a long copy of pages leaves a collective its helpers. */
typedef enum { FOR_CALLS, FOR_PAGES, POOLS } PoolUse;

/* Sets how many threads may share one job, counting the caller. Helper threads start with the first
 * long job. If too many are running, this waits for the current job and then ends them. */
void pool_resize(PoolUse use, int threads);

/* Calls `work` once for each piece, and returns when all are done. The caller does them all itself
 * if the job is short or the pool is busy. */
void pool_run(PoolUse use, void (*work)(const void *job, size_t piece), const void *job,
              size_t pieces);

/* For a forked child, which has none of the pools' threads. */
void pool_forget_all(void);
