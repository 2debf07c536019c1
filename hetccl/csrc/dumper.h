/* The dumper has a process's dumps written on request, without needing the GIL.
 *
 * Its thread looks for requests from outside, and takes those of sigterm.c. It passes each on to a
 * Python thread, which writes full dumps. If that thread cannot run, the dumper itself writes
 * *partial* dumps, with what the core knows. hetccl/fault/dumps.py has the format. */
#pragma once
#include "system.h"

/* One job's dump. The dumper keeps the strings, which must come from malloc. */
typedef struct DumpFile {
    struct DumpFile *next;
    char *job;     /* as in the job's guards */
    char *path;    /* of the partial dump */
    char *draft;   /* where that is written before it is renamed */
    char *request; /* the file whose every change is a request */
    char *heading; /* the first members of the dump's JSON object */
    uint64_t last_request;
} DumpFile;

/* Starts the dumper's thread if need be. Returns 0, or else an errno and leaves `file` out. */
int dumper_add(DumpFile *file);
void dumper_remove(const char *job);
void dump_file_free(DumpFile *file);
bool dumper_has_files(void);
void dumper_forget_all(void);

/* Asks for dumps, and waits up to `ns` until they are written. A signal handler may call this. */
void dumper_request(int64_t ns);

/* For the Python thread: waits for a request after number `last`, and returns its number. */
uint32_t dumper_await(uint32_t last);
void dumper_answer(uint32_t number);

/* Whether the process has been sent SIGTERM. */
extern atomic_bool is_terminated;
