/* Helper threads for long copies and reductions, which one core cannot do at memory speed. */
#pragma once
#include <stddef.h>

/* How many threads may share one job, the caller included. Helpers start with the first long job.
 * If there are now too many, this waits for the job under way and ends them. */
void pool_resize(int threads);

/* Calls `work` once for each piece, and returns when all are done. */
void pool_run(void (*work)(const void *job, size_t piece), const void *job, size_t pieces);

void pool_forget_all(void);
