/* Weighted sums of rows that are picked from host memory, in float32 and in one pass. */
#pragma once
#include <stdint.h>

#include "fold.h"

/* For each row of the sum, `columns` rows of `source` or -1; and their weights, or NULL. */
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
