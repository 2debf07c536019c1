// The operations of rows.py, as one kernel each. A row is divided into pieces of 16 bytes, and the
// pieces into runs of RUN. A warp takes one run at a time, and each thread one piece at a time.
// Strides are in bytes. FORMAT is the tokens' dtype: 0 float32, 1 bfloat16, 2 float16. FP8 is the
// device's own format: 0 e4m3fn, 1 e4m3fnuz. A warp has LANES threads, which is 64 on most of
// AMD's.

typedef long long Index;
typedef unsigned char Byte;
enum { ZERO = 1, RUN = 256, WIDTH = FORMAT ? 8 : 4, BLOCK = 128, LARGEST = FP8 ? 240 : 448 };

#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS)

#ifdef __HIP__
// An array of HIP's own uint4 would be kept in scratch memory.
typedef unsigned Piece __attribute__((vector_size(16)));

__device__ float from_half(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }

__device__ unsigned short to_half(float value) {
    return __builtin_bit_cast(unsigned short, (_Float16)value);
}

// The `value` of the lane whose number differs from this lane's in the bits `flip`. Both lanes must
// be working on the same BLOCK.
__device__ unsigned partners(unsigned value, int flip) { return __shfl_xor(value, flip); }
#else
typedef uint4 Piece;

__device__ float from_half(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

__device__ unsigned short to_half(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

__device__ unsigned partners(unsigned value, int flip) {
    return __shfl_xor_sync(FORMAT ? 0xFFFFu << (threadIdx.x & 16) : ~0u, value, flip);
}
#endif

// Calls work(row, first, end) for each of this warp's runs. The thread handles the pieces from
// `first` up to `end`, in steps of LANES. Consecutive runs go to different blocks, so that a few
// rows still use every multiprocessor.
template <typename Work>
__device__ void for_each(Index rows, Index pieces, Work work) {
    Index runs = (pieces + RUN - 1) / RUN, warps = (Index)gridDim.x * (THREADS / LANES);
    for (Index run = threadIdx.x / LANES * gridDim.x + blockIdx.x; run < rows * runs; run += warps)
        work(run / runs, (int)(run % runs * RUN + threadIdx.x % LANES),
             (int)min(pieces, run % runs * RUN + RUN));
}

// Unpacks a piece into WIDTH floats.
__device__ void widen(Piece packed, float *values) {
    const unsigned *words = (const unsigned *)&packed;
    for (int k = 0; k < WIDTH; k++) {
        unsigned short half = words[k / 2] >> k % 2 * 16;
        if (FORMAT == 0) values[k] = __uint_as_float(words[k % 4]);
        if (FORMAT == 1) values[k] = __uint_as_float((unsigned)half << 16);
        if (FORMAT == 2) values[k] = from_half(half);
    }
}

// Rounds WIDTH floats to the tokens' dtype, and packs them into a piece.
__device__ Piece narrow(const float *values) {
    unsigned words[4] = {};
    for (int k = 0; k < WIDTH; k++) {
        unsigned bits = __float_as_uint(values[k]);
        unsigned short half =
            values[k] != values[k] ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
        if (FORMAT == 2) half = to_half(values[k]);
        words[FORMAT ? k / 2 : k % 4] |= FORMAT ? (unsigned)half << k % 2 * 16 : bits;
    }
    return Piece{words[0], words[1], words[2], words[3]};
}

// Rounds to the nearest value of the device's FP8 format, with ties to even. In e4m3fnuz the
// exponent's bias is one more, and the byte that would be -0 is the only NaN.
__device__ unsigned to_fp8(float value) {
    if (value != value) return FP8 ? 0x80 : 0x7F;
    unsigned sign = __float_as_uint(value) >> 31 << 7;
    float size = fminf(fabsf(value), (float)LARGEST);
    if (size < 1.0f / (64 << FP8)) {
        unsigned steps = __float2uint_rn(size * (512 << FP8));
        return FP8 && !steps ? 0 : sign | steps;
    }
    unsigned bits = __float_as_uint(size);
    return sign | (((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - ((120 - FP8) << 3));
}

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
            float numbers[WIDTH];
            widen(((const Piece *)(tokens + row * token_stride))[piece], numbers);
            // Compared as integers, magnitudes keep their order and a NaN is the largest.
            unsigned most = __float_as_uint(FLOOR);
            for (int k = 0; k < WIDTH; k++) most = max(most, __float_as_uint(fabsf(numbers[k])));
            for (int lane = 1; lane < BLOCK / WIDTH; lane *= 2)
                most = max(most, partners(most, lane));
            float scale = __uint_as_float(most) * (float)(1.0 / LARGEST);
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
        for (int piece = first; piece < end; piece += LANES) {
            float result[WIDTH] = {};
            for (int word = 0; from >= 0 && word < WIDTH / 4; word++) {
                float scale = ((const float *)(scales + from * stride))[piece / (BLOCK / WIDTH)];
                unsigned packed =
                    ((const unsigned *)(values + from * stride))[piece * (WIDTH / 4) + word];
                for (int k = 0; k < 4; k++)
                    result[4 * word + k] = meaning[packed >> 8 * k & 255] * scale;
            }
            ((Piece *)(out + row * out_stride))[piece] = narrow(result);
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
            Byte *each = (Byte *)&packed;
            for (int k = 0; k < 16 && is_foreign; k++) each[k] = bytes[256 * !FP8 + each[k]];
            ((Piece *)(out + row * out_stride))[piece] = packed;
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
        Piece held[AT_ONCE] = {};
        for (int k = 0; k < AT_ONCE; k++)
            if (first + LANES * k < end)
                held[k] = ((const Piece *)(source + from * stride))[first + LANES * k];
        for (int k = 0; k < AT_ONCE; k++) {
            float term[WIDTH];
            widen(held[k], term);
            // A fused multiply-add would round differently from torch and from CPU ranks.
            for (int e = 0; e < WIDTH; e++)
                totals[k][e] = __fadd_rn(totals[k][e], __fmul_rn(weight, term[e]));
        }
    }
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
