#include "block_io.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include "crc32.h"
#include "system.h"

/* One system call moves a batch. A batch is small enough to be still in the second-level cache
 * when it is checksummed. */
enum { BATCH_BYTES = 256 << 10, BATCH_RUNS = 1024, ENDED_EARLY = -1 };

/* Runs of memory that are consecutive in a file from `offset` on, with the checksum of each. */
typedef struct {
    int fd, count, error;
    bool writes;
    int64_t offset, bytes;
    struct iovec runs[BATCH_RUNS];
    uint32_t *checksums[BATCH_RUNS];
} Batch;

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

static void flush(Batch *batch) {
    for (int first = 0; first < batch->count && !batch->error;) {
        ssize_t moved = (batch->writes ? pwritev : preadv)(batch->fd, batch->runs + first,
                                                           batch->count - first, batch->offset);
        if (moved < 0 && errno == EINTR) continue;
        if (moved <= 0) batch->error = moved ? errno : ENDED_EARLY;
        while (moved > 0) {
            struct iovec *run = &batch->runs[first];
            int64_t bytes = least(moved, run->iov_len);
            uint32_t *checksum = batch->checksums[first];
            if (checksum) *checksum = crc32_update(*checksum, run->iov_base, bytes);
            run->iov_base = (char *)run->iov_base + bytes, run->iov_len -= bytes;
            moved -= bytes, batch->offset += bytes, first += !run->iov_len;
        }
    }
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
    bool is_dense = piece->token_stride == piece->token_bytes;
    for (int64_t end = token + io->block_tokens; token < end;) {
        int64_t place = token % io->page_tokens, page = io->pages[token / io->page_tokens];
        int64_t tokens = is_dense ? least(io->page_tokens - place, end - token) : 1;
        int64_t address = piece->address + page * piece->page_stride + place * piece->token_stride;
        add(batch, (char *)(intptr_t)address, tokens * piece->token_bytes, checksum);
        token += tokens;
    }
}

static int move_pieces(const BlockIo *io, size_t index, int fd) {
    Batch batch;
    batch.fd = fd, batch.writes = io->writes;
    batch.offset = batch.bytes = batch.count = batch.error = 0;
    if (io->header_bytes)
        add(&batch, (char *)io->headers + index * io->header_bytes, io->header_bytes, NULL);
    for (size_t piece = 0; piece < io->piece_count && !batch.error; piece++) {
        size_t entry = index * io->piece_count + piece;
        if (io->offsets[entry] != batch.offset + batch.bytes) {
            flush(&batch);
            batch.offset = io->offsets[entry];
        }
        add_piece(&batch, io, &io->pieces[piece], io->files[index].first_token,
                  &io->checksums[entry]);
    }
    flush(&batch);
    return batch.error;
}

static int move_file(const BlockIo *io, size_t index) {
    BlockFile *file = &io->files[index];
    if (file->fd >= 0) return move_pieces(io, index, (int)file->fd);
    /* Without O_NONBLOCK, a named pipe in a block's place would stop this thread for ever. */
    int fd = open((const char *)(intptr_t)file->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0) return errno;
    struct stat found;
    int error = fstat(fd, &found) ? errno : 0;
    if (!error) {
        file->size = found.st_size;
        /* This fails in a store that is read-only or another user's, which can still be read. */
        struct timespec used = {file->used_ns / 1000000000, file->used_ns % 1000000000};
        if (file->used_ns) futimens(fd, (struct timespec[]){used, used});
        error = move_pieces(io, index, fd);
    }
    close(fd);
    return error;
}

typedef struct {
    const BlockIo *io;
    _Atomic size_t next;
} Progress;

static void *move_files(void *shared) {
    Progress *progress = shared;
    const BlockIo *io = progress->io;
    for (size_t index; (index = progress->next++) < io->file_count;)
        io->files[index].error = move_file(io, index);
    return NULL;
}

/* These threads wait for storage, so they are not the pool's, which collectives need. */
void block_io_run(const BlockIo *io, int threads) {
    Progress progress = {io, 0};
    pthread_t helpers[MOST_IO_THREADS];
    int started = 0;
    while (started + 1 < least(threads, MOST_IO_THREADS) &&
           !start_thread(&helpers[started], "hetccl-store", move_files, &progress))
        started++;
    move_files(&progress);
    while (started) pthread_join(helpers[--started], NULL);
}
