/* Moves KV between block files and paged host memory, and checksums it on the way.
 *
 * A piece is one head of one layer, for all of a block's tokens. It is contiguous in its file.
 * hetccl/kv/storage/block_io.py lays out the same structures. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { MOST_IO_THREADS = 8 };

/* Where a piece's tokens lie in memory. Strides are in bytes. */
typedef struct {
    int64_t address, page_stride, token_stride, token_bytes;
} PagedPiece;

typedef struct {
    int64_t fd;          /* or -1, to open the file at `path` for reading */
    int64_t path;        /* the address of a string */
    int64_t first_token; /* where the block begins, counted through the block table */
    int64_t used_ns;     /* unless 0, this becomes the file's modification time when it is read */
    int64_t size;        /* out: the size of a file that was opened here */
    /* This starts as 0. A failure makes it an errno, or -1 if the file ended early. */
    _Atomic int64_t error;
} BlockFile;

typedef struct {
    bool writes;
    BlockFile *files;
    const PagedPiece *pieces;
    size_t file_count, piece_count;
    const int64_t *pages; /* the block table */
    int64_t page_tokens, block_tokens;
    const int64_t *offsets; /* [file][piece] */
    uint32_t *checksums;    /* [file][piece]: each CRC-32's seed, and then its value */
    uint8_t *headers;       /* [file][header_bytes]: gets the first bytes of each file */
    size_t header_bytes;
} BlockIo;

/* Moves every piece of every file, on this thread and up to `threads - 1` more. */
void block_io_run(const BlockIo *io, int threads);
