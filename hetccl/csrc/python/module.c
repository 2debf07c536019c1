/* The hetccl._core module itself, and the helpers that binding.h declares. */
#include "binding.h"

#include "../dumper.h"
#include "../p2p/mailbox.h"
#include "../pool.h"
#include "../pump.h"
#include "../sigterm.h"

#define CONVERTER(name, type)                                   \
    int name(PyObject *capsule, type **out) {                   \
        return !!(*out = PyCapsule_GetPointer(capsule, #type)); \
    }
CONVERTER(as_link, Link)
CONVERTER(as_guard, Guard)
CONVERTER(as_relay, Relay)
CONVERTER(as_program, Program)
CONVERTER(as_runner, Runner)
CONVERTER(as_script, Script)

int as_address(PyObject *number, void **out) {
    *out = PyLong_AsVoidPtr(number);
    return *out || !PyErr_Occurred();
}

int as_ns(PyObject *number, int64_t *out) {
    double seconds = PyFloat_AsDouble(number);
    *out = (int64_t)((seconds < 0 ? 0 : seconds < 1e9 ? seconds : 1e9) * 1e9);
    return !PyErr_Occurred();
}

bool append_new(PyObject *list, PyObject *item) {
    bool is_appended = item && !PyList_Append(list, item);
    Py_XDECREF(item);
    return is_appended;
}

static void destroy(PyObject *capsule) {
    const char *type = PyCapsule_GetName(capsule);
    void *object = PyCapsule_GetPointer(capsule, type);
    if (!strcmp(type, "Guard")) {
        guard_close(object);
        guard_free(object);
    }
    free(object);
    Py_XDECREF((PyObject *)PyCapsule_GetContext(capsule));
}

PyObject *create(const char *type, size_t size, PyObject *keep, void *out) {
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

static void in_forked_child(void) {
    dumper_forget_all();
    sigterm_forget_all();
    guard_forget_all();
    mailbox_forget_all();
    pool_forget_all();
    pump_forget_all();
}

static void watch_forks(void) {
    pthread_atfork(pump_before_fork, pump_after_fork, in_forked_child);
}

PyMODINIT_FUNC PyInit__core(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "hetccl._core", .m_size = -1};
    PyObject *module = PyModule_Create(&definition);
    if (!module) return NULL;
    /* Register only once: a second pump_before_fork would deadlock on the first one's lock. */
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    if (tensors_init() || launch_init() || PyModule_AddFunctions(module, tensor_functions) ||
        PyModule_AddFunctions(module, launch_functions) ||
        PyModule_AddFunctions(module, link_functions) ||
        PyModule_AddFunctions(module, block_functions) ||
        PyModule_AddFunctions(module, monitoring_functions) ||
        PyModule_AddIntMacro(module, LOGGED_CALLS) ||
        PyModule_AddIntConstant(module, "OPENING_BYTES", sizeof(Opening)) ||
        PyModule_AddFunctions(module, guard_functions) ||
        PyModule_AddFunctions(module, queue_functions) ||
        PyModule_AddFunctions(module, paging_functions) ||
        PyModule_AddFunctions(module, relay_functions) ||
        PyModule_AddFunctions(module, runner_functions) ||
        PyModule_AddFunctions(module, sum_functions) || PyModule_AddIntMacro(module, RING_SLOTS) ||
        PyModule_AddIntMacro(module, IS_LENT) || PyModule_AddIntMacro(module, LANDS) ||
        PyModule_AddIntMacro(module, IS_OFFER) || PyModule_AddIntMacro(module, RECALLS) ||
        PyModule_AddIntMacro(module, OFFSET_BITS) || PyModule_AddIntMacro(module, MAX_SOCKETS) ||
        PyModule_AddIntMacro(module, TIMED_OUT) || PyModule_AddIntMacro(module, PEER_CLOSED) ||
        PyModule_AddIntMacro(module, PEER_FAILED) || PyModule_AddIntMacro(module, MISMATCH) ||
        PyModule_AddIntMacro(module, INTERRUPTED) || mailboxes_init(module) ||
        PyModule_AddIntMacro(module, CALL_ARGUMENTS) || PyModule_AddIntMacro(module, TABLE_WORDS) ||
        PyModule_AddIntMacro(module, FOLDING_THREADS) || PyModule_AddIntMacro(module, MOST_BASES) ||
        PyModule_AddIntMacro(module, FIRST_CHANNEL_BASE) ||
        PyModule_AddIntMacro(module, UNANNOUNCED) || PyModule_AddIntMacro(module, MOST_PORTS) ||
        PyModule_AddIntConstant(module, "COUNTER_BYTES", sizeof(Counter)) ||
        PyModule_AddIntConstant(module, "DESCRIPTOR_STRIDE", sizeof((Ring *)0)->slots[0]) ||
        PyModule_AddIntMacro(module, MOST_TABLE_OPERANDS)) {
        Py_DECREF(module);
        return NULL;
    }
    return module;
}
