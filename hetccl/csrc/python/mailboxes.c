/* Python bindings for mailboxes and their transfers.
 *
 * A mailbox's lock is taken only with the GIL released, since its holder may be making a long copy.
 * Python must not call these for a mailbox that a forked child has inherited. */
#include "binding.h"

#include <sys/uio.h>

#include "../p2p/mailbox.h"

static PyThreadState *enter(Mailbox *box) {
    PyThreadState *thread = PyEval_SaveThread();
    mailbox_lock(box);
    return thread;
}

static void leave(Mailbox *box, PyThreadState *thread) {
    mailbox_unlock(box);
    PyEval_RestoreThread(thread);
}

/* Runs the next statement with the mailbox's lock, and without the GIL. */
#define LOCKED(box) \
    for (PyThreadState *thread = enter(box); thread; leave(box, thread), thread = NULL)

/* What a transfer's state adds to its stage. */
enum { FAILED = 8 };

static int as_mailbox(PyObject *capsule, Mailbox **out) {
    return !!(*out = PyCapsule_GetPointer(capsule, "Mailbox"));
}

static int as_transfer(PyObject *capsule, Transfer **out) {
    return !!(*out = PyCapsule_GetPointer(capsule, "Transfer"));
}

static int as_optional_link(PyObject *capsule, Link **out) {
    *out = NULL;
    return capsule == Py_None || as_link(capsule, out);
}

/* A mark is None, or a word's address, a value and a shift. */
static int as_mark(PyObject *object, Mark *out) {
    *out = (Mark){0};
    return object == Py_None ||
           PyArg_ParseTuple(object, "O&IK", as_address, &out->word, &out->value, &out->shift);
}

static int as_direction(PyObject *object, Direction *out) {
    return PyArg_ParseTuple(object, "KO&K", &out->stream, as_mark, &out->last_mark,
                            &out->slots_base);
}

static PyObject *state_of(const Transfer *transfer) {
    Stage stage = transfer->stage;
    return PyLong_FromLong((long)stage | (transfer->has_failed ? FAILED : 0));
}

FUNCTION(mailbox_new) {
    Guard *guard;
    const DeviceCalls *calls;
    int rank, ranks, may_spin, waits_wrap, isolates_streams, callers_issue;
    Mailbox *box;
    PARSE("O&iipz#ppp", as_guard, &guard, &rank, &ranks, &may_spin, &calls, &(Py_ssize_t){0},
          &waits_wrap, &isolates_streams, &callers_issue);
    PyObject *capsule = create("Mailbox", sizeof *box + (size_t)ranks * sizeof(Peer *), args, &box);
    if (!capsule) return NULL;
    mailbox_init(box, guard, (Peer **)(box + 1), rank, ranks);
    box->copier.calls = calls;
    box->may_spin = may_spin;
    box->waits_wrap = waits_wrap;
    box->isolates_streams = isolates_streams;
    box->callers_issue = callers_issue;
    return capsule;
}

FUNCTION(mailbox_attach) {
    Mailbox *box;
    Route route = {0};
    int rank, is_abroad, has_device, has_mover, allows_waits;
    PARSE("O&iO&O&KppppiO&O&", as_mailbox, &box, &rank, as_optional_link, &route.control,
          as_optional_link, &route.data, &route.shift, &is_abroad, &has_device, &has_mover,
          &allows_waits, &route.pid, as_direction, &route.tx, as_direction, &route.rx);
    route.is_abroad = is_abroad;
    route.has_device = has_device;
    route.has_mover = has_mover;
    route.allows_waits = allows_waits;
    LOCKED (box) {
        mailbox_attach(box, rank, route);
        mailbox_refresh(box);
    }
    Py_RETURN_NONE;
}

FUNCTION(transfer_new) {
    Transfer given = {0}, *transfer;
    int sends;
    PARSE("piLO&KKO&|O&", &sends, &given.peer, &given.tag, as_address, &given.data.address,
          &given.data.base, &given.bytes, as_mark, &given.start, as_address, &given.placement);
    given.sends = sends;
    PyObject *capsule = create("Transfer", sizeof *transfer, Py_None, &transfer);
    if (capsule) *transfer = given;
    return capsule;
}

FUNCTION(transfer_start) {
    Mailbox *box;
    Transfer *transfer;
    PyObject *outstanding, *owner, *stream;
    PARSE("O&O&O!OO", as_mailbox, &box, as_transfer, &transfer, &PyDict_Type, &outstanding, &owner,
          &stream);
    uint64_t handle = stream == Py_None ? 0 : PyLong_AsUnsignedLongLong(stream);
    PyObject *key = PyTuple_GetItem(args, 1);
    if (PyErr_Occurred() || PyDict_SetItem(outstanding, key, owner)) return NULL;
    if (stream != Py_None) WITHOUT_GIL(mailbox_mark_start(box, transfer, handle));
    LOCKED (box) mailbox_start(box, transfer);
    return state_of(transfer);
}

FUNCTION(transfers_launch) {
    const NativeCall *launch;
    unsigned long long handle;
    PyObject *listed;
    PARSE("y#KO!", &launch, &(Py_ssize_t){0}, &handle, &PyList_Type, &listed);
    CapturedTransfer entries[MOST_CAPTURED_TRANSFERS] = {0};
    uint64_t count = 0;
    for (; count < MOST_CAPTURED_TRANSFERS && count < (uint64_t)PyList_Size(listed); count++) {
        CapturedTransfer *entry = &entries[count];
        Mailbox *box;
        int sends, peer;
        uint64_t bytes;
        if (!PyArg_ParseTuple(PyList_GetItem(listed, (Py_ssize_t)count), "O&piKKKK", as_mailbox,
                              &box, &sends, &peer, &entry->tensor, &bytes, &entry->placement,
                              &entry->alarm))
            return NULL;
        entry->bytes = bytes;
        entry->sends = sends;
        LOCKED (box) captured_describe(box, peer, entry);
    }
    Stream stream = {.handle = handle};
    const void *parameters[] = {entries};
    uint64_t values[] = {RING_SLOTS, count, (uintptr_t)parameters, TRANSFER_THREADS};
    WITHOUT_GIL(native_call(&stream, launch, values));
    return stream_outcome(&stream, true);
}

FUNCTION(piece_bytes) {
    unsigned long long slot_bytes, total;
    PARSE("KK", &slot_bytes, &total);
    return PyLong_FromUnsignedLongLong(piece_bytes(slot_bytes, total));
}

FUNCTION(placement_is_idle) {
    Placement *placement;
    PARSE("O&", as_address, &placement);
    return PyBool_FromLong(placement_has_ended(placement, placement->announced));
}

FUNCTION(transfer_wait) {
    Mailbox *box;
    Pass pass = {0};
    int64_t limit;
    int stays, only_orders, allows_waits;
    PARSE("O&O&O&ppp", as_mailbox, &box, as_transfer, &pass.goal, as_ns, &limit, &stays,
          &only_orders, &allows_waits);
    pass.stays = stays;
    pass.only_orders = only_orders;
    pass.allows_waits = allows_waits;
    if (pass.goal->stage == ENDED) return state_of(pass.goal);
    LOCKED (box) mailbox_wait(box, pass, limit);
    return state_of(pass.goal);
}

FUNCTION(transfer_state) {
    Mailbox *box;
    Transfer *transfer;
    PARSE("O&O&", as_mailbox, &box, as_transfer, &transfer);
    /* A stream wakes no thread as it ends a transfer, so the mailbox's threads may not know yet. */
    if (transfer->stage == ENQUEUED || (transfer->stage != ENDED && box->guard->failure)) {
        LOCKED (box) {
            if (box->guard->failure || has_passed(transfer->end)) mailbox_refresh(box);
        }
    }
    return state_of(transfer);
}

FUNCTION_OF(transfer_peer, capsule) {
    Transfer *transfer;
    return as_transfer(capsule, &transfer) ? PyLong_FromLong(transfer->peer) : NULL;
}

FUNCTION(transfer_progress) {
    Mailbox *box;
    Transfer *transfer;
    bool is_matched = false, is_ready = false;
    int64_t moved_at = 0;
    PARSE("O&O&", as_mailbox, &box, as_transfer, &transfer);
    LOCKED (box) {
        bool is_open = transfer->stage == POSTED;
        is_matched = !is_open || transfer->is_placed || transfer->message;
        is_ready = is_open && has_passed(transfer->start);
        moved_at = box->is_closed ? 0 : transfer_moved_at(box, transfer);
    }
    return Py_BuildValue("NNd", PyBool_FromLong(is_matched), PyBool_FromLong(is_ready),
                         (double)moved_at / 1e9);
}

FUNCTION(transfer_abandon) {
    Mailbox *box;
    Transfer *transfer;
    PARSE("O&O&", as_mailbox, &box, as_transfer, &transfer);
    LOCKED (box) {
        /* The peer's last words may have come since the last pass, and may end the transfer. */
        mailbox_refresh(box);
        mailbox_abandon(box, transfer);
        mailbox_refresh(box);
    }
    Py_RETURN_NONE;
}

FUNCTION(mailbox_counts) {
    Mailbox *box;
    int rank;
    uint64_t sent = 0, received = 0;
    PARSE("O&i", as_mailbox, &box, &rank);
    LOCKED (box) {
        Peer *peer = box->peers[rank];
        sent = peer ? peer->posted_sends : 0;
        received = peer ? peer->offers_received : 0;
    }
    return Py_BuildValue("KK", (unsigned long long)sent, (unsigned long long)received);
}

FUNCTION(mailbox_totals) {
    Mailbox *box;
    Totals totals = {0};
    PARSE("O&", as_mailbox, &box);
    unsigned long long succeeded = 0;
    LOCKED (box) totals = box->totals, succeeded = box->succeeded;
    return Py_BuildValue("KKKK", (unsigned long long)totals.crossed,
                         (unsigned long long)totals.staged, (unsigned long long)totals.spilled,
                         succeeded);
}

FUNCTION(mailbox_log) {
    Mailbox *box;
    PARSE("O&", as_mailbox, &box);
    LoggedTransfer *log = malloc(sizeof box->log);
    if (!log) return PyErr_NoMemory();
    uint64_t end = 0;
    LOCKED (box) memcpy(log, box->log, sizeof box->log), end = box->succeeded;
    PyObject *list = PyList_New(0);
    for (uint64_t i = end < LOGGED_TRANSFERS ? 0 : end - LOGGED_TRANSFERS; list && i < end; i++) {
        const LoggedTransfer *each = &log[i % LOGGED_TRANSFERS];
        PyObject *entry = Py_BuildValue(
            "NiLKLLL", PyBool_FromLong(each->sends), each->peer, (long long)each->tag,
            (unsigned long long)each->bytes, (long long)(each->made_at / MICROSECOND),
            (long long)(each->waited_ns / MICROSECOND), (long long)(each->ended_at / MICROSECOND));
        if (!append_new(list, entry)) Py_CLEAR(list);
    }
    free(log);
    return list;
}

FUNCTION(transfer_times) {
    Mailbox *box;
    Transfer *transfer;
    int64_t made_at = 0, waited_ns = 0;
    PARSE("O&O&", as_mailbox, &box, as_transfer, &transfer);
    LOCKED (box) {
        made_at = transfer->made_at;
        waited_ns = transfer->waited_ns;
        /* No caller waits for a transfer that a stream follows, or that a graph has reached. */
        if (transfer->is_timed && transfer->moved_at) waited_ns += now_ns() - transfer->moved_at;
    }
    return Py_BuildValue("{sLsL}", "made", (long long)(made_at / MICROSECOND), "waited",
                         (long long)(waited_ns / MICROSECOND));
}

FUNCTION(mailbox_fault) {
    Mailbox *box;
    Fault fault = {0};
    Stream failure = {0};
    PARSE("O&", as_mailbox, &box);
    LOCKED (box) {
        fault = box->fault;
        failure = box->copier.failure;
    }
    if (!fault.kind) Py_RETURN_NONE;
    return Py_BuildValue("iiLKKzi", (int)fault.kind, fault.peer, (long long)fault.tag,
                         (unsigned long long)fault.sent, (unsigned long long)fault.expected,
                         failure.failed ? failure.failed->name : NULL, failure.status);
}

FUNCTION(mailbox_await_ending) {
    Mailbox *box;
    unsigned seen;
    int64_t limit;
    PARSE("O&IO&", as_mailbox, &box, &seen, as_ns, &limit);
    WITHOUT_GIL(counter_sleep(&box->endings, seen, limit));
    return PyLong_FromUnsignedLong(box->endings.value);
}

FUNCTION(mailbox_serve) {
    Mailbox *box;
    PARSE("O&", as_mailbox, &box);
    LOCKED (box) mailbox_serve(box);
    Py_RETURN_NONE;
}

FUNCTION(mailbox_close) {
    Mailbox *box;
    bool is_idle = false;
    PARSE("O&", as_mailbox, &box);
    LOCKED (box) is_idle = mailbox_close(box);
    return PyBool_FromLong(is_idle);
}

FUNCTION(mailbox_free) {
    Mailbox *box;
    PARSE("O&", as_mailbox, &box);
    LOCKED (box) mailbox_free(box);
    Py_RETURN_NONE;
}

FUNCTION_OF(streams_must_not_wait, isolates_streams) {
    return PyBool_FromLong(demands[PRESSING] || (demands[PATIENT] && isolates_streams != Py_True));
}

FUNCTION(set_early_limit) {
    long long bytes;
    PARSE("L", &bytes);
    early_limit = bytes;
    Py_RETURN_NONE;
}

FUNCTION(can_read_process) {
    int pid;
    PARSE("i", &pid);
    /* The kernel checks the permission before it finds that nothing is mapped at address 0. */
    struct iovec own = {&(char){0}, 1}, theirs = {NULL, 1};
    return PyBool_FromLong(process_vm_readv(pid, &own, 1, &theirs, 1, 0) < 0 && errno == EFAULT);
}

int mailboxes_init(PyObject *module) {
    static PyMethodDef functions[] = {
        METHOD(mailbox_new),       METHOD(mailbox_attach),
        METHOD(mailbox_counts),    METHOD(mailbox_totals),
        METHOD(mailbox_fault),     METHOD(mailbox_await_ending),
        METHOD(mailbox_serve),     METHOD(mailbox_close),
        METHOD(mailbox_free),      METHOD(transfer_new),
        METHOD(transfer_start),    METHOD(transfers_launch),
        METHOD(placement_is_idle), METHOD(piece_bytes),
        METHOD(transfer_wait),     METHOD(transfer_state),
        METHOD_OF(transfer_peer),  METHOD(transfer_progress),
        METHOD(transfer_abandon),  METHOD_OF(streams_must_not_wait),
        METHOD(set_early_limit),   METHOD(can_read_process),
        METHOD(mailbox_log),       METHOD(transfer_times),
        {NULL, NULL, 0, NULL},
    };
    return PyModule_AddFunctions(module, functions) || PyModule_AddIntMacro(module, ANY_RANK) ||
           PyModule_AddIntMacro(module, ENQUEUED) || PyModule_AddIntMacro(module, ENDED) ||
           PyModule_AddIntMacro(module, FAILED) || PyModule_AddIntMacro(module, WRONG_SIZE) ||
           PyModule_AddIntMacro(module, WRONG_PROTOCOL) ||
           PyModule_AddIntMacro(module, OUT_OF_MEMORY) ||
           PyModule_AddIntMacro(module, EAGER_BYTES) ||
           PyModule_AddIntMacro(module, MOST_CAPTURED_TRANSFERS) ||
           PyModule_AddIntMacro(module, TRANSFER_THREADS) ||
           PyModule_AddIntMacro(module, PLACEMENT_BYTES);
}
