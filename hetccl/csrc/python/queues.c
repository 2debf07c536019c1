/* Python bindings for enqueuing calls on a device's stream. */
#include "binding.h"

#include "../bypass.h"
#include "../pool.h"

FUNCTION(script_new) {
    Program *program;
    const char *actions, *calls, *uses, *launch = NULL;
    Py_ssize_t bytes;
    unsigned format = 0, op = 0;
    int may_spin = 0, suits_tables = 0;
    Script *script;
    PARSE("O&y#y#y#|z#IIpp", as_program, &program, &actions, &bytes, &calls, &bytes, &uses, &bytes,
          &launch, &bytes, &format, &op, &may_spin, &suits_tables);
    PyObject *capsule = create("Script", sizeof *script, args, &script);
    if (!capsule) return NULL;
    *script =
        (Script){program, (void *)actions, (void *)calls, (void *)uses, (void *)launch, format,
                 op,      may_spin,        suits_tables};
    return capsule;
}

/* The steps of the current batch that Python is to carry out; see queue_run in _core.pyi. */
typedef struct {
    Reentry reentry;
    uint64_t *words;
    size_t used, room;
    long long batches; /* how many have ended, counting those with nothing for Python */
    bool is_out_of_memory;
} Notes;

static bool note_step(void *context, size_t step, uint64_t bytes, const uint64_t *places,
                      size_t count) {
    Notes *notes = context;
    size_t end = notes->used + 2 + count;
    if (end > notes->room) {
        uint64_t *words = realloc(notes->words, 2 * end * sizeof *words);
        notes->is_out_of_memory = !words;
        if (!words) return false;
        notes->words = words;
        notes->room = 2 * end;
    }
    notes->words[notes->used] = step;
    notes->words[notes->used + 1] = bytes;
    memcpy(notes->words + notes->used + 2, places, count * sizeof *places);
    notes->used = end;
    return true;
}

static bool flush_steps(void *context, int64_t chunk) {
    Notes *notes = context;
    notes->batches++;
    if (!notes->used) return true;
    PyEval_RestoreThread(notes->reentry.thread);
    PyObject *result =
        PyObject_CallFunction(notes->reentry.function, "LLy#", notes->batches, (long long)chunk,
                              notes->words, notes->used * sizeof *notes->words);
    Py_XDECREF(result);
    notes->reentry.thread = PyEval_SaveThread();
    notes->used = 0;
    return result;
}

PyObject *stream_outcome(const Stream *stream, bool succeeded) {
    if (stream->failed)
        PyErr_Format(PyExc_RuntimeError, "%.32s returned error %d", stream->failed->name,
                     stream->status);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(succeeded);
}

static int as_capture(PyObject *object, Capture *out) {
    return object == Py_None ||
           PyArg_ParseTuple(object, "KKIO&O&", &out->bases, &out->alarm, &out->earlier_calls,
                            as_address, &out->channels, as_address, &out->opening);
}

FUNCTION(queue_run) {
    Script *script;
    Notes notes = {0};
    Reentry *reentry = &notes.reentry;
    Queue queue = {.note = note_step, .flush = flush_steps, .context = &notes};
    unsigned long long stream;
    unsigned number;
    int by_host;
    PyObject *addresses, *counts = Py_None;
    Capture capture = {0};
    PARSE("O&O&y#KpOIO!|OKO&", as_guard, &queue.guard, as_script, &script, &queue.signals,
          &(Py_ssize_t){0}, &stream, &by_host, &reentry->function, &number, &PyList_Type,
          &addresses, &counts, &queue.finished, as_capture, &capture);
    queue.capture = capture.bases ? &capture : NULL;
    queue.stream.handle = stream;
    queue.by_host = by_host;
    Task *task = task_new(script->program, number, addresses, counts);
    if (!task) return NULL;
    reentry->thread = PyEval_SaveThread();
    Interrupt interrupt = {signal_raised, reentry};
    bool succeeded = (!task->awaits_prelude || run_prelude(queue.guard, task, &interrupt)) &&
                     queue_run(&queue, script, task);
    PyEval_RestoreThread(reentry->thread);
    free(task);
    free(notes.words);
    return notes.is_out_of_memory ? PyErr_NoMemory() : stream_outcome(&queue.stream, succeeded);
}

static int as_half_kernel(PyObject *object, HalfKernel *out) {
    Py_ssize_t bytes;
    return PyArg_ParseTuple(object, "y#KKy#", &out->launch, &bytes, &out->blocks, &out->threads,
                            &out->parameter, &bytes);
}

FUNCTION(half_queue) {
    Script *script;
    Queue queue = {0};
    HalfKernel kernel;
    Capture capture = {0};
    unsigned number;
    int by_host, receives, overlaps;
    PyObject *addresses, *counts;
    PARSE("O&O&y#KpIO!O!KO&O&pp", as_guard, &queue.guard, as_script, &script, &queue.signals,
          &(Py_ssize_t){0}, &queue.stream.handle, &by_host, &number, &PyList_Type, &addresses,
          &PyTuple_Type, &counts, &queue.finished, as_capture, &capture, as_half_kernel, &kernel,
          &receives, &overlaps);
    queue.capture = capture.bases ? &capture : NULL;
    queue.by_host = by_host;
    Task *task = task_new(script->program, number, addresses, counts);
    if (!task) return NULL;
    size_t links = script->program->link_count;
    bool succeeded = false;
    if (!links || links > MOST_PORTS || task->flows[0].messages > RING_SLOTS)
        PyErr_SetString(PyExc_ValueError, "this all-to-all cannot be made in halves");
    else
        WITHOUT_GIL(succeeded = half_queue(&queue, script, task, &kernel, receives, overlaps));
    free(task);
    return stream_outcome(&queue.stream, succeeded);
}

FUNCTION(half_launch) {
    Stream stream = {0};
    HalfKernel kernel;
    PARSE("KO&", &stream.handle, as_half_kernel, &kernel);
    WITHOUT_GIL(half_launch(&stream, &kernel, NULL));
    return stream_outcome(&stream, true);
}

FUNCTION(queue_bases) {
    const NativeCall *launch;
    unsigned long long handle, bases;
    unsigned number;
    PyObject *listed;
    Guard *guard;
    const Opening *openings;
    Py_ssize_t bytes;
    PARSE("y#KKIO!O&y#", &launch, &(Py_ssize_t){0}, &handle, &bases, &number, &PyList_Type, &listed,
          as_guard, &guard, &openings, &bytes);
    Py_ssize_t count = PyList_Size(listed);
    Booking bookings[count + 1];
    for (Booking *each = bookings; each < bookings + count; each++)
        if (!PyArg_ParseTuple(PyList_GetItem(listed, each - bookings), "O&IIKKK", as_link,
                              &each->link, &each->sent, &each->received, &each->calls,
                              &each->bytes_sent, &each->bytes_received))
            return NULL;
    watch_replay(guard, number + 1, openings, (size_t)bytes / sizeof *openings);
    Stream stream = {.handle = handle};
    TableWriter writer;
    table_init(&writer, &stream, launch, 0, 0);
    WITHOUT_GIL(book_replay(&writer, bases, number, bookings, (size_t)count));
    return stream_outcome(&stream, true);
}

FUNCTION(queue_call) {
    const NativeCall *call;
    unsigned long long handle, address, value;
    PARSE("y#KKK", &call, &(Py_ssize_t){0}, &handle, &address, &value);
    Stream stream = {.handle = handle};
    WITHOUT_GIL(native_call(&stream, call, ((uint64_t[]){address, value, 0})));
    return stream_outcome(&stream, true);
}

enum { PIECE_BYTES = 32 << 10 };

typedef struct {
    char *target;
    const char *source;
    size_t bytes;
} HostCopy;

/* The next reader of a slot is a NIC or another process, so the copy need not stay in the cache. */
static void copy_piece(const void *job, size_t piece) {
    const HostCopy *copy = job;
    size_t first = piece * PIECE_BYTES, rest = copy->bytes - first;
    bypass_copy(copy->target + first, copy->source + first,
                rest < PIECE_BYTES ? rest : PIECE_BYTES);
}

static int copy_on_host(char *target, const char *source, size_t bytes) {
    pool_run(FOR_CALLS, copy_piece, &(HostCopy){target, source, bytes},
             (bytes + PIECE_BYTES - 1) / PIECE_BYTES);
    return 0;
}

static int write_on_host(uint64_t *address, uint64_t value) {
    *address = value;
    return 0;
}

FUNCTION(host_functions) {
    return Py_BuildValue("KK", (unsigned long long)(uintptr_t)copy_on_host,
                         (unsigned long long)(uintptr_t)write_on_host);
}

static int (*runtime_allocate)(void **out, size_t bytes, unsigned flags);
static unsigned allocation_flags;

static void *allocate_for_torch(size_t bytes, int device, void *stream) {
    void *address;
    return runtime_allocate(&address, bytes, allocation_flags) ? NULL : address;
}

FUNCTION(allocator_of) {
    unsigned long long function;
    PARSE("K|I", &function, &allocation_flags);
    runtime_allocate = (int (*)(void **, size_t, unsigned))(uintptr_t)function;
    return PyLong_FromUnsignedLongLong((uintptr_t)allocate_for_torch);
}

PyMethodDef queue_functions[] = {
    METHOD(allocator_of), METHOD(host_functions), METHOD(script_new),
    METHOD(queue_run),    METHOD(queue_call),     METHOD(queue_bases),
    METHOD(half_queue),   METHOD(half_launch),    {NULL, NULL, 0, NULL}};
