// What all of hetccl.moe's kernels start with: their types, and the calls that a warp makes
// together. A warp has LANES threads, which is 64 on most of AMD's GPUs.

typedef long long Index;
typedef unsigned char Byte;
enum { WARPS = THREADS / LANES };

#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS)
#define EACH(index, count)                                                       \
    for (Index index = (Index)blockIdx.x * THREADS + threadIdx.x; index < count; \
         index += (Index)gridDim.x * THREADS)

// Looks an expert up in one of Placement's tables, whose last entry stands for "no expert".
__device__ Index entry(const Index *table, Index experts, Index id) {
    return table[id < 0 || id > experts ? experts : id];
}

// All the lanes of a warp must call these together. A Mask has a bit for each lane.
#ifdef __HIP__
typedef unsigned long long Mask;
__device__ int lanes_in(Mask mask) { return __popcll(mask); }
__device__ Mask ballot(bool vote) { return __ballot(vote); }
__device__ int from_below(int value, int lanes) { return __shfl_up(value, lanes); }
__device__ int from_last(int value) { return __shfl(value, LANES - 1); }

// The lanes that have the same `id`, which is from 0 to `most`. AMD has no instruction for this.
__device__ Mask matching(int id, int most) {
    Mask alike = ballot(true);
    for (int bit = 1; bit <= most; bit *= 2) {
        Mask set = ballot(id & bit);
        alike &= id & bit ? set : ~set;
    }
    return alike;
}

// The lanes run in step, so only the compiler has to be kept from reordering their loads and
// stores.
__device__ void sync_warp() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
    __builtin_amdgcn_wave_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}
#else
typedef unsigned Mask;
__device__ int lanes_in(Mask mask) { return __popc(mask); }
__device__ Mask ballot(bool vote) { return __ballot_sync(~0u, vote); }
__device__ int from_below(int value, int lanes) { return __shfl_up_sync(~0u, value, lanes); }
__device__ int from_last(int value) { return __shfl_sync(~0u, value, LANES - 1); }
__device__ Mask matching(int id, int most) { return __match_any_sync(~0u, id); }
__device__ void sync_warp() { __syncwarp(); }
#endif

// Counts the lanes in `mask` that come before this thread's lane.
__device__ int before(Mask mask) { return lanes_in(mask & (((Mask)1 << threadIdx.x % LANES) - 1)); }

// The index of the last of `count` rising numbers that is at most `value`. The first must be.
template <typename T>
__device__ int last_at_most(const T *rising, int count, T value) {
    int low = 0;
    for (int high = count; high - low > 1;) {
        int middle = (low + high) / 2;
        if (rising[middle] <= value)
            low = middle;
        else
            high = middle;
    }
    return low;
}
