#include "table.h"

#include <string.h>

/* A block of threads takes this many bytes at a time. */
enum { TILE_BYTES = 8 << 10 };
/* A few blocks keep enough loads in flight to fill PCIe. More would only delay the caller's
 * kernels. */
enum { MOST_BLOCKS = 1024, MOST_BLOCKS_FOR_THE_HOST = 32 };
/* An entry's count has 32 bits. */
enum { MOST_ELEMENTS = 1 << 30 };
/* One block does a section of up to this many folds and bytes sooner than another launch would. */
enum { MOST_FOLDS_FOR_A_BLOCK = 64, MOST_BYTES_FOR_A_BLOCK = 64 << 10 };

void table_init(TableWriter *writer, Stream *stream, const NativeCall *launch, uint32_t format,
                uint32_t op) {
    writer->stream = stream;
    writer->launch = launch;
    writer->table = (Table){.format = format, .op = op};
    writer->front_words = writer->operand_words = writer->section_count = 0;
    writer->is_open = false;
}

static bool needs_a_grid(const Section *section) {
    return section->kind == FOLDS &&
           (section->entries > MOST_FOLDS_FOR_A_BLOCK || section->total > MOST_BYTES_FOR_A_BLOCK);
}

static void launch_sections(TableWriter *writer, const Section *first, const Section *end) {
    Table *table = &writer->table;
    const void *parameters[] = {table};
    uint64_t columns = 1, rows = 1;
    bool has[STORES + 1] = {false};
    for (const Section *section = first; section < end; section++) has[section->kind] = true;
    if (first + 1 == end && has[FOLDS]) {
        int64_t most = first->touches_host ? MOST_BLOCKS_FOR_THE_HOST : MOST_BLOCKS;
        int64_t each = (most + first->entries - 1) / first->entries;
        int64_t tiles = (first->longest + TILE_BYTES - 1) / TILE_BYTES;
        columns = (uint64_t)(tiles < each ? tiles : each);
        rows = first->entries;
    }
    /* One warp that waits leaves its multiprocessor to other kernels. */
    uint64_t threads = has[WAITS] && !has[FOLDS] ? WAITING_THREADS : FOLDING_THREADS;
    table->first = first->index;
    table->end = (uint32_t)(table->words[end[-1].index] >> 32);
    /* After a launch that failed, a hand-over would announce data that is not there. */
    if (!writer->stream->failed)
        native_call(writer->stream, writer->launch,
                    (uint64_t[]){columns, rows, (uintptr_t)parameters, threads});
}

/* Moves the operands from the table's end to just after its sections, since a kernel reads the
 * words of its parameter sooner if they lie together. */
static void close_gap(TableWriter *writer) {
    uint64_t *words = writer->table.words;
    uint64_t gap = TABLE_WORDS - writer->operand_words - writer->front_words;
    memmove(words + writer->front_words, words + writer->front_words + gap,
            writer->operand_words * sizeof *words);
    for (const Section *each = writer->sections; each < writer->sections + writer->section_count;
         each++)
        for (uint32_t entry = 1; each->kind == FOLDS && entry <= each->entries; entry++)
            words[each->index + entry] -= gap << 32;
}

void table_launch(TableWriter *writer) {
    close_gap(writer);
    const Section *last = writer->sections + writer->section_count;
    for (const Section *first = writer->sections, *end; first < last; first = end) {
        for (end = first + 1; end < last && !needs_a_grid(first) && !needs_a_grid(end);) end++;
        launch_sections(writer, first, end);
    }
    writer->front_words = writer->operand_words = writer->section_count = 0;
    writer->is_open = false;
}

/* Makes room for an entry of `words` at the front of the table, and `operand_words` at its end. */
static inline uint64_t *new_entry(TableWriter *writer, SectionKind kind, size_t words,
                                  size_t operand_words) {
    if (writer->is_open && writer->sections[writer->section_count - 1].kind != kind)
        table_end_section(writer);
    size_t used = writer->front_words + writer->operand_words;
    if (used + !writer->is_open + words + operand_words > TABLE_WORDS) table_launch(writer);
    if (!writer->is_open)
        writer->sections[writer->section_count++] =
            (Section){.kind = kind, .index = (uint32_t)writer->front_words++};
    writer->is_open = true;
    Section *section = &writer->sections[writer->section_count - 1];
    writer->front_words += words;
    writer->operand_words += operand_words;
    writer->table.words[section->index] =
        kind | (uint64_t)++section->entries << 16 | (uint64_t)writer->front_words << 32;
    return &writer->table.words[writer->front_words - words];
}

#define ADD_ENTRY(kind, ...)                                                       \
    do {                                                                           \
        uint64_t words[] = {__VA_ARGS__};                                          \
        memcpy(new_entry(writer, kind, sizeof words / 8, 0), words, sizeof words); \
    } while (0)

static inline void add_fold(TableWriter *writer, const TableOperand *operands, int sources,
                            int total, int64_t count, int64_t itemsize, bool touches_host) {
    for (int64_t done = 0; done < count; done += MOST_ELEMENTS) {
        int64_t piece = count - done < MOST_ELEMENTS ? count - done : MOST_ELEMENTS;
        uint64_t *entry = new_entry(writer, FOLDS, 1, (size_t)(sources ? 2 * total : total));
        uint64_t first = TABLE_WORDS - writer->operand_words, *words = writer->table.words + first;
        bool is_plain = true;
        for (int i = 0; i < total; i++) {
            const TableOperand *operand = &operands[i];
            words[i] = operand->address + (uint64_t)(done * (operand->is_halved ? 2 : itemsize));
            is_plain &= !(words[i] % 16 || operand->is_halved);
            if (!sources) continue;
            uint32_t factor;
            memcpy(&factor, &operand->factor, sizeof factor);
            words[total + i] = factor | (uint64_t)operand->is_halved << 32;
        }
        *entry = (uint64_t)piece | first << 32 | (uint64_t)is_plain << 47 |
                 (uint64_t)sources << 48 | (uint64_t)total << 56;
        Section *section = &writer->sections[writer->section_count - 1];
        section->touches_host |= touches_host;
        section->total += piece * itemsize;
        if (piece * itemsize > section->longest) section->longest = piece * itemsize;
    }
}

void table_add_fold(TableWriter *writer, const TableOperand *operands, int sources, int total,
                    int64_t count, int64_t itemsize, bool touches_host) {
    add_fold(writer, operands, sources, total, count, itemsize, touches_host);
}

void table_add_copy(TableWriter *writer, uint64_t source, uint64_t target, int64_t bytes,
                    bool touches_host) {
    add_fold(writer, (TableOperand[]){{.address = source}, {.address = target}}, 0, 2, bytes, 1,
             touches_host);
}

void table_add_wait(TableWriter *writer, uint64_t counter, uint64_t target, bool remembers) {
    ADD_ENTRY(WAITS, counter, target | (uint64_t)remembers << 32);
}

void table_add_hand_over(TableWriter *writer, uint64_t counter, uint64_t value, bool publishes,
                         uint64_t descriptor, uint64_t header, uint64_t length) {
    ADD_ENTRY(HAND_OVERS, counter, value | (uint64_t)publishes << 32, descriptor, header, length);
}

void table_add_finish(TableWriter *writer, uint64_t finished, uint64_t number) {
    ADD_ENTRY(FINISH, finished, number);
}

void table_add_store(TableWriter *writer, uint64_t address, uint64_t value) {
    ADD_ENTRY(STORES, address, value);
}
