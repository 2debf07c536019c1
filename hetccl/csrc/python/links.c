/* Python bindings for links and pumps. */
#include "binding.h"

#include "../pump.h"

FUNCTION(page_init) {
    void *page;
    PARSE("O&", as_address, &page);
    link_page_init(page);
    Py_RETURN_NONE;
}

FUNCTION(link_new) {
    void *page, *tx_slots, *rx_slots;
    Py_ssize_t slot_bytes;
    int side, peer, polled, spins, trades, lifeline;
    PyObject *owners;
    Link *link;
    PARSE("O&pO&O&nipppiO", as_address, &page, &side, as_address, &tx_slots, as_address, &rx_slots,
          &slot_bytes, &peer, &polled, &spins, &trades, &lifeline, &owners);
    PyObject *capsule = create("Link", sizeof *link, owners, &link);
    if (!capsule) return NULL;
    Ring *rings = ((LinkPage *)page)->rings;
    *link = (Link){
        .page = page,
        .tx = &rings[side],
        .rx = &rings[!side],
        .tx_slots = tx_slots,
        .rx_slots = rx_slots,
        .slot_bytes = (size_t)slot_bytes,
        .peer = peer,
        .polled = polled,
        .spins = spins,
        .trades = trades,
        .doorbell = -1,
        .lifeline = lifeline,
        .sent = COUNTER_START,
        .received = COUNTER_START,
    };
    return capsule;
}

FUNCTION(link_counts) {
    Link *link;
    PARSE("O&", as_link, &link);
    return Py_BuildValue("II", (uint32_t)link->sent, (uint32_t)link->received);
}

FUNCTION(link_set_doorbell) {
    Link *link;
    int doorbell;
    PARSE("O&i", as_link, &link, &doorbell);
    link->doorbell = doorbell;
    Py_RETURN_NONE;
}

FUNCTION(link_room) {
    Link *link;
    PARSE("O&", as_link, &link);
    if (!link_has_room(link)) Py_RETURN_NONE;
    return PyLong_FromVoidPtr(link_tx_slot(link));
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
    if (!link_has_message(link)) Py_RETURN_NONE;
    Descriptor d = *ring_descriptor(link->rx, link->received);
    /* Over shared memory and RDMA, nothing has yet checked what the peer wrote. */
    if (d.length > link->slot_bytes) {
        link_page_fail(link->page);
        Py_RETURN_NONE;
    }
    uintptr_t slot = (uintptr_t)link_rx_slot(link);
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
    return PyBool_FromLong(link->rx->closed);
}

FUNCTION(link_flushed) {
    Link *link;
    PARSE("O&", as_link, &link);
    if (link->doorbell < 0 || link->rx->closed || link->page->failed) Py_RETURN_TRUE;
    bool is_flushed = link->tx->drained.value == link->sent;
    if (link->pump) WITHOUT_GIL(is_flushed = pump_has_written_all(link->pump));
    return PyBool_FromLong(is_flushed);
}

FUNCTION(pump_start) {
    Link *link;
    int count, least_stripe_bytes, is_inline = 0, is_bulk = 0;
    PARSE("O&ii|pp", as_link, &link, &count, &least_stripe_bytes, &is_inline, &is_bulk);
    if (least_stripe_bytes < 1 || count < 1 || count > (is_inline ? 1 : MAX_SOCKETS))
        return PyErr_Format(PyExc_ValueError, "a link cannot have %d stripes", count);
    link->is_inline = is_inline;
    link->is_bulk = is_bulk;
    Pump *pump = pump_start(link, count, (uint32_t)least_stripe_bytes);
    if (!pump) return PyErr_SetFromErrno(PyExc_OSError);
    /* The pump threads use the link until pump_stop, so keep the arguments alive until then. */
    PyObject *capsule = PyCapsule_New(pump, "Pump", NULL);
    if (!capsule) return NULL;
    Py_INCREF(args);
    PyCapsule_SetContext(capsule, args);
    return capsule;
}

/* The pump in a capsule, if it has a socket with that index. Otherwise raises. */
static Pump *pump_with(PyObject *capsule, int index) {
    Pump *pump = PyCapsule_GetPointer(capsule, "Pump");
    if (!pump || (index >= 0 && index < pump_socket_count(pump))) return pump;
    PyErr_Format(PyExc_ValueError, "the pump has no socket %d", index);
    return NULL;
}

FUNCTION(pump_suspend) {
    PyObject *capsule;
    int index;
    uint64_t received;
    bool goes_on;
    PARSE("Oi", &capsule, &index);
    Pump *pump = pump_with(capsule, index);
    if (!pump) return NULL;
    WITHOUT_GIL(goes_on = pump_suspend(pump, index, &received));
    if (!goes_on) return PyErr_Format(PyExc_ConnectionError, "the link has ended");
    return PyLong_FromUnsignedLongLong(received);
}

FUNCTION(pump_resume) {
    PyObject *capsule;
    int index, fd;
    unsigned long long received;
    PARSE("OiiK", &capsule, &index, &fd, &received);
    Pump *pump = pump_with(capsule, index);
    if (!pump) return NULL;
    bool goes_on;
    WITHOUT_GIL(goes_on = pump_resume(pump, index, fd, received));
    if (goes_on) Py_RETURN_NONE;
    return PyErr_Format(PyExc_ConnectionError, "the peer cannot have received %llu bytes",
                        received);
}

FUNCTION(pump_end) {
    PyObject *capsule;
    int index;
    PARSE("Oi", &capsule, &index);
    Pump *pump = pump_with(capsule, index);
    if (!pump) return NULL;
    WITHOUT_GIL(pump_end(pump, index));
    Py_RETURN_NONE;
}

FUNCTION(pump_note_mender) {
    pump_note_mender();
    Py_RETURN_NONE;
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

PyMethodDef link_functions[] = {
    METHOD(page_init),     METHOD(link_new),     METHOD(link_counts), METHOD(link_set_doorbell),
    METHOD(link_room),     METHOD(link_publish), METHOD(link_peek),   METHOD(link_release),
    METHOD(link_closed),   METHOD(link_flushed), METHOD(pump_start),  METHOD(pump_stop),
    METHOD(pump_suspend),  METHOD(pump_resume),  METHOD(pump_end),    METHOD(pump_note_mender),
    {NULL, NULL, 0, NULL},
};
