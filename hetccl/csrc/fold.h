/* Copies and reductions over host memory: many sources to many targets, in one pass. */
#pragma once
#include <stdbool.h>
#include <stddef.h>

typedef void (*Combine)(void *out, const void *a, const void *b, size_t count);
typedef void (*Convert)(void *out, const void *in, size_t count);
typedef void (*Average)(void *out, const void *in, size_t count, int ranks);

typedef struct {
    size_t itemsize;
    Combine combine;
    Average average;       /* floats: multiply by 1 / ranks; integers: divide, towards zero */
    Convert widen, narrow; /* 16-bit floats are combined as float32 */
} Arithmetic;

/* Returns false if there is no such reduction. */
bool arithmetic_find(Arithmetic *arithmetic, const char *dtype, const char *op);

typedef struct {
    const Arithmetic *arithmetic;
    size_t count;
    int sources, targets;
    char **places;      /* sources, then targets; a target may be one of the sources */
    const bool *scaled; /* by source */
    bool divide;
    int ranks;
    /* By place, or NULL: bfloat16 in a float32 fold. One such target rounds the result for all. */
    const bool *halved;
    bool bypasses; /* a plain copy is to write past the cache */
} Fold;

void fold_run(const Fold *fold);
