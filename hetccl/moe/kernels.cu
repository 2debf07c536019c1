// The operations of rows.py, as one kernel each.

KERNEL gather(const Byte *source, Index source_stride, const Index *index, Byte *out,
              Index out_stride, Index rows, Index pieces, Index holes) {
    for_each(rows, pieces, [&](Index row, int first, int end) {
        Index from = index ? index[row] : row;
        if (from < 0 && holes != ZERO) return;
        const Piece *in = (const Piece *)(source + from * source_stride);
        Piece held[RUN / LANES] = {};
        for (int k = 0; k < RUN / LANES; k++)
            if (from >= 0 && first + LANES * k < end) held[k] = in[first + LANES * k];
        for (int k = 0; k < RUN / LANES; k++)
            if (first + LANES * k < end)
                ((Piece *)(out + row * out_stride))[first + LANES * k] = held[k];
    });
}

KERNEL quantise(const Byte *tokens, Index token_stride, Byte *values, Byte *scales,
                Index out_stride, Index rows, Index pieces, Index round_up) {
    for_each(rows, pieces, [&](Index row, int first, int end) {
        for (int piece = first; piece < end; piece += LANES) {
            float scale;
            ((Codes *)(values + row * out_stride))[piece] =
                quantised(((const Piece *)(tokens + row * token_stride))[piece], round_up, scale);
            if (piece % (BLOCK / WIDTH) == 0)
                ((float *)(scales + row * out_stride))[piece / (BLOCK / WIDTH)] = scale;
        }
    });
}

// Rows.restore into numbers. `numbers` gives the value of each byte in each of the two formats.
KERNEL dequantise(const Byte *values, const Byte *scales, const Byte *formats, Index stride,
                  const float *numbers, const Index *index, Byte *out, Index out_stride, Index rows,
                  Index pieces, Index holes) {
    __shared__ float table[512];
    for (int k = threadIdx.x; k < 512; k += THREADS) table[k] = numbers[k];
    __syncthreads();
    for_each(rows, pieces, [&](Index row, int first, int end) {
        Index from = index[row];
        if (from < 0 && holes != ZERO) return;
        const float *meaning = table + (from >= 0 && *(const int *)(formats + from * stride)) * 256;
#pragma unroll 4
        for (int piece = first; piece < end; piece += LANES) {
            Piece result = {};
            if (from >= 0)
                result = dequantised(
                    ((const Codes *)(values + from * stride))[piece],
                    ((const float *)(scales + from *stride))[piece / (BLOCK / WIDTH)], meaning);
            ((Piece *)(out + row * out_stride))[piece] = result;
        }
    });
}

// Rows.restore into the device's FP8. `bytes` translates the rows that came in the other format.
KERNEL convert(const Byte *values, const Byte *formats, Index stride, const Byte *bytes,
               const Index *index, Byte *out, Index out_stride, Index rows, Index pieces,
               Index holes) {
    for_each(rows, pieces, [&](Index row, int first, int end) {
        Index from = index[row];
        if (from < 0 && holes != ZERO) return;
        bool is_foreign = from >= 0 && (*(const int *)(formats + from * stride) != 0) != FP8;
        for (int piece = first; piece < end; piece += LANES) {
            Piece packed = from < 0 ? Piece{} : ((const Piece *)(values + from * stride))[piece];
            ((Piece *)(out + row * out_stride))[piece] =
                is_foreign ? converted(packed, bytes) : packed;
        }
    });
}

// Rows.sum, for up to two sets of terms. An absent set has 0 columns.
KERNEL sum(const Byte *one, Index one_stride, const Index *one_index, const float *one_weights,
           Index one_columns, const Byte *other, Index other_stride, const Index *other_index,
           const float *other_weights, Index other_columns, Byte *out, Index out_stride, Index rows,
           Index pieces) {
    for_each(rows, pieces, [&](Index row, int first, int end) {
        for (; first < end; first += LANES * AT_ONCE) {
            float totals[AT_ONCE][WIDTH] = {};
            add(totals, one, one_stride, one_index, one_weights, one_columns, row, first, end);
            add(totals, other, other_stride, other_index, other_weights, other_columns, row, first,
                end);
            for (int k = 0; k < AT_ONCE; k++)
                if (first + LANES * k < end)
                    ((Piece *)(out + row * out_stride))[first + LANES * k] = narrow(totals[k]);
        }
    });
}
