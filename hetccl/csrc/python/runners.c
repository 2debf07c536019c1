#include "binding.h"

#include "../pool.h"

FUNCTION(pool_resize) {
    int threads;
    PARSE("i", &threads);
    WITHOUT_GIL(pool_resize(FOR_CALLS, threads));
    Py_RETURN_NONE;
}

FUNCTION(program_new) {
    const char *steps, *operands, *dtype, *op;
    Py_ssize_t step_bytes, operand_bytes, tensors, itemsize, inputs = 0;
    long long first_tick, end_tick;
    unsigned checksum;
    int ranks, canonical = 0;
    PyObject *links;
    Program *program, *prelude = NULL;
    Py_ssize_t forwarded = 0;
    PARSE("y#y#O!nLLsznIi|npO&n", &steps, &step_bytes, &operands, &operand_bytes, &PyTuple_Type,
          &links, &tensors, &first_tick, &end_tick, &dtype, &op, &itemsize, &checksum, &ranks,
          &inputs, &canonical, as_program, &prelude, &forwarded);
    Arithmetic arithmetic = {.itemsize = (size_t)itemsize};
    if (op && !arithmetic_find(&arithmetic, dtype, op))
        return PyErr_Format(PyExc_ValueError, "the host has no %s of %s", op, dtype);
    Py_ssize_t link_count = PyTuple_Size(links);
    size_t arrays = (size_t)(step_bytes + operand_bytes) + (size_t)link_count * sizeof(Link *);
    PyObject *capsule = create("Program", sizeof *program + arrays, args, &program);
    if (!capsule) return NULL;
    char *memory = (char *)(program + 1);
    *program = (Program){
        .steps = memcpy(memory, steps, (size_t)step_bytes),
        .operands = memcpy(memory + step_bytes, operands, (size_t)operand_bytes),
        .links = (Link **)(memory + step_bytes + operand_bytes),
        .step_count = (size_t)step_bytes / sizeof(Step),
        .link_count = (size_t)link_count,
        .tensor_count = (size_t)tensors,
        .first_tick = first_tick,
        .end_tick = end_tick,
        .arithmetic = arithmetic,
        .checksum = checksum,
        .ranks = ranks,
        .input_count = (size_t)inputs,
        .prelude = prelude,
        .forwarded = (size_t)forwarded,
        .canonical = canonical,
    };
    for (Py_ssize_t i = 0; i < link_count; i++) {
        if (!as_link(PyTuple_GetItem(links, i), &program->links[i])) {
            Py_DECREF(capsule);
            return NULL;
        }
    }
    return capsule;
}

bool signal_raised(void *context) {
    Reentry *reentry = context;
    PyEval_RestoreThread(reentry->thread);
    bool raised = PyErr_CheckSignals();
    reentry->thread = PyEval_SaveThread();
    return raised;
}

static bool call_python(void *context, uint32_t number, size_t step, int64_t chunk) {
    Reentry *reentry = context;
    PyEval_RestoreThread(reentry->thread);
    PyObject *result =
        PyObject_CallFunction(reentry->function, "InL", number, (Py_ssize_t)step, (long long)chunk);
    bool succeeded = result == Py_True;
    Py_XDECREF(result);
    reentry->thread = PyEval_SaveThread();
    return succeeded;
}

FUNCTION(stamps_agree) {
    Guard *guard;
    Link *after, *before;
    unsigned checksum, number;
    PARSE("O&O&O&II", as_guard, &guard, as_link, &after, as_link, &before, &checksum, &number);
    Reentry reentry = {PyEval_SaveThread(), NULL};
    Cause cause = stamps_agree(guard, after, before, call_stamp(checksum, number),
                               &(Interrupt){signal_raised, &reentry});
    PyEval_RestoreThread(reentry.thread);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(cause == OK);
}

FUNCTION(runner_new) {
    Guard *guard;
    Runner *runner;
    PARSE("O&", as_guard, &guard);
    PyObject *capsule = create("Runner", sizeof *runner, args, &runner);
    if (capsule) runner_init(runner, guard);
    return capsule;
}

PyObject *runner_start(Runner *runner, Task *task, bool blocking, PyObject *run_in_python) {
    uint32_t number = task->number;
    bool ended = false;
    if (runner->retired.value == number - 1 && (blocking || task->is_brief)) {
        Reentry reentry = {PyEval_SaveThread(), run_in_python};
        if (blocking)
            runner_execute(runner, task, &(Hooks){{signal_raised, &reentry}, call_python});
        ended = blocking || runner_try(runner, task, BRIEF_WAIT_NS);
        PyEval_RestoreThread(reentry.thread);
    }
    if (!ended) {
        runner_submit(runner, task);
        Py_RETURN_NONE;
    }
    free(task);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(runner->succeeded == number);
}

FUNCTION(runner_launch) {
    Runner *runner;
    Program *program;
    unsigned number;
    int blocking;
    PyObject *run_in_python, *addresses;
    PARSE("O&O&pOIO!", as_runner, &runner, as_program, &program, &blocking, &run_in_python, &number,
          &PyList_Type, &addresses);
    Task *task = task_new(program, number, addresses, Py_None);
    return task ? runner_start(runner, task, blocking, run_in_python) : NULL;
}

FUNCTION(runner_wait) {
    Runner *runner;
    unsigned number;
    int64_t limit;
    PARSE("O&IO&", as_runner, &runner, &number, as_ns, &limit);
    bool ended = reached(runner->retired.value, number);
    if (!ended && limit) WITHOUT_GIL(ended = runner_wait(runner, number, limit));
    return PyBool_FromLong(ended);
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
    PARSE("O&O", as_runner, &runner, &reentry.function);
    reentry.thread = PyEval_SaveThread();
    runner_serve(runner, &(Hooks){{NULL, &reentry}, call_python});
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

PyMethodDef runner_functions[] = {
    METHOD(pool_resize),  METHOD(program_new),      METHOD(runner_new),   METHOD(runner_launch),
    METHOD(runner_wait),  METHOD(runner_succeeded), METHOD(runner_serve), METHOD(runner_stop),
    METHOD(stamps_agree), {NULL, NULL, 0, NULL},
};
