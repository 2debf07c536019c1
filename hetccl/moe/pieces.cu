// How kernels divide rows, and convert and add their numbers. A row is divided into pieces of 16
// bytes, and the pieces into runs of RUN. A warp takes one run at a time, and each thread one piece
// at a time. Strides are in bytes. FORMAT is the tokens' dtype: 0 float32, 1 bfloat16, 2 float16.
// FP8 is the device's own format: 0 e4m3fn, 1 e4m3fnuz.

enum { ZERO = 1, RUN = 256, WIDTH = FORMAT ? 8 : 4, BLOCK = 128, LARGEST = FP8 ? 240 : 448 };

// The FP8 bytes that stand for one piece of a token.
#if FORMAT
typedef unsigned long long Codes;
#else
typedef unsigned Codes;
#endif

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

// Quantises a piece, and gives the scale of its BLOCK. The lanes that share the BLOCK must all call
// this. With `round_up`, the scale is a power of two.
__device__ Codes quantised(Piece packed, bool round_up, float &scale) {
    float numbers[WIDTH];
    widen(packed, numbers);
    // Compared as integers, magnitudes keep their order and a NaN is the largest.
    unsigned most = __float_as_uint(FLOOR);
    for (int k = 0; k < WIDTH; k++) most = max(most, __float_as_uint(fabsf(numbers[k])));
    for (int lane = 1; lane < BLOCK / WIDTH; lane *= 2) most = max(most, partners(most, lane));
    scale = __uint_as_float(most) * (float)(1.0 / LARGEST);
    if (round_up) scale = __uint_as_float((__float_as_uint(scale) + 0x7FFFFF) & 0x7F800000);
    Codes codes = 0;
    for (int k = 0; k < WIDTH; k++) codes |= (Codes)to_fp8(numbers[k] / scale) << 8 * k;
    return codes;
}

// `meaning` has the number that each byte stands for.
__device__ Piece dequantised(Codes codes, float scale, const float *meaning) {
    float numbers[WIDTH];
    for (int k = 0; k < WIDTH; k++) numbers[k] = meaning[codes >> 8 * k & 255] * scale;
    return narrow(numbers);
}

// Turns 16 bytes of the other FP8 format into the device's. `bytes` is that of fp8.Tables.
__device__ Piece converted(Piece packed, const Byte *bytes) {
    Byte *each = (Byte *)&packed;
    for (int k = 0; k < 16; k++) each[k] = bytes[256 * !FP8 + each[k]];
    return packed;
}

// How many loads a thread keeps in flight.
enum { AT_ONCE = 4 };

// Adds the terms of `row`, as rows.Terms describes them, to the totals of this thread's next
// pieces.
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
