/* A table is the one parameter of the kernel hetccl_steps, in backends/stage.cu.
 *
 * It has *sections*, which the kernel carries out in turn. A section's entries are all of one kind,
 * and run at the same time. Its first word has the kind, the number of entries << 16, and the index
 * of the next section << 32. Entries are added one by one. A table that is full is launched, and
 * then filled again. */
#pragma once
#include <stddef.h>

#include "channel.h"
#include "native_call.h"

/* A table, with the 256 bytes that HIP adds, fills the 4 KiB that a kernel's parameters may take.
 */
enum { TABLE_WORDS = 475, MOST_TABLE_OPERANDS = 200 };
/* The threads of a block that folds, and of one that only waits. */
enum { FOLDING_THREADS = 512, WAITING_THREADS = 32 };

typedef enum { FOLDS, WAITS, HAND_OVERS, FINISH, STORES } SectionKind;

/* A graph's tables are fixed, but each replay has new numbers for its calls and messages. So they
 * count from *bases*, which are words of device memory that the host sets before each replay.
 *
 * PROGRESS counts the replay's calls that have passed their FINISH, from FIRST_PROGRESS, which new
 * memory is unlikely to hold. The next two are the number of the call before the replay, and what
 * that adds to a stamp. Each channel then has two words: its slots' size << 32 plus the number of
 * its first message in this replay, and a value that the peer's `drained` is known to have reached.
 */
enum { PROGRESS, CALL_NUMBER, STAMP, FIRST_CHANNEL_BASE, MOST_BASES = 1 << 13 };
enum { FIRST_PROGRESS = 0x5EC0DE00 };

/* Marks a number as counted from a base, or the address of a ring's first slot or descriptor as
 * standing for that of a `message`, which is so counted. A `base` of 0 changes nothing. */
static inline uint64_t relative(uint64_t word, uint32_t base, uint32_t message) {
    return base ? word | (uint64_t)base << 50 | (uint64_t)(message % RING_SLOTS) << 48 : word;
}

typedef struct {
    uint32_t format, op; /* of the folds that reduce */
    uint32_t first, end; /* the indices of the first section, and of the word after the last */
    /* In a graph: what PROGRESS must be, the bases, and a word to set if PROGRESS is not that. */
    uint32_t progress, unused;
    uint64_t bases, alarm;
    uint64_t words[TABLE_WORDS];
} Table;

/* One operand of a fold, as the device addresses it. */
typedef struct {
    uint64_t address;
    float factor; /* what a source is multiplied by */
    bool is_halved;
} TableOperand;

typedef struct {
    SectionKind kind;
    uint32_t index, entries;
    bool touches_host;
    int64_t longest, total; /* the bytes of its longest fold, and of all */
} Section;

typedef struct {
    Stream *stream;
    /* Takes the grid's width and height, the list of parameters, and the threads in a block. */
    const NativeCall *launch;
    Table table;
    size_t front_words, operand_words; /* taken at the two ends of the table */
    size_t section_count;
    bool is_open; /* whether the last section may take more entries */
    Section sections[TABLE_WORDS / 2];
} TableWriter;

void table_init(TableWriter *writer, Stream *stream, const NativeCall *launch, uint32_t format,
                uint32_t op);

/* Adds a fold of `count` elements. With no `sources` it copies the first operand to the others. */
void table_add_fold(TableWriter *writer, const TableOperand *operands, int sources, int total,
                    int64_t count, int64_t itemsize, bool touches_host);
void table_add_copy(TableWriter *writer, uint64_t source, uint64_t target, int64_t bytes,
                    bool touches_host);
/* Adds a wait until a counter has reached `target`. If the counter is a channel's `drained`, and
 * `target` is relative, the wait `remembers` what it has read. */
void table_add_wait(TableWriter *writer, uint64_t counter, uint64_t target, bool remembers);
/* Adds the setting of a counter. If it `publishes`, all earlier writes reach the host and the peers
 * first. If `descriptor` is not 0, `header` is written there before that. If `length` is not 0, the
 * header's low half is replaced by the word at that address. */
void table_add_hand_over(TableWriter *writer, uint64_t counter, uint64_t value, bool publishes,
                         uint64_t descriptor, uint64_t header, uint64_t length);
/* Adds the end of a call, which writes its number to `finished`. */
void table_add_finish(TableWriter *writer, uint64_t finished, uint64_t number);
void table_add_store(TableWriter *writer, uint64_t address, uint64_t value);

/* Has later entries run after those so far. */
static inline void table_end_section(TableWriter *writer) { writer->is_open = false; }
/* Launches the entries that have been added, if there are any. */
void table_launch(TableWriter *writer);
