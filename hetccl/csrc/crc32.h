/* zlib's CRC-32, at the speed of the cache where the processor multiplies without carries. */
#pragma once
#include <stddef.h>
#include <stdint.h>

/* Continues the checksum `crc` over more bytes, as zlib's crc32() does. */
uint32_t crc32_update(uint32_t crc, const void *data, size_t size);

/* The same, with vectors of at most `bits` bits, so that tests can reach every method. */
uint32_t crc32_update_within(int bits, uint32_t crc, const void *data, size_t size);
