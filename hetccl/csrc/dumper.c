#include "dumper.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "guard.h"

/* The folder may be on a file server that thousands of ranks share. */
#define LOOK_NS (500 * MILLISECOND)
#define PYTHON_NS (1000 * MILLISECOND)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static DumpFile *files;
static atomic_int file_count;
static bool is_running;
/* The numbers of the last request: made, passed to Python, answered by Python, and carried out. */
static Word requested, passed, answered, done;
atomic_bool is_terminated;

static bool await_word(Word *word, uint32_t target, int64_t ns) {
    for (int64_t deadline = now_ns() + ns;;) {
        uint32_t seen = *word;
        int64_t left = deadline - now_ns();
        if (reached(seen, target) || left <= 0) return reached(seen, target);
        word_sleep(word, seen, left);
    }
}

static void set_word(Word *word, uint32_t value) {
    *word = value;
    word_wake(word);
}

/* A hash of the request file's text, or 0 if it has none. To open the file, unlike to stat it,
 * makes an NFS client ask its server. */
static uint64_t read_request(const char *path) {
    unsigned char text[64];
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0) return 0;
    ssize_t length = read(fd, text, sizeof text);
    close(fd);
    uint64_t hash = 0;
    for (ssize_t i = 0; i < length; i++) hash = hash * 257 + text[i] + 1;
    return hash;
}

static bool has_new_request(void) {
    bool is_new = false;
    pthread_mutex_lock(&lock);
    for (DumpFile *file = files; file; file = file->next) {
        uint64_t request = read_request(file->request);
        is_new |= request && request != file->last_request;
        if (request) file->last_request = request;
    }
    pthread_mutex_unlock(&lock);
    return is_new;
}

/* Numbers are printed as integers, since the program's locale may have a decimal comma. */
static void print_time(FILE *out, const char *name, int64_t ns) {
    if (ns) fprintf(out, ",\"%s\":%" PRId64, name, ns / MICROSECOND);
}

typedef struct {
    FILE *out;
    const char *job;
    int groups;
} Draft;

static void print_group(Guard *guard, void *context) {
    Draft *draft = context;
    if (!guard->job || strcmp(guard->job, draft->job)) return;
    FILE *out = draft->out;
    CallLog *log = guard->log;
    int64_t last = log ? log->calls : 0, first = last < LOGGED_CALLS ? 1 : last - LOGGED_CALLS + 1;
    fprintf(out, "%s{%s,\"calls\":[", draft->groups++ ? "," : "", guard->heading);
    for (int64_t number = first; number <= last; number++) {
        CallTimes *times = call_log_find(log, (uint32_t)number);
        fprintf(out, "%s{\"number\":%" PRId64 ",\"call\":null", number > first ? "," : "", number);
        if (times) {
            print_time(out, "made", times->made);
            print_time(out, "reached", call_log_reached_at(log, (uint32_t)number));
            print_time(out, "ended", times->ended);
        }
        fputc('}', out);
    }
    uint32_t oldest = guard_oldest_call(guard);
    int32_t unfinished = (int32_t)((uint32_t)last + 1 - oldest);
    fprintf(out, "],\"transfers\":[],\"failure\":null,\"stream_is_behind\":%s,\"waiting_in\":",
            call_log_is_unreached(log, oldest) ? "true" : "false");
    if (unfinished > 0)
        fprintf(out, "%" PRId64 "}", last + 1 - unfinished);
    else
        fputs("null}", out);
}

/* The text is made in memory first, since a slow disk must not hold the watchdog up. */
static bool write_partial(const DumpFile *file) {
    char *text = NULL;
    size_t length = 0;
    Draft draft = {open_memstream(&text, &length), file->job, 0};
    if (!draft.out) return false;
    struct timespec wall;
    clock_gettime(CLOCK_REALTIME, &wall);
    fprintf(draft.out, "{%s,\"time\":%lld.%09ld,\"partial\":true,\"terminated\":%s", file->heading,
            (long long)wall.tv_sec, wall.tv_nsec, is_terminated ? "true" : "false");
    print_time(draft.out, "clock", now_ns());
    fputs(",\"groups\":[", draft.out);
    guard_visit_all(print_group, &draft);
    fputs("]}", draft.out);
    FILE *out = fclose(draft.out) ? NULL : fopen(file->draft, "we");
    bool is_written = out && fwrite(text, 1, length, out) == length;
    if (out && fclose(out)) is_written = false;
    free(text);
    return is_written && !rename(file->draft, file->path);
}

static void *serve(void *unused) {
    for (;;) {
        if (!await_word(&requested, done + 1, LOOK_NS)) {
            if (!has_new_request()) continue;
            requested++;
        }
        uint32_t number = requested;
        set_word(&passed, number);
        if (!await_word(&answered, number, PYTHON_NS)) {
            pthread_mutex_lock(&lock);
            for (DumpFile *file = files; file; file = file->next)
                if (!write_partial(file))
                    dprintf(STDERR_FILENO, "hetccl: cannot write %s: %m\n", file->path);
            pthread_mutex_unlock(&lock);
        }
        set_word(&done, number);
    }
    return NULL;
}

int dumper_add(DumpFile *file) {
    /* A request that is older than the job was meant for another. */
    file->last_request = read_request(file->request);
    pthread_t thread;
    pthread_mutex_lock(&lock);
    int error = is_running ? 0 : start_thread(&thread, "hetccl-dumper", serve, NULL);
    if (!error) {
        if (!is_running) pthread_detach(thread);
        is_running = true;
        file->next = files;
        files = file;
        file_count++;
    }
    pthread_mutex_unlock(&lock);
    return error;
}

void dump_file_free(DumpFile *file) {
    char *strings[] = {file->job, file->path, file->draft, file->request, file->heading};
    for (size_t i = 0; i < sizeof strings / sizeof *strings; i++) free(strings[i]);
    free(file);
}

void dumper_remove(const char *job) {
    pthread_mutex_lock(&lock);
    DumpFile **entry = &files;
    while (*entry && strcmp((*entry)->job, job)) entry = &(*entry)->next;
    DumpFile *file = *entry;
    if (file) {
        *entry = file->next;
        file_count--;
        dump_file_free(file);
    }
    pthread_mutex_unlock(&lock);
}

bool dumper_has_files(void) { return file_count; }

/* For a forked child, which has none of its parent's threads or jobs. */
void dumper_forget_all(void) {
    pthread_mutex_init(&lock, NULL);
    files = NULL;
    file_count = 0;
    is_running = is_terminated = false;
    requested = passed = answered = done = 0;
}

void dumper_request(int64_t ns) {
    uint32_t number = ++requested;
    word_wake(&requested);
    await_word(&done, number, ns);
}

uint32_t dumper_await(uint32_t last) {
    while (!await_word(&passed, last + 1, 3600000 * MILLISECOND)) {
    }
    return passed;
}

void dumper_answer(uint32_t number) { set_word(&answered, number); }
