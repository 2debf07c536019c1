// As much of CUDA C++ as backends/sum.cu uses, for the host's compiler. Its threads share nothing,
// so they can run one after another.

typedef __SIZE_TYPE__ size_t;

#define __device__ static
#define __global__
#define __grid_constant__
#define __launch_bounds__(threads)

struct alignas(8) uint2 {
    unsigned x, y;
};

struct alignas(16) uint4 {
    unsigned x, y, z, w;
};

static thread_local struct {
    unsigned x;
} gridDim, blockIdx, threadIdx;

template <typename T>
static T __ldcv(const T *from) {
    return *from;
}

static float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
static unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
static float __fadd_rn(float one, float other) { return one + other; }
static float __fmul_rn(float one, float other) { return one * other; }

// The PTX instructions of the same names.
static float cvt_f32_f16(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
static unsigned short cvt_rn_f16_f32(float value) {
    return __builtin_bit_cast(unsigned short, (_Float16)value);
}

template <typename First, typename Second>
static void run_grid(void kernel(First, Second), unsigned blocks, unsigned threads,
                     const void *first, const void *second) {
    gridDim.x = blocks;
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
        for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++)
            kernel(*(const First *)first, *(const Second *)second);
}

#define LAUNCHER(kernel)                                                                           \
    extern "C" void launch_##kernel(unsigned blocks, unsigned threads, const void *first,          \
                                    const void *second) {                                          \
        run_grid(kernel, blocks, threads, first, second);                                          \
    }
