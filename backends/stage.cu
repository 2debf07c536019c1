// The kernel with which a device carries out a plan's steps, on NVIDIA and AMD alike. It takes a
// table, which hetccl/csrc/table.c fills. Any address may be in pinned host memory.

typedef unsigned long long Word;

// stage_kernels.py lists these in the same order.
enum Format { FLOAT32, BFLOAT16, FLOAT16, INT32, INT64 };
enum Op { SUM, PRODUCT, MIN, MAX, BAND, BOR, BXOR };

// table.h describes these three, and the entries of each kind of section.
enum Section { FOLDS, WAITS, HAND_OVERS, FINISH, STORES };
enum Base { PROGRESS, CALL_NUMBER, STAMP };

struct Table {
    unsigned format, op;
    unsigned first, end;
    unsigned progress, unused;
    Word *bases;
    volatile unsigned *alarm;
    Word words[TABLE_WORDS];
};

#ifdef __HIP__
#define __grid_constant__
#endif

#ifndef SPIN_UNTIL
#define SPIN_UNTIL(condition) while (!(condition))
#endif

// A loop over some of a fold's operands. Unrolled, such loops would take seconds to compile.
#define OPERANDS(operand, first, end) \
    _Pragma("unroll 1") for (unsigned operand = first; operand < (end); operand++)

// In a graph, the top 16 bits of a word may name a base and a message; see `relative` in table.h.
__device__ Word *base_of(const Table &table, Word word) { return table.bases + (word >> 50); }

__device__ unsigned number_in(const Table &table, Word word) {
    return word >> 50 ? word + *base_of(table, word) : word;
}

// The address of a slot or of its descriptor. A `stride` of 0 stands for the size of a slot.
__device__ Word address_in(const Table &table, Word word, unsigned stride = 0) {
    if (!table.bases || !(word >> 50)) return word;
    Word base = *base_of(table, word), slot = ((word >> 48) + base) % RING_SLOTS;
    return (word << 16 >> 16) + slot * (stride ? stride : base >> 32);
}

// One entry of a section of folds. Its word has the count in the low half, and then the index of
// its operands' words (15 bits), whether it is plain (1), and the numbers of sources and of
// operands (8 bits each). In a *plain* fold every operand is aligned to 16 bytes, and none is
// halved.
//
// A copy has 0 for its sources, and counts bytes. A reduction has a second word for each operand,
// with a source's factor in the low half. The high half says whether the operand is halved: float32
// data held as bfloat16, for HETCCL_WIRE_DTYPE.
struct Fold {
    const Table &table;
    const Word *addresses;
    unsigned count, sources, operands;
    bool is_plain;
    // This thread's index among those that share the fold, and how many they are.
    unsigned thread, threads;

    __device__ Fold(const Table &table, Word word, unsigned thread, unsigned threads)
        : table(table), thread(thread), threads(threads) {
        addresses = table.words + (word >> 32 & 0x7FFF), is_plain = word >> 47 & 1;
        count = word, sources = word >> 48 & 0xFF, operands = word >> 56;
    }
    template <typename T>
    __device__ T *at(unsigned operand) const {
        return (T *)address_in(table, addresses[operand]);
    }
    __device__ float factor(unsigned operand) const {
        return __uint_as_float(addresses[operands + operand]);
    }
    __device__ bool is_halved(unsigned operand) const {
        return addresses[operands + operand] >> 32;
    }
    __device__ bool is_aligned(unsigned bytes) const {
        Word bits = 0;
        OPERANDS (operand, 0, is_plain ? 0 : operands) bits |= addresses[operand];
        return bits % bytes == 0;
    }
};

template <int N, typename T>
struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Pack {
    T of[N];
};

// Loads without using the caches, which may still hold the slot's previous message. AMD's slots are
// uncached memory.
template <typename T>
__device__ T fetch(const T *from) {
#ifdef __HIP__
    return *from;
#else
    T result;
    if constexpr (sizeof(T) == 1)
        *(unsigned char *)&result = __ldcv((const unsigned char *)from);
    else if constexpr (sizeof(T) == 2)
        *(unsigned short *)&result = __ldcv((const unsigned short *)from);
    else if constexpr (sizeof(T) == 4)
        *(unsigned *)&result = __ldcv((const unsigned *)from);
    else if constexpr (sizeof(T) == 8)
        *(uint2 *)&result = __ldcv((const uint2 *)from);
    else
        for (int k = 0; k < sizeof(T) / 16; k++)
            ((uint4 *)&result)[k] = __ldcv((const uint4 *)from + k);
    return result;
#endif
}

// Copies the units from `first` to `end`. Each thread keeps several loads in flight.
template <typename Unit>
__device__ void copy(const Fold &fold, unsigned first, unsigned end) {
    const int AT_ONCE = 4;
    unsigned stride = fold.threads;
#pragma unroll 1
    for (unsigned index = first + fold.thread; index < end; index += AT_ONCE * stride) {
        Unit held[AT_ONCE] = {};
#pragma unroll
        for (int k = 0; k < AT_ONCE; k++)
            if (index + k * stride < end) held[k] = fetch(fold.at<Unit>(0) + index + k * stride);
        OPERANDS (target, 1, fold.operands) {
#pragma unroll
            for (int k = 0; k < AT_ONCE; k++)
                if (index + k * stride < end) fold.at<Unit>(target)[index + k * stride] = held[k];
        }
    }
}

// Copies in the widest units that the addresses allow, and then the bytes that are left.
__device__ void copy_all(const Fold &fold) {
    unsigned unit = fold.is_aligned(16) ? 16 : fold.is_aligned(4) ? 4 : fold.is_aligned(2) ? 2 : 1;
    if (unit == 16) copy<uint4>(fold, 0, fold.count / 16);
    if (unit == 4) copy<unsigned>(fold, 0, fold.count / 4);
    if (unit == 2) copy<unsigned short>(fold, 0, fold.count / 2);
    copy<unsigned char>(fold, unit == 1 ? 0 : fold.count - fold.count % unit, fold.count);
}

__device__ float widen(unsigned short bits, unsigned format) {
    if (format == BFLOAT16) return __uint_as_float((unsigned)bits << 16);
    float value;
#ifdef __HIP__
    value = __builtin_bit_cast(_Float16, bits);
#else
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
#endif
    return value;
}

__device__ unsigned short narrow(float value, unsigned format) {
    if (format == BFLOAT16) {
        unsigned bits = __float_as_uint(value);
        return value != value ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    }
    unsigned short bits;
#ifdef __HIP__
    bits = __builtin_bit_cast(unsigned short, (_Float16)value);
#else
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#endif
    return value != value ? 0x7E00 : bits;
}

// Reduces N floats. It computes in float32 without fused multiply-adds, and gives every NaN the
// same bits, so that its results equal those of any other vendor's rank.
template <int N>
struct Floats {
    using Wide = Pack<N, float>;
    using Narrow = Pack<N, unsigned short>;

    // A source's elements as they were loaded, in one of the two fields.
    struct Loaded {
        Wide wide;
        Narrow narrow;
    };

    // Only 16-bit floats are taken 8 at a time.
    static __device__ bool is_wide(const Fold &fold, const Table &table, unsigned operand) {
        return N < 8 && table.format == FLOAT32 && !fold.is_halved(operand);
    }

    static __device__ Loaded load(const Fold &fold, const Table &table, unsigned source,
                                  unsigned index) {
        Loaded loaded = {};
        if (is_wide(fold, table, source))
            loaded.wide = fetch(fold.at<Wide>(source) + index);
        else
            loaded.narrow = fetch(fold.at<Narrow>(source) + index);
        return loaded;
    }

    static __device__ Wide scaled(const Fold &fold, const Table &table, unsigned source,
                                  const Loaded &loaded) {
        Wide term = loaded.wide;
        if (table.format == FLOAT16)
            for (int k = 0; k < N; k++) term.of[k] = widen(loaded.narrow.of[k], FLOAT16);
        else if (!is_wide(fold, table, source))
            for (int k = 0; k < N; k++) term.of[k] = widen(loaded.narrow.of[k], BFLOAT16);
        for (int k = 0; k < N; k++) term.of[k] = __fmul_rn(term.of[k], fold.factor(source));
        return term;
    }

    // MIN and MAX propagate a NaN, as torch.minimum and torch.maximum do.
    static __device__ void combine(Wide &total, const Wide &term, unsigned op) {
        float *a = total.of;
        const float *b = term.of;
        if (op == SUM)
            for (int k = 0; k < N; k++) a[k] = __fadd_rn(a[k], b[k]);
        else if (op == PRODUCT)
            for (int k = 0; k < N; k++) a[k] = __fmul_rn(a[k], b[k]);
        else
            for (int k = 0; k < N; k++)
                a[k] = (op == MIN ? a[k] < b[k] : a[k] > b[k]) || a[k] != a[k] ? a[k] : b[k];
    }

    static __device__ void store(const Fold &fold, const Table &table, unsigned index, Wide total) {
        // If any target is halved, every target gets the rounded value, so that all ranks agree.
        bool rounds = false;
        OPERANDS (target, fold.sources, fold.operands) rounds |= !is_wide(fold, table, target);
        Narrow rounded = {};
        if (table.format == FLOAT16) {
            for (int k = 0; k < N; k++) rounded.of[k] = narrow(total.of[k], FLOAT16);
        } else if (rounds) {
            for (int k = 0; k < N; k++) rounded.of[k] = narrow(total.of[k], BFLOAT16);
            for (int k = 0; k < N; k++) total.of[k] = widen(rounded.of[k], BFLOAT16);
        } else {
            for (int k = 0; k < N; k++)
                if (total.of[k] != total.of[k]) total.of[k] = __uint_as_float(0x7FC00000);
        }
        OPERANDS (target, fold.sources, fold.operands) {
            if (is_wide(fold, table, target))
                fold.at<Wide>(target)[index] = total;
            else
                fold.at<Narrow>(target)[index] = rounded;
        }
    }

    // Each source is loaded before the last one is used, so that two loads are in flight.
    static __device__ void reduce(const Fold &fold, const Table &table, unsigned index) {
        Loaded next = load(fold, table, 0, index);
        Wide total = {};
        OPERANDS (source, 0, fold.sources) {
            Loaded loaded = next;
            if (source + 1 < fold.sources) next = load(fold, table, source + 1, index);
            Wide term = scaled(fold, table, source, loaded);
            if (source)
                combine(total, term, table.op);
            else
                total = term;
        }
        store(fold, table, index, total);
    }
};

// Sums 16 bytes of floats in a plain fold, with the same bits as `Floats`. Most reductions are such
// sums. A short one runs on a single multiprocessor, so its time is that of its instructions.
template <Format FORMAT>
struct PlainSum {
    enum { N = FORMAT == FLOAT32 ? 4 : 8, AT_ONCE = 4 };
    using Words = Pack<4, unsigned>;

    static __device__ void add(float *total, const Words &loaded, float factor) {
        for (int k = 0; k < N; k++) {
            float term = FORMAT == FLOAT32 ? __uint_as_float(loaded.of[k % 4])
                                           : widen(loaded.of[k / 2] >> k % 2 * 16, FORMAT);
            total[k] = __fadd_rn(total[k], __fmul_rn(term, factor));
        }
    }

    static __device__ void reduce(const Fold &fold, const Table &table, unsigned index) {
        // To add -0 changes no number, not even a zero.
        float total[N];
        for (int k = 0; k < N; k++) total[k] = -0.0f;
#pragma unroll 1
        for (unsigned first = 0; first < fold.sources; first += AT_ONCE) {
            Words held[AT_ONCE] = {};
            for (unsigned k = 0; k < AT_ONCE; k++)
                if (first + k < fold.sources) held[k] = fetch(fold.at<Words>(first + k) + index);
            for (unsigned k = 0; k < AT_ONCE; k++)
                if (first + k < fold.sources) add(total, held[k], fold.factor(first + k));
        }
        Words sum = {};
        for (int k = 0; k < N; k++) {
            if (FORMAT == FLOAT32)
                sum.of[k % 4] = total[k] != total[k] ? 0x7FC00000 : __float_as_uint(total[k]);
            else
                sum.of[k / 2] |= (unsigned)narrow(total[k], FORMAT) << k % 2 * 16;
        }
        OPERANDS (target, fold.sources, fold.operands) fold.at<Words>(target)[index] = sum;
    }
};

// Reduces N integers of type T. Sums and products wrap.
template <int N, typename T>
struct Integers {
    static __device__ T combine(T a, T b, unsigned op) {
        if (op == SUM) return (Word)a + (Word)b;
        if (op == PRODUCT) return (Word)a * (Word)b;
        if (op == MIN || op == MAX) return (a < b) == (op == MIN) ? a : b;
        return op == BAND ? a & b : op == BOR ? a | b : a ^ b;
    }
    static __device__ void reduce(const Fold &fold, const Table &table, unsigned index) {
        Pack<N, T> total = fetch(fold.at<Pack<N, T>>(0) + index);
        OPERANDS (source, 1, fold.sources) {
            Pack<N, T> term = fetch(fold.at<Pack<N, T>>(source) + index);
            for (int k = 0; k < N; k++) total.of[k] = combine(total.of[k], term.of[k], table.op);
        }
        OPERANDS (target, fold.sources, fold.operands) fold.at<Pack<N, T>>(target)[index] = total;
    }
};

// Each thread takes N elements at a time, so that a warp's loads cover whole cache lines. Otherwise
// each line would cross PCIe in pieces. Returns how many elements that has reduced.
template <int N, typename Many>
__device__ unsigned reduce_packs(const Fold &fold, const Table &table) {
    unsigned packs = fold.is_aligned(16) ? fold.count / N : 0;
#pragma unroll 1
    for (unsigned index = fold.thread; index < packs; index += fold.threads)
        Many::reduce(fold, table, index);
    return packs * N;
}

template <typename One>
__device__ void reduce_rest(const Fold &fold, const Table &table, unsigned done) {
#pragma unroll 1
    for (unsigned index = done + fold.thread; index < fold.count; index += fold.threads)
        One::reduce(fold, table, index);
}

template <int N, typename T>
__device__ void reduce_integers(const Fold &fold, const Table &table) {
    reduce_rest<Integers<1, T>>(fold, table, reduce_packs<N, Integers<N, T>>(fold, table));
}

__device__ unsigned reduce_float_packs(const Fold &fold, const Table &table) {
    if (!fold.is_plain || table.op != SUM)
        return table.format == FLOAT32 ? reduce_packs<4, Floats<4>>(fold, table)
                                       : reduce_packs<8, Floats<8>>(fold, table);
    if (table.format == FLOAT32) return reduce_packs<4, PlainSum<FLOAT32>>(fold, table);
    if (table.format == BFLOAT16) return reduce_packs<8, PlainSum<BFLOAT16>>(fold, table);
    return reduce_packs<8, PlainSum<FLOAT16>>(fold, table);
}

__device__ void run_fold(const Table &table, const Fold &fold) {
    if (!fold.sources)
        copy_all(fold);
    else if (table.format == INT32)
        reduce_integers<4, int>(fold, table);
    else if (table.format == INT64)
        reduce_integers<2, long long>(fold, table);
    else
        reduce_rest<Floats<1>>(fold, table, reduce_float_packs(fold, table));
}

// Each row of a grid takes one fold. A single block divides itself into teams, which take several.
__device__ void run_folds(const Table &table, const Word *words, unsigned entries) {
    unsigned teams = 1;
    while (gridDim.y == 1 && teams < entries && 64 * teams <= blockDim.x) teams *= 2;
    unsigned size = blockDim.x / teams, thread = blockIdx.x * size + threadIdx.x % size;
#pragma unroll 1
    for (unsigned k = blockIdx.y + threadIdx.x / size; k < entries; k += gridDim.y * teams)
        run_fold(table, Fold(table, words[k], thread, gridDim.x * size));
}

__device__ bool reached(unsigned counter, unsigned target) { return (int)(counter - target) >= 0; }

// Orders later loads after a counter's. On NVIDIA `fetch` uses no cache, so a barrier is enough.
__device__ void acquire() {
#ifdef __HIP__
    __threadfence_system();
#endif
}

// To read a counter takes a trip over PCIe. So a graph remembers how far the peer had drained a
// channel, which usually leaves room for its next few messages.
__device__ void wait(const Table &table, const Word *entry) {
    const volatile unsigned *counter = (const unsigned *)entry[0];
    unsigned target = number_in(table, entry[1]), seen;
    Word *remembered = entry[1] >> 32 & 1 ? base_of(table, entry[1]) + 1 : nullptr;
    if (remembered && reached(*remembered, target)) return;
    SPIN_UNTIL(reached(seen = *counter, target));
    if (remembered) *remembered = seen;
    acquire();
}

__device__ void hand_over(const Table &table, const Word *entry) {
    if (entry[2]) {
        Word header = entry[4] ? entry[3] >> 32 << 32 | *(const unsigned *)entry[4] : entry[3];
        if (table.bases) header += table.bases[STAMP] << 32;
        *(volatile Word *)address_in(table, entry[2], DESCRIPTOR_STRIDE) = header;
    }
    if (entry[1] >> 32 & 1) __threadfence_system();
    *(volatile unsigned *)entry[0] = number_in(table, entry[1]);
}

__device__ void finish(const Table &table, const Word *entry) {
    // Once the call shows as finished, another stream may set the bases of the next replay.
    unsigned number = number_in(table, entry[1]);
    if (table.bases) table.bases[PROGRESS] = table.progress + 1;
    __threadfence();
    *(volatile unsigned *)entry[0] = number;
}

// A replay that the host did not announce has the bases of an earlier one. It would take old
// messages for new ones, so it must do nothing at all.
__device__ bool is_unannounced(const Table &table) {
    if (!table.bases || table.bases[PROGRESS] == table.progress) return false;
    if (!threadIdx.x) table.bases[PROGRESS] = 0, *table.alarm = 1;
    return true;
}

// Carries out the table's sections in turn. The grid is one block, unless there is only a section
// of folds, of which each row then takes one. Asking for only two blocks on a multiprocessor leaves
// each thread enough registers.
extern "C" __global__ void __launch_bounds__(FOLDING_THREADS, 2)
    hetccl_steps(const __grid_constant__ Table table) {
    if (is_unannounced(table)) return;
#pragma unroll 1
    for (unsigned at = table.first; at != table.end; at = table.words[at] >> 32) {
        unsigned kind = table.words[at] & 0xFFFF, entries = table.words[at] >> 16 & 0xFFFF;
        const Word *words = table.words + at + 1;
        // Nothing is lost if a wait begins early. The last threads take the waits, and so they read
        // their counters while the first are still handing slots over.
        if (at != table.first && kind != WAITS) __syncthreads();
        unsigned thread = kind == WAITS ? blockDim.x - 1 - threadIdx.x : threadIdx.x;
        if (kind == FOLDS) run_folds(table, words, entries);
#pragma unroll 1
        for (unsigned entry = thread; kind != FOLDS && entry < entries; entry += blockDim.x) {
            if (kind == WAITS) wait(table, words + 2 * entry);
            if (kind == HAND_OVERS) hand_over(table, words + 5 * entry);
            if (kind == FINISH) finish(table, words);
            if (kind == STORES) *(Word *)words[2 * entry] = words[2 * entry + 1];
        }
    }
}
