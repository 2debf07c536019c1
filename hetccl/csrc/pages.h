/* Copies between paged KV caches in host memory. kv/engine/items.cu describes such a copy. */
#pragma once
#include <sys/types.h>

/* Carries out a `Copy`, which is given as its fields. With a `pid`, the source is in the memory of
 * that process, and all planes must be RAW. Returns 0 or an errno. */
enum { COPY_WORDS = 13 };
int pages_copy(const long long words[COPY_WORDS], pid_t pid);
