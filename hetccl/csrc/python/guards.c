/* Python bindings for guards and counters. */
#include "binding.h"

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

FUNCTION(guard_set_timeout) {
    Guard *guard;
    int64_t timeout;
    PARSE("O&O&", as_guard, &guard, as_ns, &timeout);
    guard->timeout_ns = timeout;
    Py_RETURN_NONE;
}

FUNCTION(guard_timeout) {
    Guard *guard;
    PARSE("O&", as_guard, &guard);
    return Py_BuildValue("Id", guard_oldest_call(guard), (double)guard_timeout(guard) / 1e9);
}

/* Keeps `object` alive until the guard, which is the first of `args`, is closed. */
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

FUNCTION(guard_remove) {
    Guard *guard;
    Link *link;
    PARSE("O&O&", as_guard, &guard, as_link, &link);
    guard_remove(guard, link);
    PyObject *kept = PyCapsule_GetContext(PyTuple_GetItem(args, 0));
    return PyObject_CallMethod(kept, "remove", "O", PyTuple_GetItem(args, 1));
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

FUNCTION(guard_watch_alarm) {
    Guard *guard;
    void *alarm;
    PyObject *owner;
    PARSE("O&O&O", as_guard, &guard, as_address, &alarm, &owner);
    if (guard_keep(args, owner)) return NULL;
    guard->alarms[guard->alarms[0] != NULL] = alarm;
    Py_RETURN_NONE;
}

FUNCTION(guard_enqueued) {
    Guard *guard;
    unsigned number;
    PARSE("O&I", as_guard, &guard, &number);
    guard_enqueue(guard, number);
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

FUNCTION(counter_set) {
    Counter *counter;
    unsigned value;
    PARSE("O&I", as_address, &counter, &value);
    counter_set(counter, value);
    Py_RETURN_NONE;
}

FUNCTION(guard_wait_stream) {
    Guard *guard;
    Counter *counter;
    unsigned target;
    int64_t limit;
    PARSE("O&O&IO&", as_guard, &guard, as_address, &counter, &target, as_ns, &limit);
    bool done = reached(counter->value, target);
    if (!done && limit > 0) WITHOUT_GIL(done = counter_wait(counter, target, true, limit));
    if (done) guard_poll(guard);
    return PyBool_FromLong(done);
}

PyMethodDef guard_functions[] = {
    METHOD(guard_new),         METHOD(guard_add),         METHOD(guard_watch_stream),
    METHOD(guard_enqueued),    METHOD(guard_fail),        METHOD(guard_failure),
    METHOD(guard_close),       METHOD(counter_set),       METHOD(guard_set_timeout),
    METHOD(guard_timeout),     METHOD(guard_wait_stream), METHOD(guard_remove),
    METHOD(guard_watch_alarm), {NULL, NULL, 0, NULL},
};
