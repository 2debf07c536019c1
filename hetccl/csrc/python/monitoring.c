/* Python bindings for what statistics and dumps read, and for the dumper. */
#include "binding.h"

#include "../dumper.h"
#include "../sigterm.h"

FUNCTION(link_totals) {
    Link *link;
    PARSE("O&", as_link, &link);
    LinkCounts *counts = &link->counts;
    return Py_BuildValue("KKKd", (unsigned long long)counts->calls,
                         (unsigned long long)counts->bytes[0], (unsigned long long)counts->bytes[1],
                         (double)counts->waited_ns / 1e9);
}

FUNCTION(link_rates) {
    Link *link;
    PARSE("O&", as_link, &link);
    Meter *meter = &link->tx->meter;
    return Py_BuildValue("ddd", (double)meter->best, (double)meter->latest,
                         (double)link->intake.rate);
}

FUNCTION(guard_call_times) {
    Guard *guard;
    long long first, last;
    PARSE("O&LL", as_guard, &guard, &first, &last);
    guard_sample(guard);
    PyObject *list = PyList_New(0);
    for (long long number = first; list && number <= last; number++) {
        CallTimes *times = call_log_find(guard->log, (uint32_t)number);
        long long made = times ? times->made : 0, ended = times ? times->ended : 0;
        long long reached_at = call_log_reached_at(guard->log, (uint32_t)number);
        if (!append_new(list, Py_BuildValue("LLL", made / MICROSECOND, reached_at / MICROSECOND,
                                            ended / MICROSECOND)))
            Py_CLEAR(list);
    }
    return list;
}

FUNCTION(guard_is_behind) {
    Guard *guard;
    unsigned number;
    PARSE("O&I", as_guard, &guard, &number);
    return PyBool_FromLong(call_log_is_unreached(guard->log, number));
}

FUNCTION(guard_describe) {
    Guard *guard;
    const char *job, *heading;
    PARSE("O&ss", as_guard, &guard, &job, &heading);
    if (!guard_describe(guard, job, heading)) return PyErr_NoMemory();
    Py_RETURN_NONE;
}

FUNCTION(dumper_add) {
    const char *job, *path, *draft, *request, *heading;
    PARSE("syyys", &job, &path, &draft, &request, &heading);
    DumpFile *file = malloc(sizeof *file);
    if (!file) return PyErr_NoMemory();
    *file = (DumpFile){
        NULL, strdup(job), strdup(path), strdup(draft), strdup(request), strdup(heading), 0};
    int error = ENOMEM;
    if (file->job && file->path && file->draft && file->request && file->heading)
        WITHOUT_GIL(error = (error = sigterm_watch()) ? error : dumper_add(file));
    if (!error) Py_RETURN_NONE;
    dump_file_free(file);
    errno = error;
    return PyErr_SetFromErrno(PyExc_OSError);
}

FUNCTION(dumper_remove) {
    const char *job;
    PARSE("s", &job);
    WITHOUT_GIL((sigterm_settle(), dumper_remove(job)));
    Py_RETURN_NONE;
}

FUNCTION(dumper_await) {
    unsigned number;
    PARSE("I", &number);
    dumper_answer(number);
    WITHOUT_GIL(number = dumper_await(number));
    return PyLong_FromUnsignedLong(number);
}

FUNCTION(is_terminated) { return PyBool_FromLong(is_terminated); }

PyMethodDef monitoring_functions[] = {
    METHOD(link_totals),    METHOD(link_rates),    METHOD(guard_call_times),
    METHOD(guard_describe), METHOD(dumper_add),    METHOD(dumper_remove),
    METHOD(dumper_await),   METHOD(is_terminated), METHOD(guard_is_behind),
    {NULL, NULL, 0, NULL},
};
