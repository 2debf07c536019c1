/* The Python face of the core; hetccl/_core.pyi describes it.
 *
 * Objects are capsules, and memory is passed by address. A capsule keeps alive the Python objects
 * that own the memory and the other capsules it points to. */
#pragma once
#define Py_LIMITED_API 0x030A0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "../queue.h"
#include "../relay.h"
#include "../runner.h"

#define METHOD(name) {#name, py_##name, METH_VARARGS, NULL}
#define FUNCTION(name) static PyObject *py_##name(PyObject *module, PyObject *args)
/* The same for one argument, which then needs no tuple and no parsing. */
#define METHOD_OF(name) {#name, py_##name, METH_O, NULL}
#define FUNCTION_OF(name, only) static PyObject *py_##name(PyObject *module, PyObject *only)
#define PARSE(...) \
    if (!PyArg_ParseTuple(args, __VA_ARGS__)) return NULL

#define WITHOUT_GIL(statement)                      \
    do {                                            \
        PyThreadState *saved = PyEval_SaveThread(); \
        statement;                                  \
        PyEval_RestoreThread(saved);                \
    } while (0)

/* Converters for PARSE's "O&". */
int as_link(PyObject *capsule, Link **out);
int as_guard(PyObject *capsule, Guard **out);
int as_relay(PyObject *capsule, Relay **out);
int as_program(PyObject *capsule, Program **out);
int as_runner(PyObject *capsule, Runner **out);
int as_script(PyObject *capsule, Script **out);
int as_address(PyObject *number, void **out);
int as_ns(PyObject *seconds, int64_t *out);

/* A task for the caller to free, or NULL with an exception set. _core.pyi has the arguments. */
Task *task_new(const Program *program, uint32_t number, PyObject *addresses, PyObject *counts);
int tensors_init(void);

/* What a hook needs to get back into Python. An exception stays set for the caller. */
typedef struct {
    PyThreadState *thread;
    PyObject *function;
} Reentry;

/* A capsule around `size` zeroed bytes, which holds a reference to `keep`. */
PyObject *create(const char *type, size_t size, PyObject *keep, void *out);

extern PyMethodDef link_functions[], guard_functions[], queue_functions[], relay_functions[],
    runner_functions[], sum_functions[], tensor_functions[];
