#include "crc32.h"

#include <pthread.h>
#include <string.h>

/* A remainder is a polynomial with its bits reflected: the highest bit stands for x^0. */
#define POLYNOMIAL UINT32_C(0xEDB88320)
#define ONE UINT32_C(0x80000000)

/* tables[n][byte] is the remainder of `byte` followed by n zero bytes. */
static uint32_t tables[8][256];

static uint32_t times_x_to(int power, uint32_t remainder) {
    while (power--) remainder = remainder >> 1 ^ (remainder & 1 ? POLYNOMIAL : 0);
    return remainder;
}

static uint32_t by_tables(uint32_t remainder, const uint8_t *data, size_t size) {
    for (; size >= 8; data += 8, size -= 8) {
        uint32_t next = 0;
        for (int i = 0; i < 8; i++)
            next ^= tables[7 - i][(uint8_t)(data[i] ^ (i < 4 ? remainder >> 8 * i : 0))];
        remainder = next;
    }
    while (size--) remainder = remainder >> 8 ^ tables[0][(uint8_t)(remainder ^ *data++)];
    return remainder;
}

/* A copy into runs of memory that is under way. `done` bytes of the first run have been written. */
typedef struct {
    const uint8_t *from;
    const struct iovec *run, *end;
    size_t done;
} Scatter;

static void copy_rest(Scatter *copy) {
    for (; copy->run != copy->end; copy->run++, copy->done = 0) {
        size_t bytes = copy->run->iov_len - copy->done;
        memcpy((char *)copy->run->iov_base + copy->done, copy->from, bytes);
        copy->from += bytes;
    }
}

#if defined(__x86_64__)
#include <immintrin.h>

/* A message keeps its remainder if 16 of its bytes are cleared, multiplied by x^(8 * n), and added
 * to the bytes that lie n further on. Carrying bytes forward like this shortens the message to 16
 * bytes and a tail, which the tables finish. Four vectors are carried at once, to hide the
 * multiplier's latency. These are the factors for each n. */
static __m128i over_16, over_64, over_128, over_256;
static int widest;

#define NARROW __attribute__((target("pclmul")))
#define MEDIUM __attribute__((target("pclmul,avx2,vpclmulqdq")))
#define WIDE __attribute__((target("pclmul,avx512f,vpclmulqdq")))
#define INLINE __attribute__((always_inline)) inline
#define LOAD_16(at) _mm_loadu_si128((const __m128i *)(at))
#define LOAD_32(at) _mm256_loadu_si256((const __m256i *)(at))
#define LOAD_64(at) _mm512_loadu_si512(at)

/* A copy gets about STEP bytes ahead of its checksum. So few stores wait in the processor's buffer
 * without stalling it, and go to memory while the multiplier works. */
enum { LINE = 64, STEP = 512 };

static INLINE void stream_16(char *line, const uint8_t *from) {
    for (int at = 0; at < LINE; at += 16)
        _mm_stream_si128((__m128i *)(line + at), LOAD_16(from + at));
}

MEDIUM static INLINE void stream_32(char *line, const uint8_t *from) {
    for (int at = 0; at < LINE; at += 32)
        _mm256_stream_si256((__m256i *)(line + at), LOAD_32(from + at));
}

WIDE static INLINE void stream_64(char *line, const uint8_t *from) {
    _mm512_stream_si512((void *)line, LOAD_64(from));
}

/* A call to memcpy would make the compiler keep the checksum's vectors in memory. */
static INLINE void copy_part_of_line(char *to, const uint8_t *from, size_t bytes) {
    __asm__ volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(bytes) : : "memory");
}

/* Copies at least the bytes before `until`. Whole cache lines bypass the caches, so that the
 * processor need not first fetch what they overwrite. */
static INLINE void copy_until(Scatter *copy, const uint8_t *until,
                              void (*stream)(char *, const uint8_t *)) {
    while (copy->from < until) {
        char *to = (char *)copy->run->iov_base + copy->done;
        size_t left = copy->run->iov_len - copy->done, bytes = -(uintptr_t)to % LINE;
        if (bytes || left < LINE) {
            if (!bytes || bytes > left) bytes = left;
            copy_part_of_line(to, copy->from, bytes);
        } else {
            bytes = left < STEP ? left - left % LINE : STEP;
            for (size_t at = 0; at < bytes; at += LINE) stream(to + at, copy->from + at);
        }
        copy->from += bytes, copy->done += bytes;
        if (bytes == left) copy->run++, copy->done = 0;
    }
}

static __m128i factors_over(int bytes) {
    return _mm_set_epi64x((int64_t)times_x_to(8 * bytes - 32, ONE) << 1,
                          (int64_t)times_x_to(8 * bytes + 32, ONE) << 1);
}

NARROW static inline __m128i carry_16(__m128i bytes, __m128i factors) {
    return _mm_clmulepi64_si128(bytes, factors, 0x00) ^ _mm_clmulepi64_si128(bytes, factors, 0x11);
}

MEDIUM static inline __m256i carry_32(__m256i bytes, __m128i factors) {
    __m256i each = _mm256_broadcastsi128_si256(factors);
    return _mm256_clmulepi64_epi128(bytes, each, 0x00) ^
           _mm256_clmulepi64_epi128(bytes, each, 0x11);
}

WIDE static inline __m512i carry_64(__m512i bytes, __m128i factors) {
    __m512i each = _mm512_broadcast_i32x4(factors);
    return _mm512_clmulepi64_epi128(bytes, each, 0x00) ^
           _mm512_clmulepi64_epi128(bytes, each, 0x11);
}

/* Returns the remainder of 64 carried bytes followed by `data`. */
NARROW static inline uint32_t finish(__m128i carried[4], const uint8_t *data, size_t size) {
    for (; size >= 64; data += 64, size -= 64)
        for (int i = 0; i < 4; i++)
            carried[i] = carry_16(carried[i], over_64) ^ LOAD_16(data + 16 * i);
    __m128i last = carried[0];
    for (int i = 1; i < 4; i++) last = carry_16(last, over_16) ^ carried[i];
    return by_tables(by_tables(0, (const uint8_t *)&last, sizeof last), data, size);
}

/* The loop of the three functions below, for vectors of `width` bytes. It carries their variables
 * a to d, which hold the first four vectors of `data`, as far as whole sets of four go. It leaves
 * the rest in `data` and `size`, and also makes most of `copy`. It works on local variables, since
 * any other store would take a place in the processor's buffer. */
#define CARRY_FORWARD(width, over_four_vectors)                                 \
    do {                                                                        \
        enum { SET = 4 * width };                                               \
        Scatter own = *copy;                                                    \
        __m128i factors = over_four_vectors;                                    \
        for (data += SET, size -= SET; size >= SET; data += SET, size -= SET) { \
            copy_until(&own, data + SET, stream_##width);                       \
            a = carry_##width(a, factors) ^ LOAD_##width(data);                 \
            b = carry_##width(b, factors) ^ LOAD_##width(data + width);         \
            c = carry_##width(c, factors) ^ LOAD_##width(data + 2 * width);     \
            d = carry_##width(d, factors) ^ LOAD_##width(data + 3 * width);     \
        }                                                                       \
        *copy = own;                                                            \
    } while (0)

NARROW static uint32_t by_narrow_vectors(uint32_t remainder, const uint8_t *data, size_t size,
                                         Scatter *copy) {
    __m128i a = LOAD_16(data) ^ _mm_cvtsi32_si128((int)remainder), b = LOAD_16(data + 16);
    __m128i c = LOAD_16(data + 32), d = LOAD_16(data + 48);
    CARRY_FORWARD(16, over_64);
    return finish((__m128i[]){a, b, c, d}, data, size);
}

MEDIUM static uint32_t by_medium_vectors(uint32_t remainder, const uint8_t *data, size_t size,
                                         Scatter *copy) {
    __m256i a = LOAD_32(data) ^ _mm256_setr_epi32((int)remainder, 0, 0, 0, 0, 0, 0, 0);
    __m256i b = LOAD_32(data + 32), c = LOAD_32(data + 64), d = LOAD_32(data + 96);
    CARRY_FORWARD(32, over_128);
    __m128i quarters[4];
    _mm256_storeu_si256((__m256i *)quarters, c ^ carry_32(a, over_64));
    _mm256_storeu_si256((__m256i *)(quarters + 2), d ^ carry_32(b, over_64));
    return finish(quarters, data, size);
}

WIDE static uint32_t by_wide_vectors(uint32_t remainder, const uint8_t *data, size_t size,
                                     Scatter *copy) {
    __m512i a = LOAD_64(data) ^ _mm512_maskz_set1_epi32(1, (int)remainder), b = LOAD_64(data + 64);
    __m512i c = LOAD_64(data + 128), d = LOAD_64(data + 192);
    CARRY_FORWARD(64, over_256);
    b ^= carry_64(a, over_64), c ^= carry_64(b, over_64), d ^= carry_64(c, over_64);
    __m128i quarters[4];
    _mm512_storeu_si512(quarters, d);
    return finish(quarters, data, size);
}
#endif

static void prepare(void) {
    for (int zeros = 0; zeros < 8; zeros++)
        for (uint32_t byte = 0; byte < 256; byte++)
            tables[zeros][byte] = times_x_to(8 * (zeros + 1), byte);
#if defined(__x86_64__)
    over_16 = factors_over(16), over_64 = factors_over(64);
    over_128 = factors_over(128), over_256 = factors_over(256);
    if (__builtin_cpu_supports("pclmul")) widest = 128;
    if (widest && __builtin_cpu_supports("vpclmulqdq") && __builtin_cpu_supports("avx2"))
        widest = __builtin_cpu_supports("avx512f") ? 512 : 256;
#endif
}

static uint32_t update(int bits, uint32_t crc, const void *data, size_t size, Scatter *copy) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, prepare);
#if defined(__x86_64__)
    if (bits > widest) bits = widest;
    if (bits >= 512 && size >= 256) return ~by_wide_vectors(~crc, data, size, copy);
    if (bits >= 256 && size >= 128) return ~by_medium_vectors(~crc, data, size, copy);
    if (bits >= 128 && size >= 64) return ~by_narrow_vectors(~crc, data, size, copy);
#endif
    return ~by_tables(~crc, data, size);
}

uint32_t crc32_update(int bits, uint32_t crc, const void *data, size_t size) {
    Scatter finished = {.from = (const uint8_t *)data + size};
    return update(bits, crc, data, size, &finished);
}

uint32_t crc32_scatter(int bits, uint32_t crc, const void *data, const struct iovec *runs,
                       size_t count) {
    Scatter copy = {data, runs, runs + count, 0};
    size_t size = 0;
    for (size_t run = 0; run < count; run++) size += runs[run].iov_len;
    crc = update(bits, crc, data, size, &copy);
    copy_rest(&copy);
    return crc;
}

void crc32_fence(void) {
#if defined(__x86_64__)
    _mm_sfence();
#endif
}
