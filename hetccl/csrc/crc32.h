/* zlib's CRC-32, at the speed of the cache where the processor multiplies without carries. */
#pragma once
#include <stddef.h>
#include <stdint.h>
#include <sys/uio.h>

/* These functions use vectors of at most `bits` bits, so that tests can reach every method. */
enum { CRC32_WIDEST = 512 };

/* Continues the checksum `crc` over more bytes, as zlib's crc32() does. */
uint32_t crc32_update(int bits, uint32_t crc, const void *data, size_t size);

/* Copies `data` into `runs`, one after another, and continues the checksum `crc` over those bytes.
 * The checksum is computed while the stores wait for memory, so it takes almost no extra time. */
uint32_t crc32_scatter(int bits, uint32_t crc, const void *data, const struct iovec *runs,
                       size_t count);

/* Makes this thread's copies visible to any thread that sees a later store by this thread. */
void crc32_fence(void);
