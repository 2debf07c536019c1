#include "bypass.h"

#include <stdint.h>
#include <string.h>

/* A run shorter than LONG_BYTES fits in the cache, where its reader will find it quickest. */
enum { LINE = 64, AHEAD = 2048, LONG_BYTES = 4 << 20 };

#if defined(__x86_64__)
#include <emmintrin.h>

bool bypass_pays(size_t bytes) { return bytes >= LONG_BYTES; }

static void write_lines(char *out, const char *in, size_t lines) {
    for (; lines; lines--, out += LINE, in += LINE) {
        __builtin_prefetch((void *)((uintptr_t)in + AHEAD));
        for (size_t at = 0; at < LINE; at += sizeof(__m128i))
            _mm_stream_si128((__m128i *)(out + at), _mm_loadu_si128((const __m128i *)(in + at)));
    }
    /* Without the fence, the store that publishes the slot could overtake the streaming stores. */
    _mm_sfence();
}
#else
bool bypass_pays(size_t bytes) { return false; }

static void write_lines(char *out, const char *in, size_t lines) { memcpy(out, in, lines * LINE); }
#endif

void bypass_copy(char *out, const char *in, size_t bytes) {
    size_t head = -(uintptr_t)out % LINE;
    if (head > bytes) head = bytes;
    size_t tail = (bytes - head) % LINE;
    memcpy(out, in, head);
    write_lines(out + head, in + head, (bytes - head) / LINE);
    memcpy(out + bytes - tail, in + bytes - tail, tail);
}
