// The operations of rows.py, as one kernel each. A row is divided into pieces of 16 bytes, and the
// pieces into runs of RUN. A warp takes one run at a time, and each thread one piece at a time.
// Strides are in bytes. FORMAT is the tokens' dtype: 0 float32, 1 bfloat16, 2 float16.

typedef long long Index;
typedef unsigned char Byte;
enum { ZERO = 1, RUN = 256, WIDTH = FORMAT ? 8 : 4, BLOCK = 128 };

#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS)

// Calls work(row, first, end) for each of this warp's runs. The thread handles every 32nd piece
// from `first` up to `end`.
template <typename Work>
__device__ void for_each(Index rows, Index pieces, Work work) {
    Index runs = (pieces + RUN - 1) / RUN, warps = (Index)gridDim.x * (THREADS / 32);
    for (Index run = blockIdx.x * (THREADS / 32) + threadIdx.x / 32; run < rows * runs;
         run += warps)
        work(run / runs, (int)(run % runs * RUN + threadIdx.x % 32),
             (int)min(pieces, run % runs * RUN + RUN));
}

// Unpacks a piece into WIDTH floats.
__device__ void widen(uint4 packed, float *values) {
    unsigned words[4] = {packed.x, packed.y, packed.z, packed.w};
    for (int k = 0; k < WIDTH; k++) {
        unsigned short half = words[k / 2] >> k % 2 * 16;
        if (FORMAT == 0) values[k] = __uint_as_float(words[k % 4]);
        if (FORMAT == 1) values[k] = __uint_as_float((unsigned)half << 16);
        if (FORMAT == 2) asm("cvt.f32.f16 %0, %1;" : "=f"(values[k]) : "h"(half));
    }
}

// Rounds WIDTH floats to the tokens' dtype, and packs them into a piece.
__device__ uint4 narrow(const float *values) {
    unsigned words[4] = {};
    for (int k = 0; k < WIDTH; k++) {
        unsigned bits = __float_as_uint(values[k]);
        unsigned short half =
            values[k] != values[k] ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
        if (FORMAT == 2) asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(values[k]));
        words[FORMAT ? k / 2 : k % 4] |= FORMAT ? (unsigned)half << k % 2 * 16 : bits;
    }
    return make_uint4(words[0], words[1], words[2], words[3]);
}

// Rounds to the nearest e4m3fn value, with ties to even.
__device__ unsigned to_fp8(float value) {
    if (value != value) return 0x7F;
    unsigned sign = __float_as_uint(value) >> 31 << 7;
    float size = fminf(fabsf(value), 448.0f);
    if (size < 1.0f / 64) return sign | __float2uint_rn(size * 512);
    unsigned bits = __float_as_uint(size);
    return sign | ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3);
}

KERNEL gather(const Byte *source, Index source_stride, const Index *index, Byte *out,
              Index out_stride, Index rows, Index pieces, Index holes) {
    for_each(rows, pieces, [&](Index row, int first, int end) {
        Index from = index ? index[row] : row;
        if (from < 0 && holes != ZERO) return;
        const uint4 *in = (const uint4 *)(source + from * source_stride);
        uint4 held[RUN / 32] = {};
        for (int k = 0; k < RUN / 32; k++)
            if (from >= 0 && first + 32 * k < end) held[k] = in[first + 32 * k];
        for (int k = 0; k < RUN / 32; k++)
            if (first + 32 * k < end) ((uint4 *)(out + row * out_stride))[first + 32 * k] = held[k];
    });
}

KERNEL quantise(const Byte *tokens, Index token_stride, Byte *values, Byte *scales,
                Index out_stride, Index rows, Index pieces, Index round_up) {
    for_each(rows, pieces, [&](Index row, int first, int end) {
        for (int piece = first; piece < end; piece += 32) {
            float numbers[WIDTH];
            widen(((const uint4 *)(tokens + row * token_stride))[piece], numbers);
            // Compared as integers, magnitudes keep their order and a NaN is the largest.
            unsigned most = __float_as_uint(FLOOR);
            for (int k = 0; k < WIDTH; k++) most = max(most, __float_as_uint(fabsf(numbers[k])));
            unsigned sharers = FORMAT ? 0xFFFFu << (threadIdx.x & 16) : ~0u;
            for (int lane = 1; lane < BLOCK / WIDTH; lane *= 2)
                most = max(most, __shfl_xor_sync(sharers, most, lane));
            float scale = __uint_as_float(most) * (float)(1 / 448.0);
            if (round_up) scale = __uint_as_float((__float_as_uint(scale) + 0x7FFFFF) & 0x7F800000);
            if (piece % (BLOCK / WIDTH) == 0)
                ((float *)(scales + row * out_stride))[piece / (BLOCK / WIDTH)] = scale;
            for (int word = 0; word < WIDTH / 4; word++) {
                unsigned packed = 0;
                for (int k = 0; k < 4; k++)
                    packed |= to_fp8(numbers[4 * word + k] / scale) << 8 * k;
                ((unsigned *)(values + row * out_stride))[piece * (WIDTH / 4) + word] = packed;
            }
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
        for (int piece = first; piece < end; piece += 32) {
            float result[WIDTH] = {};
            for (int word = 0; from >= 0 && word < WIDTH / 4; word++) {
                float scale = ((const float *)(scales + from * stride))[piece / (BLOCK / WIDTH)];
                unsigned packed =
                    ((const unsigned *)(values + from * stride))[piece * (WIDTH / 4) + word];
                for (int k = 0; k < 4; k++)
                    result[4 * word + k] = meaning[packed >> 8 * k & 255] * scale;
            }
            ((uint4 *)(out + row * out_stride))[piece] = narrow(result);
        }
    });
}

// Rows.restore into e4m3fn. `bytes` translates the bytes of rows that came as e4m3fnuz.
KERNEL convert(const Byte *values, const Byte *formats, Index stride, const Byte *bytes,
               const Index *index, Byte *out, Index out_stride, Index rows, Index pieces,
               Index holes) {
    for_each(rows, pieces, [&](Index row, int first, int end) {
        Index from = index[row];
        if (from < 0 && holes != ZERO) return;
        bool is_foreign = from >= 0 && *(const int *)(formats + from * stride);
        for (int piece = first; piece < end; piece += 32) {
            uint4 packed = from < 0 ? uint4{} : ((const uint4 *)(values + from * stride))[piece];
            Byte *each = (Byte *)&packed;
            for (int k = 0; k < 16 && is_foreign; k++) each[k] = bytes[256 + each[k]];
            ((uint4 *)(out + row * out_stride))[piece] = packed;
        }
    });
}

enum { AT_ONCE = 4 };

__device__ void add(float (*totals)[WIDTH], const Byte *source, Index stride, const Index *index,
                    const float *weights, Index columns, Index row, int first, int end) {
    for (Index at = row * columns; at < (row + 1) * columns; at++) {
        Index from = index[at];
        if (from < 0) continue;
        float weight = weights ? weights[at] : 1.0f;
        uint4 held[AT_ONCE] = {};
        for (int k = 0; k < AT_ONCE; k++)
            if (first + 32 * k < end)
                held[k] = ((const uint4 *)(source + from * stride))[first + 32 * k];
        for (int k = 0; k < AT_ONCE; k++) {
            float term[WIDTH];
            widen(held[k], term);
            for (int e = 0; e < WIDTH; e++) totals[k][e] += weight * term[e];
        }
    }
}

// Rows.sum, for up to two sets of terms. An absent set has 0 columns.
KERNEL sum(const Byte *one, Index one_stride, const Index *one_index, const float *one_weights,
           Index one_columns, const Byte *other, Index other_stride, const Index *other_index,
           const float *other_weights, Index other_columns, Byte *out, Index out_stride, Index rows,
           Index pieces) {
    for_each(rows, pieces, [&](Index row, int first, int end) {
        for (; first < end; first += 32 * AT_ONCE) {
            float totals[AT_ONCE][WIDTH] = {};
            add(totals, one, one_stride, one_index, one_weights, one_columns, row, first, end);
            add(totals, other, other_stride, other_index, other_weights, other_columns, row, first,
                end);
            for (int k = 0; k < AT_ONCE; k++)
                if (first + 32 * k < end)
                    ((uint4 *)(out + row * out_stride))[first + 32 * k] = narrow(totals[k]);
        }
    });
}
