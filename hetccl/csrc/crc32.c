#include "crc32.h"

#include <pthread.h>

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

#if defined(__x86_64__)
#include <immintrin.h>

/* A message keeps its remainder if 16 of its bytes are cleared, multiplied by x^(8 * n), and added
 * to the bytes that lie n further on. Carrying bytes forward like this shortens the message to 16
 * bytes and a tail, which the tables finish. Four vectors are carried at once, to hide the
 * multiplier's latency. These are the factors for each n. */
static __m128i over_16, over_64, over_256;
static int widest;

#define NARROW __attribute__((target("pclmul")))
#define WIDE __attribute__((target("pclmul,avx512f,vpclmulqdq")))
#define LOAD_16(at) _mm_loadu_si128((const __m128i *)(at))

static __m128i factors_over(int bytes) {
    return _mm_set_epi64x((int64_t)times_x_to(8 * bytes - 32, ONE) << 1,
                          (int64_t)times_x_to(8 * bytes + 32, ONE) << 1);
}

NARROW static inline __m128i carry_16(__m128i bytes, __m128i factors) {
    return _mm_clmulepi64_si128(bytes, factors, 0x00) ^ _mm_clmulepi64_si128(bytes, factors, 0x11);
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

NARROW static uint32_t by_narrow_vectors(uint32_t remainder, const uint8_t *data, size_t size) {
    __m128i carried[4];
    for (int i = 0; i < 4; i++) carried[i] = LOAD_16(data + 16 * i);
    carried[0] ^= _mm_cvtsi32_si128((int)remainder);
    return finish(carried, data + 64, size - 64);
}

WIDE static uint32_t by_wide_vectors(uint32_t remainder, const uint8_t *data, size_t size) {
    __m512i carried[4];
    for (int i = 0; i < 4; i++) carried[i] = _mm512_loadu_si512(data + 64 * i);
    carried[0] ^= _mm512_maskz_set1_epi32(1, (int)remainder);
    for (data += 256, size -= 256; size >= 256; data += 256, size -= 256)
        for (int i = 0; i < 4; i++)
            carried[i] = carry_64(carried[i], over_256) ^ _mm512_loadu_si512(data + 64 * i);
    __m512i last = carried[0];
    for (int i = 1; i < 4; i++) last = carry_64(last, over_64) ^ carried[i];
    __m128i quarters[4];
    _mm512_storeu_si512(quarters, last);
    return finish(quarters, data, size);
}
#endif

static void prepare(void) {
    for (int zeros = 0; zeros < 8; zeros++)
        for (uint32_t byte = 0; byte < 256; byte++)
            tables[zeros][byte] = times_x_to(8 * (zeros + 1), byte);
#if defined(__x86_64__)
    over_16 = factors_over(16), over_64 = factors_over(64), over_256 = factors_over(256);
    if (__builtin_cpu_supports("pclmul"))
        widest =
            __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("vpclmulqdq") ? 512 : 128;
#endif
}

uint32_t crc32_update_within(int bits, uint32_t crc, const void *data, size_t size) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, prepare);
#if defined(__x86_64__)
    if (bits > widest) bits = widest;
    if (bits >= 512 && size >= 256) return ~by_wide_vectors(~crc, data, size);
    if (bits >= 128 && size >= 64) return ~by_narrow_vectors(~crc, data, size);
#endif
    return ~by_tables(~crc, data, size);
}

uint32_t crc32_update(uint32_t crc, const void *data, size_t size) {
    return crc32_update_within(512, crc, data, size);
}
