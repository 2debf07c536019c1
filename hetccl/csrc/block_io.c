#include "block_io.h"

#include <errno.h>
#include <fcntl.h>
#include <stdalign.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include "crc32.h"
#include "system.h"

/* One system call moves a batch between a file and a buffer, which is small enough to stay in the
 * second-level cache. The kernel could reach the pages itself, but it copies short runs slowly, and
 * the checksum would then need a pass of its own. */
enum { BATCH_BYTES = 256 << 10, BATCH_RUNS = 2048, ENDED_EARLY = -1 };

/* Runs of memory that are consecutive in a file from `offset` on, with the checksum of each. */
typedef struct {
    alignas(64) char buffer[BATCH_BYTES];
    int fd, count, error;
    bool writes;
    int64_t offset, bytes;
    struct iovec runs[BATCH_RUNS];
    uint32_t *checksums[BATCH_RUNS];
} Batch;

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

/* Returns 0, an errno or ENDED_EARLY. */
static int transfer(int fd, bool writes, char *data, int64_t bytes, int64_t offset) {
    while (bytes) {
        ssize_t moved = writes ? pwrite(fd, data, bytes, offset) : pread(fd, data, bytes, offset);
        if (moved < 0 && errno == EINTR) continue;
        if (moved <= 0) return moved ? errno : ENDED_EARLY;
        data += moved, bytes -= moved, offset += moved;
    }
    return 0;
}

/* Copies between the buffer and the runs, and continues the checksum of each piece. */
static void copy_runs(Batch *batch) {
    char *end = batch->buffer;
    for (int first = 0, stop = 0; first < batch->count; first = stop) {
        uint32_t *crc = batch->checksums[first];
        char *start = end;
        for (; stop < batch->count && batch->checksums[stop] == crc; stop++) {
            if (batch->writes) memcpy(end, batch->runs[stop].iov_base, batch->runs[stop].iov_len);
            end += batch->runs[stop].iov_len;
        }
        *crc = batch->writes
                   ? crc32_update(CRC32_WIDEST, *crc, start, end - start)
                   : crc32_scatter(CRC32_WIDEST, *crc, start, batch->runs + first, stop - first);
    }
}

static void flush(Batch *batch) {
    if (!batch->error) {
        if (batch->writes) copy_runs(batch);
        batch->error =
            transfer(batch->fd, batch->writes, batch->buffer, batch->bytes, batch->offset);
        if (!batch->writes && !batch->error) copy_runs(batch);
    }
    batch->offset += batch->bytes;
    batch->count = batch->bytes = 0;
}

static void add(Batch *batch, char *address, int64_t bytes, uint32_t *checksum) {
    while (bytes) {
        int64_t taken = least(bytes, BATCH_BYTES - batch->bytes);
        batch->runs[batch->count] = (struct iovec){address, taken};
        batch->checksums[batch->count++] = checksum;
        batch->bytes += taken, address += taken, bytes -= taken;
        if (batch->bytes == BATCH_BYTES || batch->count == BATCH_RUNS) flush(batch);
    }
}

static void add_piece(Batch *batch, const BlockIo *io, const PagedPiece *piece, int64_t token,
                      uint32_t *checksum) {
    const int64_t *page = &io->pages[token / io->page_tokens];
    int64_t place = token % io->page_tokens, stride = piece->token_stride;
    for (int64_t left = io->block_tokens; left; page++, place = 0) {
        int64_t tokens = least(io->page_tokens - place, left);
        char *first = (char *)(intptr_t)(piece->address + *page * piece->page_stride);
        if (stride == piece->token_bytes)
            add(batch, first + place * stride, tokens * stride, checksum);
        else
            for (int64_t at = place; at < place + tokens; at++)
                add(batch, first + at * stride, piece->token_bytes, checksum);
        left -= tokens;
    }
}

/* The pieces of one file that one thread moves. */
typedef struct {
    size_t file, first_piece, stop_piece;
} Share;

static int move_pieces(Batch *batch, const BlockIo *io, Share share, int fd) {
    batch->fd = fd, batch->writes = io->writes;
    batch->offset = batch->bytes = batch->count = batch->error = 0;
    if (!share.first_piece && io->header_bytes) {
        char *header = (char *)io->headers + share.file * io->header_bytes;
        batch->error = transfer(fd, false, header, io->header_bytes, 0);
    }
    for (size_t piece = share.first_piece; piece < share.stop_piece && !batch->error; piece++) {
        size_t entry = share.file * io->piece_count + piece;
        if (io->offsets[entry] != batch->offset + batch->bytes) {
            flush(batch);
            batch->offset = io->offsets[entry];
        }
        add_piece(batch, io, &io->pieces[piece], io->files[share.file].first_token,
                  &io->checksums[entry]);
    }
    flush(batch);
    return batch->error;
}

/* Notes a file's size, and marks the file as used. */
static int visit(BlockFile *file, int fd) {
    struct stat found;
    if (fstat(fd, &found)) return errno;
    file->size = found.st_size;
    /* This fails in a store that is read-only or another user's, which can still be read. */
    struct timespec used = {file->used_ns / 1000000000, file->used_ns % 1000000000};
    if (file->used_ns) futimens(fd, (struct timespec[]){used, used});
    return 0;
}

static int move_share(Batch *batch, const BlockIo *io, Share share) {
    BlockFile *file = &io->files[share.file];
    if (file->fd >= 0) return move_pieces(batch, io, share, (int)file->fd);
    /* Without O_NONBLOCK, a named pipe in a block's place would stop this thread for ever. */
    int fd = open((const char *)(intptr_t)file->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0) return errno;
    int error = share.first_piece ? 0 : visit(file, fd);
    if (!error) error = move_pieces(batch, io, share, fd);
    close(fd);
    return error;
}

typedef struct {
    const BlockIo *io;
    size_t threads, shares_a_file;
    _Atomic size_t next;
} Progress;

static void *move_shares(void *shared) {
    Progress *progress = shared;
    const BlockIo *io = progress->io;
    size_t threads = progress->threads, each = progress->shares_a_file, pieces = io->piece_count;
    size_t count = io->file_count * each, rounds = (count + threads - 1) / threads;
    Batch *batch = aligned_alloc(alignof(Batch), sizeof(Batch));
    for (size_t turn; (turn = progress->next++) < rounds * threads;) {
        /* Threads work on blocks that are far apart. Neighbouring blocks can share a huge page of
         * new memory, and the kernel would clear a page for each thread that faults on it. */
        size_t index = turn % threads * rounds + turn / threads, nth = index % each;
        if (index >= count) continue;
        Share share = {index / each, nth * pieces / each, (nth + 1) * pieces / each};
        int error = batch ? move_share(batch, io, share) : ENOMEM;
        if (error) io->files[share.file].error = error;
    }
    crc32_fence();
    free(batch);
    return NULL;
}

/* These threads wait for storage, so they are not the pool's, which collectives need. */
void block_io_run(const BlockIo *io, int threads) {
    if (!io->file_count || !io->piece_count) return;
    threads = threads < 1 ? 1 : least(threads, MOST_IO_THREADS);
    /* If files are few, threads divide each. That would not speed up writes, which lock a file. */
    size_t each = io->writes ? 1 : least((threads - 1) / io->file_count + 1, io->piece_count);
    Progress progress = {io, least(threads, io->file_count * each), each, 0};
    pthread_t helpers[MOST_IO_THREADS];
    size_t started = 0;
    while (started + 1 < progress.threads &&
           !start_thread(&helpers[started], "hetccl-store", move_shares, &progress))
        started++;
    move_shares(&progress);
    while (started) pthread_join(helpers[--started], NULL);
}
