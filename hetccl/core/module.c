/* The Python face of the core; hetccl/_core.pyi describes it.
 *
 * Objects are capsules, and memory is passed by address. A capsule keeps alive the Python objects
 * that own the memory and the other capsules it points to. */
#define Py_LIMITED_API 0x030A0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "crew.h"
#include "pump.h"
#include "runner.h"

#define FUNCTION(name) static PyObject *py_##name(PyObject *module, PyObject *args)
#define PARSE(...) \
    if (!PyArg_ParseTuple(args, __VA_ARGS__)) return NULL

#define WITHOUT_GIL(statement)                      \
    do {                                            \
        PyThreadState *saved = PyEval_SaveThread(); \
        statement;                                  \
        PyEval_RestoreThread(saved);                \
    } while (0)

#define CONVERTER(name, type)                                   \
    static int name(PyObject *capsule, type **out) {            \
        return !!(*out = PyCapsule_GetPointer(capsule, #type)); \
    }
CONVERTER(as_link, Link)
CONVERTER(as_guard, Guard)
CONVERTER(as_program, Program)
CONVERTER(as_runner, Runner)

static int as_address(PyObject *number, void **out) {
    *out = PyLong_AsVoidPtr(number);
    return *out || !PyErr_Occurred();
}

static int as_ns(PyObject *number, int64_t *out) {
    double seconds = PyFloat_AsDouble(number);
    *out = (int64_t)((seconds < 1e9 ? seconds : 1e9) * 1e9);
    return !PyErr_Occurred();
}

static void destroy(PyObject *capsule) {
    const char *type = PyCapsule_GetName(capsule);
    void *object = PyCapsule_GetPointer(capsule, type);
    if (!strcmp(type, "Guard")) guard_close(object);
    free(object);
    Py_XDECREF((PyObject *)PyCapsule_GetContext(capsule));
}

/* A capsule around `size` zeroed bytes, which holds a reference to `keep`. */
static PyObject *create(const char *type, size_t size, PyObject *keep, void *out) {
    void *object;
    if (posix_memalign(&object, alignof(Counter), size)) {
        PyErr_NoMemory();
        return NULL;
    }
    memset(object, 0, size);
    PyObject *capsule = PyCapsule_New(object, type, destroy);
    if (!capsule) {
        free(object);
        return NULL;
    }
    Py_INCREF(keep);
    PyCapsule_SetContext(capsule, keep);
    memcpy(out, &object, sizeof object);
    return capsule;
}

FUNCTION(page_init) {
    void *page;
    PARSE("O&", as_address, &page);
    link_page_init(page);
    Py_RETURN_NONE;
}

FUNCTION(link_new) {
    void *page, *tx_slots, *rx_slots;
    Py_ssize_t slot_bytes;
    int side, peer, polled, lifeline, point_to_point;
    PyObject *owners;
    Link *link;
    PARSE("O&pO&O&nipipO", as_address, &page, &side, as_address, &tx_slots, as_address, &rx_slots,
          &slot_bytes, &peer, &polled, &lifeline, &point_to_point, &owners);
    PyObject *capsule = create("Link", sizeof *link, owners, &link);
    if (!capsule) return NULL;
    Ring *rings = ((LinkPage *)page)->rings;
    *link = (Link){
        .page = page, .tx = &rings[side], .rx = &rings[!side],
        .tx_slots = tx_slots, .rx_slots = rx_slots, .slot_bytes = (size_t)slot_bytes,
        .peer = peer, .polled = polled, .doorbell = -1, .lifeline = lifeline,
        .sent = COUNTER_START, .received = COUNTER_START, .point_to_point = point_to_point,
    };
    return capsule;
}

FUNCTION(link_addresses) {
    Link *link;
    PARSE("O&", as_link, &link);
#define AT(field) (unsigned long long)(uintptr_t)&link->field
    return Py_BuildValue("KKKKKn", AT(tx->filled), AT(tx->drained), AT(rx->filled), AT(rx->drained),
                         AT(tx->slots), (Py_ssize_t)sizeof link->tx->slots[0]);
}

FUNCTION(link_announce) {
    Link *link;
    unsigned sends, receives;
    PARSE("O&II", as_link, &link, &sends, &receives);
    link->streamed = true;
    uint32_t sent = atomic_fetch_add(&link->sent, sends);
    uint32_t received = atomic_fetch_add(&link->received, receives);
    if (sends) link_ring_doorbell(link);
    return Py_BuildValue("II", sent, received);
}

FUNCTION(link_room) {
    Link *link;
    PARSE("O&", as_link, &link);
    if (!reached(link->tx->drained.value, link_room_target(link))) Py_RETURN_NONE;
    return PyLong_FromVoidPtr(link_slot(link, link->tx_slots, link->sent));
}

FUNCTION(link_publish) {
    Link *link;
    unsigned length, kind;
    long long tag;
    unsigned long long total, transfer;
    PARSE("O&IILKK", as_link, &link, &length, &kind, &tag, &total, &transfer);
    link_publish(link, (Descriptor){length, kind, tag, total, transfer});
    Py_RETURN_NONE;
}

FUNCTION(link_peek) {
    Link *link;
    PARSE("O&", as_link, &link);
    if (!reached(link->rx->filled.value, link_message_target(link))) Py_RETURN_NONE;
    Descriptor d = *ring_descriptor(link->rx, link->received);
    uintptr_t slot = (uintptr_t)link_slot(link, link->rx_slots, link->received);
    return Py_BuildValue("KIILKK", (unsigned long long)slot, d.length, d.stamp, (long long)d.tag,
                         (unsigned long long)d.total, (unsigned long long)d.transfer);
}

FUNCTION(link_release) {
    Link *link;
    PARSE("O&", as_link, &link);
    link_release(link);
    Py_RETURN_NONE;
}

FUNCTION(link_closed) {
    Link *link;
    PARSE("O&", as_link, &link);
    return PyBool_FromLong(link->closed);
}

FUNCTION(link_flushed) {
    Link *link;
    PARSE("O&", as_link, &link);
    bool moving = link->doorbell >= 0 && !link->closed && !link->page->failed;
    return PyBool_FromLong(!moving || link->tx->drained.value == link->sent);
}

FUNCTION(pump_start) {
    Link *link;
    PyObject *list;
    int sockets[MAX_SOCKETS];
    PARSE("O&O!", as_link, &link, &PyList_Type, &list);
    Py_ssize_t count = PyList_Size(list);
    if (count < 1 || count > MAX_SOCKETS)
        return PyErr_Format(PyExc_ValueError, "a link cannot have %zd sockets", count);
    for (Py_ssize_t k = 0; k < count; k++)
        if ((sockets[k] = PyObject_AsFileDescriptor(PyList_GetItem(list, k))) < 0) return NULL;
    Pump *pump = pump_start(link, sockets, (int)count);
    if (!pump) return PyErr_SetFromErrno(PyExc_OSError);
    /* Threads use the link until pump_stop, whatever the garbage collector thinks. */
    PyObject *capsule = PyCapsule_New(pump, "Pump", NULL);
    if (!capsule) return NULL;
    Py_INCREF(args);
    PyCapsule_SetContext(capsule, args);
    return capsule;
}

FUNCTION(pump_stop) {
    PyObject *capsule;
    PARSE("O", &capsule);
    Pump *pump = PyCapsule_GetPointer(capsule, "Pump");
    if (!pump) return NULL;
    PyCapsule_SetName(capsule, "stopped");
    WITHOUT_GIL(pump_stop(pump));
    Py_DECREF((PyObject *)PyCapsule_GetContext(capsule));
    Py_RETURN_NONE;
}

FUNCTION(guard_new) {
    int64_t timeout;
    Guard *guard;
    PARSE("O&", as_ns, &timeout);
    PyObject *kept = PyList_New(0);
    PyObject *capsule = kept ? create("Guard", sizeof *guard, kept, &guard) : NULL;
    Py_XDECREF(kept);
    if (!capsule) return NULL;
    guard->timeout_ns = timeout;
    if (!(errno = guard_open(guard))) return capsule;
    PyErr_SetFromErrno(PyExc_OSError);
    Py_DECREF(capsule);
    return NULL;
}

static int guard_keep(PyObject *args, PyObject *object) {
    return PyList_Append(PyCapsule_GetContext(PyTuple_GetItem(args, 0)), object);
}

FUNCTION(guard_add) {
    Guard *guard;
    Link *link;
    PARSE("O&O&", as_guard, &guard, as_link, &link);
    if (guard_keep(args, PyTuple_GetItem(args, 1))) return NULL;
    guard_add(guard, link);
    Py_RETURN_NONE;
}

FUNCTION(guard_watch_stream) {
    Guard *guard;
    void *finished;
    PyObject *owner;
    PARSE("O&O&O", as_guard, &guard, as_address, &finished, &owner);
    if (guard_keep(args, owner)) return NULL;
    guard->finished = finished;
    Py_RETURN_NONE;
}

FUNCTION(guard_enqueued) {
    Guard *guard;
    unsigned number;
    PARSE("O&I", as_guard, &guard, &number);
    guard->enqueued = number;
    Py_RETURN_NONE;
}

FUNCTION(guard_fail) {
    Guard *guard;
    PARSE("O&", as_guard, &guard);
    guard_fail(guard, ABORTED, -1);
    Py_RETURN_NONE;
}

FUNCTION(guard_failure) {
    Guard *guard;
    PARSE("O&", as_guard, &guard);
    if (!guard->failure) Py_RETURN_NONE;
    return Py_BuildValue("ii", (int)guard_cause(guard), guard_peer(guard));
}

FUNCTION(guard_close) {
    Guard *guard;
    PARSE("O&", as_guard, &guard);
    guard_close(guard);
    PyObject *kept = PyCapsule_GetContext(PyTuple_GetItem(args, 0));
    if (PyList_SetSlice(kept, 0, PY_SSIZE_T_MAX, NULL)) return NULL;
    Py_RETURN_NONE;
}

FUNCTION(guard_ring) {
    Guard *guard;
    PARSE("O&", as_guard, &guard);
    counter_set(&guard->bell, guard->bell.value + 1);
    Py_RETURN_NONE;
}

FUNCTION(guard_activity) {
    Guard *guard;
    PARSE("O&", as_guard, &guard);
    return PyLong_FromUnsignedLong(guard_activity(guard));
}

FUNCTION(guard_wait_activity) {
    Guard *guard;
    unsigned seen;
    int64_t waited, limit;
    PARSE("O&IO&O&", as_guard, &guard, &seen, as_ns, &waited, as_ns, &limit);
    WITHOUT_GIL(guard_wait_activity(guard, seen, waited, limit));
    Py_RETURN_NONE;
}

FUNCTION(guard_wait_link) {
    Guard *guard;
    Link *link;
    void *counter;
    unsigned target;
    Cause cause;
    PARSE("O&O&O&I", as_guard, &guard, as_link, &link, as_address, &counter, &target);
    WITHOUT_GIL(cause = guard_wait_link(guard, link, counter, target, NULL));
    return PyBool_FromLong(cause == OK);
}

static PyObject *wait_released(Counter *counter, uint32_t target, bool polled, int64_t limit) {
    bool done = reached(counter->value, target);
    if (!done && limit > 0) {
        WITHOUT_GIL(done = counter_wait(counter, target, polled, limit));
    }
    return PyBool_FromLong(done);
}

FUNCTION(counter_wait) {
    void *counter;
    unsigned target;
    int64_t limit;
    PARSE("O&IO&", as_address, &counter, &target, as_ns, &limit);
    return wait_released(counter, target, true, limit);
}

FUNCTION(call_stamp) {
    unsigned signature, number;
    PARSE("II", &signature, &number);
    return PyLong_FromUnsignedLong(call_stamp(signature, number));
}

FUNCTION(crew_resize) {
    int threads;
    PARSE("i", &threads);
    crew_resize(threads);
    Py_RETURN_NONE;
}

FUNCTION(program_new) {
    const char *steps, *operands, *dtype, *op;
    Py_ssize_t step_bytes, operand_bytes, tensors, itemsize;
    long long first_tick, end_tick;
    unsigned signature;
    int ranks;
    PyObject *links;
    Program *program;
    PARSE("y#y#O!nLLsznIi", &steps, &step_bytes, &operands, &operand_bytes, &PyTuple_Type, &links,
          &tensors, &first_tick, &end_tick, &dtype, &op, &itemsize, &signature, &ranks);
    Arithmetic arithmetic = {.itemsize = (size_t)itemsize};
    if (op && !arithmetic_find(&arithmetic, dtype, op))
        return PyErr_Format(PyExc_ValueError, "the host has no %s of %s", op, dtype);
    Py_ssize_t link_count = PyTuple_Size(links);
    size_t arrays = (size_t)(step_bytes + operand_bytes) + (size_t)link_count * sizeof(Link *);
    PyObject *capsule = create("Program", sizeof *program + arrays, links, &program);
    if (!capsule) return NULL;
    char *memory = (char *)(program + 1);
    *program = (Program){
        .steps = memcpy(memory, steps, (size_t)step_bytes),
        .operands = memcpy(memory + step_bytes, operands, (size_t)operand_bytes),
        .links = (Link **)(memory + step_bytes + operand_bytes),
        .step_count = (size_t)step_bytes / sizeof(Step), .tensor_count = (size_t)tensors,
        .first_tick = first_tick, .end_tick = end_tick,
        .arithmetic = arithmetic, .signature = signature, .ranks = ranks,
    };
    for (Py_ssize_t i = 0; i < link_count; i++) {
        if (!as_link(PyTuple_GetItem(links, i), &program->links[i])) {
            Py_DECREF(capsule);
            return NULL;
        }
    }
    return capsule;
}

/* What a hook needs to get back into Python. An exception stays set for the caller. */
typedef struct {
    PyThreadState *thread;
    PyObject *vendor;
} Reentry;

static bool signal_raised(void *context) {
    Reentry *reentry = context;
    PyEval_RestoreThread(reentry->thread);
    bool raised = PyErr_CheckSignals();
    reentry->thread = PyEval_SaveThread();
    return raised;
}

static bool call_vendor(void *context, uint32_t number, size_t step, int64_t chunk) {
    Reentry *reentry = context;
    PyEval_RestoreThread(reentry->thread);
    PyObject *result =
        PyObject_CallFunction(reentry->vendor, "InL", number, (Py_ssize_t)step, (long long)chunk);
    bool succeeded = result == Py_True;
    Py_XDECREF(result);
    reentry->thread = PyEval_SaveThread();
    return succeeded;
}

FUNCTION(runner_new) {
    Guard *guard;
    Runner *runner;
    PARSE("O&", as_guard, &guard);
    PyObject *capsule = create("Runner", sizeof *runner, args, &runner);
    if (capsule) runner_init(runner, guard);
    return capsule;
}

FUNCTION(runner_launch) {
    Runner *runner;
    Program *program;
    unsigned number;
    int blocking;
    PyObject *addresses;
    Reentry reentry;
    PARSE("O&O&IO!pO", as_runner, &runner, as_program, &program, &number, &PyList_Type, &addresses,
          &blocking, &reentry.vendor);
    Task *task = malloc(sizeof *task + program->tensor_count * sizeof(char *));
    if (!task) return PyErr_NoMemory();
    task->program = program;
    task->number = number;
    for (size_t i = 0; i < program->tensor_count; i++) {
        PyObject *address = PyList_GetItem(addresses, (Py_ssize_t)i);
        if (!address || !as_address(address, (void **)&task->tensors[i])) {
            free(task);
            return NULL;
        }
    }
    if (!blocking || runner->retired.value != number - 1) {
        runner_submit(runner, task);
        Py_RETURN_NONE;
    }
    reentry.thread = PyEval_SaveThread();
    runner_execute(runner, task, &(Hooks){{signal_raised, &reentry}, call_vendor});
    PyEval_RestoreThread(reentry.thread);
    free(task);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(runner->succeeded == number);
}

FUNCTION(runner_wait) {
    Runner *runner;
    unsigned number;
    int64_t limit;
    PARSE("O&IO&", as_runner, &runner, &number, as_ns, &limit);
    return wait_released(&runner->retired, number, false, limit);
}

FUNCTION(runner_succeeded) {
    Runner *runner;
    unsigned number;
    PARSE("O&I", as_runner, &runner, &number);
    return PyBool_FromLong(reached(runner->succeeded, number));
}

FUNCTION(runner_serve) {
    Runner *runner;
    Reentry reentry;
    PARSE("O&O", as_runner, &runner, &reentry.vendor);
    reentry.thread = PyEval_SaveThread();
    runner_serve(runner, &(Hooks){{NULL, &reentry}, call_vendor});
    PyEval_RestoreThread(reentry.thread);
    if (PyErr_Occurred()) return NULL;
    Py_RETURN_NONE;
}

FUNCTION(runner_stop) {
    Runner *runner;
    PARSE("O&", as_runner, &runner);
    runner_stop(runner);
    Py_RETURN_NONE;
}

#define METHOD(name) {#name, py_##name, METH_VARARGS, NULL}
static PyMethodDef methods[] = {
    METHOD(page_init), METHOD(link_new), METHOD(link_addresses), METHOD(link_announce),
    METHOD(link_room), METHOD(link_publish), METHOD(link_peek), METHOD(link_release),
    METHOD(link_closed), METHOD(link_flushed), METHOD(pump_start), METHOD(pump_stop),
    METHOD(guard_new), METHOD(guard_add), METHOD(guard_watch_stream), METHOD(guard_enqueued),
    METHOD(guard_fail), METHOD(guard_failure), METHOD(guard_close), METHOD(guard_ring),
    METHOD(guard_activity), METHOD(guard_wait_activity), METHOD(guard_wait_link),
    METHOD(counter_wait), METHOD(call_stamp), METHOD(crew_resize), METHOD(program_new),
    METHOD(runner_new), METHOD(runner_launch), METHOD(runner_wait), METHOD(runner_succeeded),
    METHOD(runner_serve), METHOD(runner_stop), {NULL, NULL, 0, NULL},
};

static void after_fork(void) {
    guard_forget_all();
    crew_forget_all();
    pump_forget_all();
}

PyMODINIT_FUNC PyInit__core(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "hetccl._core", .m_size = -1,
                                     .m_methods = methods};
    PyObject *module = PyModule_Create(&definition);
    if (!module) return NULL;
    pthread_atfork(NULL, NULL, after_fork);
    if (PyModule_AddIntMacro(module, RING_SLOTS) || PyModule_AddIntMacro(module, MAX_SOCKETS) ||
        PyModule_AddIntMacro(module, TIMED_OUT) || PyModule_AddIntMacro(module, PEER_CLOSED) ||
        PyModule_AddIntMacro(module, PEER_FAILED) || PyModule_AddIntMacro(module, MISMATCH)) {
        Py_DECREF(module);
        return NULL;
    }
    return module;
}
