/* Weighted sums of chosen rows in host memory, for MoE's combine. They take one pass, in
 * float32. */
#pragma once
#include <stdint.h>

#include "fold.h"

/* The rows to add from one source. For each output row, `picks` has `columns` row indices, where -1
 * means none. `weights` has the same shape, or is NULL for weights of 1. */
typedef struct {
    const char *source;
    size_t stride, columns;
    const int64_t *picks;
    const float *weights;
} Terms;

typedef struct {
    Arithmetic arithmetic; /* of float32, or of a 16-bit float */
    Terms terms[2];
    char *out;
    size_t stride, rows, width;
} RowSum;

void rows_sum(const RowSum *sum);
