/* What the core's Python bindings share. hetccl/_core.pyi documents the functions.
 *
 * Objects are capsules, and memory is passed by address. A capsule holds references to the Python
 * objects that own its memory, and to the other capsules that it points to. */
#pragma once
#define Py_LIMITED_API 0x030A0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "../halves.h"
#include "../relay.h"
#include "../runner.h"

#define METHOD(name) {#name, py_##name, METH_VARARGS, NULL}
#define FUNCTION(name) static PyObject *py_##name(PyObject *module, PyObject *args)
/* Variants for a function of one argument, which needs no tuple and no parsing. */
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

/* Makes a task, which the caller must free. Returns NULL with an exception set on failure.
 * runner_launch in _core.pyi describes the arguments. */
Task *task_new(const Program *program, uint32_t number, PyObject *addresses, PyObject *counts);
/* Runs a task on this thread if it can, and queues it otherwise. Returns whether it succeeded, or
 * None if it is queued. */
PyObject *runner_start(Runner *runner, Task *task, bool blocking, PyObject *run_in_python);

/* Raises RuntimeError if a call on the stream has failed, and otherwise returns `succeeded`. */
PyObject *stream_outcome(const Stream *stream, bool succeeded);

/* A call's key in the cache of routines: the request, and the tensors' dtypes and perhaps sizes. */
PyObject *tensors_key(PyObject *request, PyObject *tensors, Py_ssize_t inputs, bool by_size);
/* The tensors' addresses if all are plain and no output may overlap an input. Otherwise NULL. */
PyObject *tensors_addresses(PyObject *tensors, Py_ssize_t inputs, PyObject *device_index);

/* Attributes' names as Python strings, which the two functions below make once. */
#define DECLARE_NAME(name) static PyObject *name##_name;
#define INTERN_NAME(name) (name##_name = PyUnicode_InternFromString(#name)) &&
int tensors_init(void);
int launch_init(void);
/* Adds the functions and constants of mailboxes to the module. */
int mailboxes_init(PyObject *module);

/* What a callback needs to call Python from code that has released the GIL. If the function raises,
 * the exception stays set for the original caller. */
typedef struct {
    PyThreadState *thread;
    PyObject *function;
} Reentry;

/* An Interrupt's check, whose context is a Reentry: whether a signal handler has raised. */
bool signal_raised(void *context);

extern PyMethodDef paging_functions[];

/* Returns a capsule around `size` zeroed bytes, and stores their address in `*out`. The capsule
 * holds a reference to `keep`. */
PyObject *create(const char *type, size_t size, PyObject *keep, void *out);

/* Appends a new reference to a list, and releases it. Returns false if it is NULL, or on error. */
bool append_new(PyObject *list, PyObject *item);

extern PyMethodDef link_functions[], guard_functions[], queue_functions[], relay_functions[],
    runner_functions[], sum_functions[], tensor_functions[], launch_functions[],
    monitoring_functions[], block_functions[];
