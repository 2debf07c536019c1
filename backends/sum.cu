// The CUDA kernel for a fold that sums. In one pass it scales and adds the sources, and writes the
// result to every target. It computes in float32 without fused multiply-adds, so that its results
// equal a CPU rank's bit for bit. Any operand may be in pinned host memory.

enum Format { FLOAT32, BFLOAT16, FLOAT16 };

// The operands' addresses: first the sources, then the targets.
struct Places {
    char *at[KERNEL_PLACES];
};

// What to compute. cuda_calls.py packs this struct. A halved operand holds float32 data as
// bfloat16, for HETCCL_WIRE_DTYPE.
struct Recipe {
    unsigned long long count;
    unsigned sources, operands;
    unsigned scaled, halved; // a bit for each operand
    float scale;
    unsigned format;
};

__device__ float widen(unsigned short bits, unsigned format) {
    if (format == BFLOAT16) return __uint_as_float((unsigned)bits << 16);
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

__device__ unsigned short narrow(float value, unsigned format) {
    if (format == BFLOAT16) {
        unsigned bits = __float_as_uint(value);
        return value != value ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    }
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

template <int N, typename T>
struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Pack {
    T of[N];
};

// Loads without using the caches, which may still hold the slot's previous message.
template <typename T>
__device__ T fetch(const T *from) {
    T result;
    if constexpr (sizeof(T) == 2)
        *(unsigned short *)&result = __ldcv((const unsigned short *)from);
    else if constexpr (sizeof(T) == 4)
        *(unsigned *)&result = __ldcv((const unsigned *)from);
    else if constexpr (sizeof(T) == 8)
        *(uint2 *)&result = __ldcv((const uint2 *)from);
    else
        for (int k = 0; k < sizeof(T) / 16; k++)
            ((uint4 *)&result)[k] = __ldcv((const uint4 *)from + k);
    return result;
}

template <int N>
__device__ void fold(const Places &places, const Recipe &recipe, size_t index) {
    using Wide = Pack<N, float>;
    using Narrow = Pack<N, unsigned short>;
    Wide total;
    for (unsigned source = 0; source < recipe.sources; source++) {
        unsigned format = recipe.halved >> source & 1 ? BFLOAT16 : recipe.format;
        Wide term;
        if (format == FLOAT32) {
            term = fetch((const Wide *)places.at[source] + index);
        } else {
            Narrow bits = fetch((const Narrow *)places.at[source] + index);
            for (int k = 0; k < N; k++) term.of[k] = widen(bits.of[k], format);
        }
        for (int k = 0; k < N; k++) {
            if (recipe.scaled >> source & 1) term.of[k] = __fmul_rn(term.of[k], recipe.scale);
            total.of[k] = source ? __fadd_rn(total.of[k], term.of[k]) : term.of[k];
        }
    }
    // If any target is halved, every target gets the rounded value, so that all ranks agree.
    unsigned rounding = recipe.halved >> recipe.sources ? BFLOAT16 : recipe.format;
    Narrow rounded;
    for (int k = 0; k < N && rounding != FLOAT32; k++) {
        rounded.of[k] = narrow(total.of[k], rounding);
        total.of[k] = widen(rounded.of[k], rounding);
    }
    for (unsigned target = recipe.sources; target < recipe.operands; target++) {
        if (recipe.format == FLOAT32 && !(recipe.halved >> target & 1))
            ((Wide *)places.at[target])[index] = total;
        else
            ((Narrow *)places.at[target])[index] = rounded;
    }
}

// Each thread takes N elements at a time, so that a warp's loads cover whole cache lines. Otherwise
// each line would cross PCIe in pieces.
template <int N>
__device__ void fold_all(const Places &places, const Recipe &recipe) {
    size_t first = (size_t)blockIdx.x * THREADS + threadIdx.x, stride = (size_t)gridDim.x * THREADS;
    size_t misaligned = 0;
    for (unsigned k = 0; k < recipe.operands; k++) misaligned |= (size_t)places.at[k] % 16;
    size_t packs = misaligned ? 0 : recipe.count / N;
    for (size_t index = first; index < packs; index += stride) fold<N>(places, recipe, index);
    for (size_t index = packs * N + first; index < recipe.count; index += stride)
        fold<1>(places, recipe, index);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    hetccl_sum(const __grid_constant__ Places places, const __grid_constant__ Recipe recipe) {
    if (recipe.format == FLOAT32)
        fold_all<4>(places, recipe);
    else
        fold_all<8>(places, recipe);
}
