// As much of CUDA C++ as the kernels in backends/ use, for the host's compiler. A block's threads
// run one after another, so launches.py gives only one to a block that has barriers.

typedef __SIZE_TYPE__ size_t;

#define __device__ inline
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)

struct alignas(8) uint2 {
    unsigned x, y;
};

struct alignas(16) uint4 {
    unsigned x, y, z, w;
};

static thread_local struct {
    unsigned x, y;
} gridDim, blockDim, blockIdx, threadIdx;

template <typename T>
static T __ldcv(const T *from) {
    return *from;
}

template <typename T>
static void __stcs(T *to, T value) {
    *to = value;
}

static void __threadfence_system() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
static void __threadfence() { __threadfence_system(); }

extern "C" int usleep(unsigned);
#define SPIN_UNTIL(condition) \
    for (unsigned spins = 0; !(condition); spins++) usleep(spins < 1000 ? spins : 1000)

#ifndef LANES
static void __syncthreads() {}
static bool __syncthreads_and(bool vote) { return vote; }
#endif

static float __uint_as_float(unsigned bits) { return *(float *)&bits; }
static unsigned __float_as_uint(float value) { return *(unsigned *)&value; }
static float __fadd_rn(float one, float other) { return one + other; }
static float __fmul_rn(float one, float other) { return one * other; }

// The PTX instructions of the same names. Older compilers have no _Float16 to do this.
static float cvt_f32_f16(unsigned short bits) {
    unsigned rest = bits & 0x7FFF;
    float size = rest < 0x400     ? rest / 16777216.0f
                 : rest < 0x7C00 ? __uint_as_float((rest << 13) + (112 << 23))
                                 : __uint_as_float(rest << 13 | 0x7F800000);
    return bits >> 15 ? -size : size;
}

static unsigned short cvt_rn_f16_f32(float value) {
    unsigned sign = __float_as_uint(value) >> 31 << 15, rest = __float_as_uint(value) << 1 >> 1;
    float size = __uint_as_float(rest);
    if (value != value) return 0x7FFF;
    if (size >= 65520.0f) return sign | 0x7C00;
    // Beside 0.5 a float's last bit is worth 2^-24, as a subnormal half's is, so the sum rounds it.
    if (size < 1 / 16384.0f) return sign | (__float_as_uint(size + 0.5f) & 0x7FF);
    return sign | (rest - (112 << 23) + 0xFFF + (rest >> 13 & 1)) >> 13;
}
