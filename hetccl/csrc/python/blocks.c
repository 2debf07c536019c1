/* The Python binding for the KV store's reads, writes and checksums. */
#include "binding.h"

#include "../block_io.h"
#include "../crc32.h"

FUNCTION(block_io) {
    BlockIo io;
    int writes, threads;
    PARSE("piO&nO&nO&LLO&O&O&n", &writes, &threads, as_address, &io.files, &io.file_count,
          as_address, &io.pieces, &io.piece_count, as_address, &io.pages, &io.page_tokens,
          &io.block_tokens, as_address, &io.offsets, as_address, &io.checksums, as_address,
          &io.headers, &io.header_bytes);
    io.writes = writes;
    WITHOUT_GIL(block_io_run(&io, threads));
    Py_RETURN_NONE;
}

FUNCTION(crc32) {
    unsigned int crc;
    void *data;
    Py_ssize_t size;
    int bits = CRC32_WIDEST;
    PARSE("IO&n|i", &crc, as_address, &data, &size, &bits);
    WITHOUT_GIL(crc = crc32_update(bits, crc, data, size));
    return PyLong_FromUnsignedLong(crc);
}

PyMethodDef block_functions[] = {METHOD(block_io), METHOD(crc32), {NULL, NULL, 0, NULL}};
