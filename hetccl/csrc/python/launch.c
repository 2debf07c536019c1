/* The launch of a collective: takes its group's lock, finds its routine, and numbers, records and
 * starts it.
 *
 * Every collective comes through here. Anything unusual is left to the methods of the Launcher in
 * hetccl/comm/launcher.py. */
#include "binding.h"

/* clang-format off */
#define NAMES(X)                                                                               \
    X(prepare) X(compile) X(refuse) X(refuse_handler) X(fail_group) X(is_closed)               \
    X(must_prepare) X(executor) X(monitor) X(last_possible) X(packed) X(last_used) X(launch)   \
    X(keep) X(run_in_python) X(writes_back) X(has_cpu_tensors) X(turns) X(await_callbacks)
/* clang-format on */
NAMES(DECLARE_NAME)

int launch_init(void) { return NAMES(INTERN_NAME) true ? 0 : -1; }

/* The fields of _Packed in hetccl/comm/routines.py, in the same order. */
enum { SIGNATURE, NEEDS_PREPARING, COUNTS, IS_READY, COMPILED, SCRATCH, TALLY };
/* The fields of the tuple that Launcher.prepare returns. */
enum { ROUTINE, TENSORS, ADDRESSES, STAND_INS };
/* The fields of the tuple that Launcher.compile returns for a call that no lease can serve. */
enum { EMPTY_CALL, ERROR };
/* The first fields of _Compiled in hetccl/executor/host.py. */
enum { PROGRAM, BRIEF_LIMIT };
/* How many statistics a Tally has, and the index of host_staged_bytes among them. */
enum { STATS = 3, STAGED = 1 };

/* launch_state_new in _core.pyi describes the Python objects. */
typedef struct {
    Guard *guard;
    Runner *runner; /* NULL on a device rank */
    PyObject *acquire, *release, *debts, *capturing;
    PyObject *device_index, *routines, *signatures, *all_to_alls, *running;
    long long calls;
    bool in_call; /* the lock's holder is starting a call, which a signal handler may interrupt */
    long long stats[STATS];
} LaunchState;

FUNCTION(launch_state_new) {
    LaunchState given = {0}, *state;
    PyObject *runner;
    PARSE("O&OOOOOOO!O!O!O!", as_guard, &given.guard, &runner, &given.acquire, &given.release,
          &given.debts, &given.capturing, &given.device_index, &PyDict_Type, &given.routines,
          &PyList_Type, &given.signatures, &PyList_Type, &given.all_to_alls, &PyDict_Type,
          &given.running);
    if (runner != Py_None && !as_runner(runner, &given.runner)) return NULL;
    if (!given.guard->log) {
        CallLog *log = calloc(1, sizeof *log);
        if (!log) return PyErr_NoMemory();
        log->is_on_device = !given.runner;
        given.guard->log = log;
    }
    PyObject *capsule = create("LaunchState", sizeof *state, args, &state);
    if (capsule) *state = given;
    return capsule;
}

FUNCTION_OF(launch_state_read, capsule) {
    LaunchState *state = PyCapsule_GetPointer(capsule, "LaunchState");
    if (!state) return NULL;
    return Py_BuildValue("LO(LLL)", state->calls, state->in_call ? Py_True : Py_False,
                         state->stats[0], state->stats[1], state->stats[2]);
}

FUNCTION(launch_begin_replay) {
    PyObject *capsule;
    long long calls, stats[STATS];
    PARSE("OL(LLL)", &capsule, &calls, &stats[0], &stats[1], &stats[2]);
    LaunchState *state = PyCapsule_GetPointer(capsule, "LaunchState");
    if (!state) return NULL;
    if (state->in_call) Py_RETURN_NONE;
    state->in_call = true;
    for (int i = 0; i < STATS; i++) state->stats[i] += stats[i];
    int64_t now = now_ns();
    for (long long i = 0; i < calls; i++) call_log_add(state->guard->log, now);
    return PyLong_FromLongLong(state->calls += calls);
}

FUNCTION_OF(launch_end_replay, capsule) {
    LaunchState *state = PyCapsule_GetPointer(capsule, "LaunchState");
    if (!state) return NULL;
    state->in_call = false;
    Py_RETURN_NONE;
}

/* Releases `result`, a new reference or NULL. Returns false if it was NULL. */
static bool succeeds(PyObject *result) {
    Py_XDECREF(result);
    return result;
}

/* Whether an attribute is true. The object may be None. */
static bool is_true(PyObject *object, PyObject *name) {
    PyObject *value = object == Py_None ? NULL : PyObject_GetAttr(object, name);
    bool truth = value && PyObject_IsTrue(value) > 0;
    Py_XDECREF(value);
    return truth;
}

/* A call's arguments, and what `find` and `record` work out from them. */
typedef struct {
    PyObject *launcher, *request, *inputs, *outputs, *wait, *timeout, *counts, *factor, *halves;
    PyObject *found, *packed, *number, *declined; /* owned */
} Launch;

#define FOUND(field) PyTuple_GetItem(call->found, field)
#define PACKED(field) PyTuple_GetItem(call->packed, field)

static bool read_routine(Launch *call, PyObject *routine) {
    Py_XDECREF(call->packed);
    return (call->packed = PyObject_GetAttr(routine, packed_name));
}

/* Whether Python must look at the call, though its routine is known. On an error it returns true,
 * and leaves the exception set. */
static bool must_prepare(LaunchState *state, Launch *call) {
    if (call->factor != Py_None || PACKED(NEEDS_PREPARING) != Py_False ||
        is_true(call->launcher, must_prepare_name))
        return true;
    if (state->runner) return false;
    PyObject *capturing = PyObject_CallNoArgs(state->capturing);
    bool is_eager = capturing == Py_False;
    Py_XDECREF(capturing);
    return !is_eager;
}

/* Sets `found` to the routine and the plain tensors, or to a list of what is left to wait for if a
 * graph captured the call. */
static bool find(LaunchState *state, Launch *call) {
    Py_ssize_t inputs = PyList_Size(call->inputs);
    PyObject *tensors = inputs < 0 ? NULL : PySequence_Concat(call->inputs, call->outputs);
    PyObject *key = NULL, *addresses = NULL;
    if (tensors) key = tensors_key(call->request, tensors, inputs, call->counts == Py_None);
    PyObject *routine = key ? Py_XNewRef(PyDict_GetItemWithError(state->routines, key)) : NULL;
    if (routine && read_routine(call, routine) && !must_prepare(state, call))
        addresses = tensors_addresses(tensors, inputs, state->device_index);
    if (addresses) {
        call->found = PyTuple_Pack(4, routine, tensors, addresses, Py_None);
    } else if (!PyErr_Occurred()) {
        call->found = PyObject_CallMethodObjArgs(call->launcher, prepare_name, key, call->request,
                                                 call->inputs, call->outputs, call->counts,
                                                 call->factor, call->halves, call->wait, NULL);
        if (call->found && !PyList_Check(call->found)) read_routine(call, FOUND(ROUTINE));
    }
    Py_XDECREF(tensors);
    Py_XDECREF(key);
    Py_XDECREF(routine);
    Py_XDECREF(addresses);
    return !PyErr_Occurred();
}

/* Gives the call the next number, and records it for the other ranks to compare with theirs. */
static bool record(LaunchState *state, Launch *call) {
    if (!(call->number = PyLong_FromLongLong(state->calls + 1))) return false;
    state->calls++;
    call_log_add(state->guard->log, now_ns());
    if (PyList_Append(state->signatures, PACKED(SIGNATURE))) return false;
    if (call->counts == Py_None) {
        call->counts = PACKED(COUNTS);
    } else if (!append_new(state->all_to_alls, PyTuple_Pack(2, call->number, call->counts))) {
        return false;
    }
    int64_t ns = 0;
    if (call->timeout != Py_None && !as_ns(call->timeout, &ns)) return false;
    if (ns && !guard_time_call(state->guard, (uint32_t)state->calls, ns)) return PyErr_NoMemory();
    return !PyObject_SetAttr(FOUND(ROUTINE), last_used_name, call->number);
}

/* Calls Launcher.compile. If that declines the call, an empty call takes over the call's number. */
static bool compile(Launch *call) {
    PyObject *declined =
        PyObject_CallMethodObjArgs(call->launcher, compile_name, FOUND(ROUTINE), FOUND(TENSORS),
                                   call->counts, call->number, NULL);
    if (!declined || declined == Py_None) return succeeds(declined);
    call->declined = declined;
    Py_DECREF(call->found);
    call->found = Py_NewRef(PyTuple_GetItem(declined, EMPTY_CALL));
    call->counts = call->halves = Py_None;
    call->wait = Py_False;
    return true;
}

/* Compiles the routine if it is not ready, or if a rank left before making this call.
 * Then adds any scratch memory to the call's tensors, and its address before any further ones. */
static bool make_ready(Launch *call) {
    PyObject *monitor = PyObject_GetAttr(call->launcher, monitor_name);
    PyObject *last = monitor ? PyObject_GetAttr(monitor, last_possible_name) : NULL;
    bool is_possible = last && PyLong_AsDouble(call->number) <= PyFloat_AsDouble(last);
    Py_XDECREF(monitor);
    if (!succeeds(last)) return false;
    if (!is_possible || PACKED(IS_READY) != Py_True) {
        if (!compile(call) || !read_routine(call, FOUND(ROUTINE))) return false;
    }
    PyObject *scratch = PACKED(SCRATCH);
    return scratch == Py_None || !(PyList_Insert(FOUND(ADDRESSES), PyList_Size(FOUND(TENSORS)),
                                                 PyTuple_GetItem(scratch, 1)) ||
                                   PyList_Append(FOUND(TENSORS), PyTuple_GetItem(scratch, 0)));
}

/* Adds the call to the group's statistics. The routine's tally is a table. Its first row is added
 * once. A pairwise call has a further row for each block, which is added once for each element.
 *
 * Returns the number of elements in the longest block, and at least 1. */
static long long add_stats(LaunchState *state, Launch *call) {
    const long long *tally = (const long long *)PyBytes_AsString(PACKED(TALLY));
    bool is_device_data = !state->runner && !is_true(FOUND(STAND_INS), has_cpu_tensors_name);
    Py_ssize_t blocks = call->counts == Py_None ? 0 : PyTuple_Size(call->counts);
    long long longest = 0;
    for (Py_ssize_t block = -1; block < blocks; block++, tally += STATS) {
        long long count = block < 0 ? 1 : PyLong_AsLongLong(PyTuple_GetItem(call->counts, block));
        for (int i = 0; i < STATS; i++)
            if (i != STAGED || is_device_data) state->stats[i] += count * tally[i];
        if (count > longest) longest = count;
    }
    return longest;
}

/* Keeps a call's objects alive in HostExecutor.running, where Python also looks them up. */
static bool hold(LaunchState *state, Launch *call, PyObject *key) {
    PyObject *held =
        PyTuple_Pack(4, PACKED(COMPILED), FOUND(TENSORS), call->counts, FOUND(STAND_INS));
    bool stored = held && !PyDict_SetItem(state->running, key, held);
    return succeeds(held) && stored;
}

/* Starts a CPU rank's call on the runner. Unless the call succeeds at once, it is then handed to
 * HostExecutor.keep. */
static PyObject *start_on_host(LaunchState *state, Launch *call, PyObject *executor,
                               long long longest) {
    Program *program;
    if (!as_program(PyTuple_GetItem(PACKED(COMPILED), PROGRAM), &program)) return NULL;
    bool copies_back = is_true(FOUND(STAND_INS), writes_back_name);
    long long brief = PyLong_AsLongLong(PyTuple_GetItem(PACKED(COMPILED), BRIEF_LIMIT));
    /* A brief call never calls back into Python, so it is held only if it outlasts the launch. */
    bool is_brief = longest <= brief && !copies_back;
    uint32_t number = (uint32_t)state->calls;
    PyObject *key = PyLong_FromUnsignedLong(number), *outcome = NULL, *pending = NULL;
    PyObject *run_in_python = NULL;
    if (key && !is_brief && hold(state, call, key))
        run_in_python = PyObject_GetAttr(executor, run_in_python_name);
    Task *task =
        PyErr_Occurred() ? NULL : task_new(program, number, FOUND(ADDRESSES), call->counts);
    if (task) {
        task->copies_back = copies_back;
        task->is_brief = is_brief;
        outcome = runner_start(state->runner, task, call->wait == Py_True, run_in_python);
    }
    if (outcome == Py_True)
        pending = !is_brief && PyDict_DelItem(state->running, key) ? NULL : PyTuple_New(0);
    else if (outcome && hold(state, call, key))
        pending = PyObject_CallMethodObjArgs(executor, keep_name, key, outcome, call->wait, NULL);
    Py_XDECREF(key);
    Py_XDECREF(run_in_python);
    Py_XDECREF(outcome);
    return pending;
}

static PyObject *start(LaunchState *state, Launch *call) {
    if (state->guard->failure || is_true(call->launcher, is_closed_name))
        return PyObject_CallMethodObjArgs(call->launcher, refuse_name, NULL);
    if (!find(state, call)) return NULL;
    if (PyList_Check(call->found)) return PyList_AsTuple(call->found);
    if (!record(state, call) || !make_ready(call)) return NULL;
    long long longest = add_stats(state, call);
    PyObject *executor = PyErr_Occurred() ? NULL : PyObject_GetAttr(call->launcher, executor_name);
    if (!executor) return NULL;
    PyObject *pending = state->runner ? start_on_host(state, call, executor, longest)
                                      : PyObject_CallMethodObjArgs(
                                            executor, launch_name, PACKED(COMPILED), FOUND(TENSORS),
                                            FOUND(ADDRESSES), call->counts, FOUND(STAND_INS),
                                            call->number, call->wait, call->halves, NULL);
    Py_DECREF(executor);
    return pending;
}

/* Passes the exception that is set to Launcher.fail_group. The exception stays set, unless that
 * method raises a better one. */
static void fail_group(Launch *call) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback) PyException_SetTraceback(error, traceback);
    if (succeeds(PyObject_CallMethodObjArgs(call->launcher, fail_group_name, error, NULL))) {
        PyErr_Restore(type, error, traceback);
        return;
    }
    Py_XDECREF(type);
    Py_XDECREF(error);
    Py_XDECREF(traceback);
}

/* Releases the group's lock. Python cannot be called while an exception is set. */
static void unlock(LaunchState *state) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    succeeds(PyObject_CallNoArgs(state->release));
    PyErr_Restore(type, error, traceback);
}

static PyObject *launch(LaunchState *state, Launch *call) {
    if (is_true(state->debts, turns_name) &&
        !succeeds(PyObject_CallMethodObjArgs(state->debts, await_callbacks_name, NULL)))
        return NULL;
    /* Checked before the lock, since a forked child, whose guards have all failed, may inherit the
     * lock from a thread that exists only in the parent. */
    if (state->guard->failure) return PyObject_CallMethodObjArgs(call->launcher, refuse_name, NULL);
    if (!succeeds(PyObject_CallNoArgs(state->acquire))) return NULL;
    PyObject *pending;
    if (state->in_call) {
        pending = PyObject_CallMethodObjArgs(call->launcher, refuse_handler_name, NULL);
    } else {
        state->in_call = true;
        pending = start(state, call);
        if (!pending && call->number) fail_group(call);
        state->in_call = false;
        if (pending && call->declined) {
            PyObject *error = PyTuple_GetItem(call->declined, ERROR);
            Py_CLEAR(pending);
            PyErr_SetObject((PyObject *)Py_TYPE(error), error);
        }
    }
    unlock(state);
    return pending;
}

/* How many launches this thread is in. A signal handler can make it more than one. */
static _Thread_local int launches;

FUNCTION(is_launching) { return PyBool_FromLong(launches); }

/* Takes its arguments as an array, since parsing ten would take longer than the launch itself. */
static PyObject *py_launch(PyObject *module, PyObject *const *a, Py_ssize_t count) {
    if (count < 6 || count > 10)
        return PyErr_Format(PyExc_TypeError, "launch takes 6 to 10 arguments");
#define OPTIONAL(index) (index < count ? a[index] : Py_None)
    LaunchState *state = PyCapsule_GetPointer(a[0], "LaunchState");
    Launch call = {a[1],        a[2],        a[3], a[4], a[5], OPTIONAL(6), OPTIONAL(7),
                   OPTIONAL(8), OPTIONAL(9), NULL, NULL, NULL, NULL};
    launches++;
    PyObject *pending = state ? launch(state, &call) : NULL;
    launches--;
    Py_XDECREF(call.found);
    Py_XDECREF(call.packed);
    Py_XDECREF(call.number);
    Py_XDECREF(call.declined);
    return pending;
}

PyMethodDef launch_functions[] = {
    METHOD(launch_state_new),
    METHOD_OF(launch_state_read),
    METHOD(launch_begin_replay),
    METHOD_OF(launch_end_replay),
    METHOD(is_launching),
    {"launch", (PyCFunction)(void (*)(void))py_launch, METH_FASTCALL, NULL},
    {NULL, NULL, 0, NULL},
};
