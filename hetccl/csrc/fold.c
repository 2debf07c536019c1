#include "fold.h"

#include <stdalign.h>
#include <stdint.h>
#include <string.h>

#include "bypass.h"
#include "pool.h"

/* A fold is cut into pieces of PIECE_BYTES, which the pool's threads take one at a time. A piece is
 * reduced in blocks of BLOCK elements, which stay in the first-level cache between passes. */
enum { BLOCK = 1024, PIECE_BYTES = 128 << 10, CACHED_BYTES = 2 << 20 };

/* A kernel is compiled for several vector widths, and the loader picks the widest that works. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__SANITIZE_THREAD__)
#define KERNEL __attribute__((target_clones("avx512f", "avx2", "default"))) static void
#else
#define KERNEL static void
#endif

#define EACH _Pragma("omp simd") for (size_t i = 0; i < count; i++)

/* The kernels prefetch, because the hardware's prefetcher stops at each page and is slow to pull
 * lines from another core. They prefetch for writing, since a slot that has been read is soon
 * written. But a Xeon is a quarter quicker if it reads sources into its second-level cache, which
 * can have more misses outstanding. */
enum { LINE = 64, AHEAD = 2048 };
#if defined(__x86_64__)
/* Compilers emit prefetchw only for a named processor. Processors that lack it ignore it. */
#define PREFETCH(pointer) __asm__("prefetchw (%0)" : : "r"((uintptr_t)(pointer) + AHEAD))
#define IS_INTEL __builtin_cpu_is("intel")
#else
#define PREFETCH(pointer) __builtin_prefetch((void *)((uintptr_t)(pointer) + AHEAD), 1)
#define IS_INTEL false
#endif

static inline void prefetch_source(const void *pointer, bool intel) {
    if (intel)
        __builtin_prefetch((void *)((uintptr_t)pointer + 2 * AHEAD), 0, 2);
    else
        PREFETCH(pointer);
}

#define COMBINE(name, type, expression)                                                         \
    static inline void name##_some(type *out, const type *lhs, const type *rhs, size_t count) { \
        EACH {                                                                                  \
            type a = lhs[i], b = rhs[i];                                                        \
            out[i] = (type)(expression);                                                        \
        }                                                                                       \
    }                                                                                           \
    KERNEL name(void *to, const void *left, const void *right, size_t count) {                  \
        const size_t line = LINE / sizeof(type);                                                \
        const type *lhs = left, *rhs = right;                                                   \
        const bool intel = IS_INTEL;                                                            \
        type *out = to;                                                                         \
        for (; count >= line; count -= line, out += line, lhs += line, rhs += line) {           \
            prefetch_source(lhs, intel);                                                        \
            prefetch_source(rhs, intel);                                                        \
            name##_some(out, lhs, rhs, line);                                                   \
        }                                                                                       \
        name##_some(out, lhs, rhs, count);                                                      \
    }

#define AVERAGE(name, type, expression)                                           \
    KERNEL name(void *out, const void *in, size_t count, int weight, int ranks) { \
        EACH {                                                                    \
            type a = ((const type *)in)[i];                                       \
            ((type *)out)[i] = (type)(expression);                                \
        }                                                                         \
    }

/* MIN and MAX propagate a NaN, as torch.minimum and torch.maximum do. */
#define FLOAT_KERNELS(id, type)                         \
    COMBINE(sum_##id, type, a + b)                      \
    COMBINE(product_##id, type, a *b)                   \
    COMBINE(min_##id, type, (a < b) | (a != a) ? a : b) \
    COMBINE(max_##id, type, (a > b) | (a != a) ? a : b) \
    AVERAGE(average_##id, type, a *(type)((double)weight / ranks))

/* Sums and products wrap, so one unsigned kernel serves both signed and unsigned types. */
#define WRAPPING_KERNELS(bits)                          \
    COMBINE(sum_##bits, uint##bits##_t, a + b)          \
    COMBINE(product_##bits, uint##bits##_t, 1u * a * b) \
    COMBINE(band_##bits, uint##bits##_t, a &b)          \
    COMBINE(bor_##bits, uint##bits##_t, a | b)          \
    COMBINE(bxor_##bits, uint##bits##_t, a ^ b)

#define ORDERED_KERNELS(id, type)          \
    COMBINE(min_##id, type, a < b ? a : b) \
    COMBINE(max_##id, type, a > b ? a : b) \
    AVERAGE(average_##id, type, a / ranks)

FLOAT_KERNELS(f32, float)
FLOAT_KERNELS(f64, double)
WRAPPING_KERNELS(8)
WRAPPING_KERNELS(16)
WRAPPING_KERNELS(32)
WRAPPING_KERNELS(64)
ORDERED_KERNELS(u8, uint8_t)
ORDERED_KERNELS(i8, int8_t)
ORDERED_KERNELS(i16, int16_t)
ORDERED_KERNELS(i32, int32_t)
ORDERED_KERNELS(i64, int64_t)

/* A copy that beats memcpy when one side is in another core's cache, as a short message's is. */
KERNEL copy_lines(char *out, const char *in, size_t bytes) {
    const bool intel = IS_INTEL;
    for (; bytes >= LINE; bytes -= LINE, out += LINE, in += LINE) {
        prefetch_source(in, intel);
        PREFETCH(out);
        memcpy(out, in, LINE);
    }
    memcpy(out, in, bytes);
}

static inline uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Processors differ in the sign and payload of the NaN that a sum gives. */
KERNEL make_canonical(float *out, const float *in, size_t count) {
    EACH { out[i] = in[i] != in[i] ? float_of(0x7FC00000) : in[i]; }
}

KERNEL widen_bf16(void *out, const void *in, size_t count) {
    EACH { ((float *)out)[i] = float_of((uint32_t)((const uint16_t *)in)[i] << 16); }
}

KERNEL narrow_bf16(void *out, const void *in, size_t count) {
    EACH {
        uint32_t bits = bits_of(((const float *)in)[i]);
        uint32_t nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
        ((uint16_t *)out)[i] = (uint16_t)((bits & 0x7FFFFFFF) > 0x7F800000 ? 0x7FC0 : nearest_even);
    }
}

/* Half precision has 13 fewer fraction bits than float32, and an exponent bias 112 lower. */
enum { HALF_SHIFT = 13, HALF_REBIAS = 112 << 23 };

KERNEL widen_f16(void *out, const void *in, size_t count) {
    EACH {
        uint32_t half = ((const uint16_t *)in)[i], size = half & 0x7FFF;
        uint32_t bits = (size << HALF_SHIFT) + (size >= 0x7C00 ? 2 * HALF_REBIAS : HALF_REBIAS);
        uint32_t subnormal = bits_of((float)(int32_t)size * 0x1p-24f);
        ((float *)out)[i] = float_of((size < 0x400 ? subnormal : bits) | (half & 0x8000) << 16);
    }
}

KERNEL narrow_f16(void *out, const void *in, size_t count) {
    EACH {
        uint32_t bits = bits_of(((const float *)in)[i]), size = bits & 0x7FFFFFFF;
        uint32_t half = (size - HALF_REBIAS + 0xFFF + (size >> HALF_SHIFT & 1)) >> HALF_SHIFT;
        /* Near 0.5, float32 values are 2^-24 apart, as subnormal halves are. So adding 0.5 does the
         * rounding. */
        uint32_t subnormal = bits_of(float_of(size) + 0.5f) - bits_of(0.5f);
        half = size < bits_of(0x1p-14f) ? subnormal : half;
        half = size >= bits_of(65520.0f) ? 0x7C00 : half;
        half = size > 0x7F800000 ? 0x7E00 : half;
        ((uint16_t *)out)[i] = (uint16_t)(half | (bits >> 16 & 0x8000));
    }
}

static const char *const OPS[] = {"sum", "product", "min", "max", "band", "bor", "bxor"};
enum { OP_COUNT = sizeof OPS / sizeof *OPS };

#define FLOAT_ROW(id) {sum_##id, product_##id, min_##id, max_##id}, average_##id
#define INTEGER_ROW(id, n)                                                                       \
    {sum_##n, product_##n, min_##id, max_##id, band_##n, bor_##n, bxor_##n}, average_##id, NULL, \
        NULL

static const struct {
    const char *name;
    size_t itemsize;
    Combine combine[OP_COUNT];
    Average average;
    Convert widen, narrow;
} DTYPES[] = {
    {"float32", 4, FLOAT_ROW(f32), NULL, NULL},
    {"float64", 8, FLOAT_ROW(f64), NULL, NULL},
    {"float16", 2, FLOAT_ROW(f32), widen_f16, narrow_f16},
    {"bfloat16", 2, FLOAT_ROW(f32), widen_bf16, narrow_bf16},
    {"uint8", 1, INTEGER_ROW(u8, 8)},
    {"int8", 1, INTEGER_ROW(i8, 8)},
    {"int16", 2, INTEGER_ROW(i16, 16)},
    {"int32", 4, INTEGER_ROW(i32, 32)},
    {"int64", 8, INTEGER_ROW(i64, 64)},
};

bool arithmetic_find(Arithmetic *arithmetic, const char *dtype, const char *op) {
    for (size_t d = 0; d < sizeof DTYPES / sizeof *DTYPES; d++)
        for (size_t o = 0; o < OP_COUNT; o++)
            if (!strcmp(DTYPES[d].name, dtype) && !strcmp(OPS[o], op) && DTYPES[d].combine[o]) {
                *arithmetic = (Arithmetic){DTYPES[d].itemsize, DTYPES[d].combine[o],
                                           DTYPES[d].average, DTYPES[d].widen, DTYPES[d].narrow};
                return true;
            }
    return false;
}

/* Returns one source's block, ready to combine. A block that must be widened or scaled is written
 * to `spare`; any other is used where it lies. */
static const void *operand(const Fold *fold, int source, size_t offset, size_t count, void *spare) {
    const void *values = fold->places[source] + offset;
    if (fold->halved && fold->halved[source]) {
        widen_bf16(spare, fold->places[source] + offset / 2, count);
        values = spare;
    } else if (fold->arithmetic->widen) {
        fold->arithmetic->widen(spare, values, count);
        values = spare;
    }
    if (fold->scaled[source]) {
        fold->arithmetic->average(spare, values, count, fold->scaled[source], fold->ranks);
        values = spare;
    }
    return values;
}

/* Rounds a float32 block to bfloat16, and writes the rounded values to every target. */
static void write_halved(const Fold *fold, size_t first, size_t count, const void *values) {
    alignas(64) uint16_t rounded[BLOCK];
    char *const *targets = fold->places + fold->sources;
    narrow_bf16(rounded, values, count);
    for (int target = 0; target < fold->targets; target++) {
        if (fold->halved[fold->sources + target])
            memcpy(targets[target] + first * sizeof *rounded, rounded, count * sizeof *rounded);
        else
            widen_bf16(targets[target] + first * sizeof(float), rounded, count);
    }
}

static bool rounds(const Fold *fold) {
    for (int target = 0; fold->halved && target < fold->targets; target++)
        if (fold->halved[fold->sources + target]) return true;
    return false;
}

static void fold_block(const Fold *fold, size_t first, size_t count) {
    alignas(64) char total[BLOCK * sizeof(double)], spare[BLOCK * sizeof(double)];
    const Arithmetic *arithmetic = fold->arithmetic;
    size_t offset = first * arithmetic->itemsize;
    char *const *targets = fold->places + fold->sources;
    bool halves = rounds(fold), needs_last_pass = arithmetic->narrow || fold->divide;
    char *result = halves ? total : targets[0] + offset;

    const void *values = operand(fold, 0, offset, count, total);
    for (int source = 1; source < fold->sources; source++) {
        /* The result may overwrite a source, so it is written only once all have been read. */
        void *out = source + 1 < fold->sources || needs_last_pass ? total : result;
        arithmetic->combine(out, values, operand(fold, source, offset, count, spare), count);
        values = out;
    }
    if (fold->canonical) {
        void *out = needs_last_pass ? total : result;
        make_canonical(out, values, count);
        values = out;
    }
    if (halves) {
        write_halved(fold, first, count, values);
        return;
    }
    if (arithmetic->narrow)
        arithmetic->narrow(result, values, count);
    else if (fold->divide)
        arithmetic->average(result, values, count, 1, fold->ranks);
    else if (values != result)
        memcpy(result, values, count * arithmetic->itemsize);
    for (int target = 1; target < fold->targets; target++)
        copy_lines(targets[target] + offset, result, count * arithmetic->itemsize);
}

static void fold_piece(const void *job, size_t piece) {
    const Fold *fold = job;
    size_t itemsize = fold->arithmetic->itemsize, first = piece * (PIECE_BYTES / itemsize);
    size_t end = first + PIECE_BYTES / itemsize;
    if (end > fold->count) end = fold->count;
    if (fold->sources > 1 || fold->scaled[0] || fold->divide || fold->halved) {
        for (; first < end; first += BLOCK)
            fold_block(fold, first, end - first < BLOCK ? end - first : BLOCK);
        return;
    }
    for (int target = 1; target <= fold->targets; target++) {
        char *out = fold->places[target] + first * itemsize,
             *in = fold->places[0] + first * itemsize;
        if (out == in) continue;
        if (fold->bypasses)
            bypass_copy(out, in, (end - first) * itemsize);
        else if (fold->count * itemsize <= CACHED_BYTES)
            copy_lines(out, in, (end - first) * itemsize);
        else
            memcpy(out, in, (end - first) * itemsize);
    }
}

void fold_run(const Fold *fold) {
    if (!fold->targets) return;
    size_t bytes = fold->count * fold->arithmetic->itemsize;
    pool_run(FOR_CALLS, fold_piece, fold, (bytes + PIECE_BYTES - 1) / PIECE_BYTES);
}
