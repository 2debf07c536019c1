/* Copies with non-temporal stores. They bypass the caches, so the processor need not first fetch
 * the lines that they overwrite. */
#pragma once
#include <stdbool.h>
#include <stddef.h>

/* Whether bypassing the caches is quicker on this processor, for copies that total `bytes`. */
bool bypass_pays(size_t bytes);

/* Copies between ranges that do not overlap. The copy is visible to any thread that sees a later
 * store by the caller. */
void bypass_copy(char *out, const char *in, size_t bytes);
