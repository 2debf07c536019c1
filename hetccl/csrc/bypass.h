/* Copies that write past the caches, and so need not fetch the lines that they replace. */
#pragma once
#include <stdbool.h>
#include <stddef.h>

/* Whether this processor gains by them, over a run of copies that comes to `bytes`. */
bool bypass_pays(size_t bytes);

/* The ranges do not overlap. Any thread that sees a later store of the caller's sees the copy. */
void bypass_copy(char *out, const char *in, size_t bytes);
