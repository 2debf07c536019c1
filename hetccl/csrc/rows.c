#include "rows.h"

#include <string.h>

#include "pool.h"

enum { BLOCK = 1024, PIECE_BYTES = 128 << 10 };

static size_t rows_a_piece(const RowSum *sum) { return PIECE_BYTES / (sum->stride + 1) + 1; }

static void sum_block(const RowSum *sum, size_t row, size_t first, size_t count) {
    const Arithmetic *arithmetic = &sum->arithmetic;
    size_t offset = first * arithmetic->itemsize;
    float total[BLOCK], wide[BLOCK];
    memset(total, 0, count * sizeof(float));
    for (const Terms *terms = sum->terms; terms < sum->terms + 2; terms++) {
        for (size_t at = row * terms->columns; at < (row + 1) * terms->columns; at++) {
            if (terms->picks[at] < 0) continue;
            const void *source = terms->source + (size_t)terms->picks[at] * terms->stride + offset;
            if (arithmetic->widen) arithmetic->widen(wide, source, count);
            const float *term = arithmetic->widen ? wide : source;
            float weight = terms->weights ? terms->weights[at] : 1;
            for (size_t i = 0; i < count; i++) total[i] += weight * term[i];
        }
    }
    char *out = sum->out + row * sum->stride + offset;
    if (arithmetic->narrow)
        arithmetic->narrow(out, total, count);
    else
        memcpy(out, total, count * sizeof(float));
}

static void sum_piece(const void *job, size_t piece) {
    const RowSum *sum = job;
    size_t rows = rows_a_piece(sum);
    for (size_t row = piece * rows; row < (piece + 1) * rows && row < sum->rows; row++)
        for (size_t first = 0; first < sum->width; first += BLOCK)
            sum_block(sum, row, first, sum->width - first < BLOCK ? sum->width - first : BLOCK);
}

void rows_sum(const RowSum *sum) {
    size_t rows = rows_a_piece(sum);
    pool_run(FOR_CALLS, sum_piece, sum, (sum->rows + rows - 1) / rows);
}
