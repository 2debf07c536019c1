/* Python bindings for relays, which the RDMA proxy uses. */
#include "binding.h"

FUNCTION(relay_new) {
    LinkPage *page;
    int side;
    PyObject *owners;
    Relay *relay;
    PARSE("O&pO", as_address, &page, &side, &owners);
    PyObject *capsule = create("Relay", sizeof *relay, owners, &relay);
    if (capsule)
        *relay =
            (Relay){page, &page->rings[side], &page->rings[!side], COUNTER_START, COUNTER_START};
    return capsule;
}

FUNCTION(relay_descriptors) {
    Relay *relay;
    PARSE("O&", as_relay, &relay);
#define OFFSET(ring) (Py_ssize_t)((char *)ring_descriptor(relay->ring, 0) - (char *)relay->page)
    return Py_BuildValue("nnnn", OFFSET(tx), OFFSET(rx), (Py_ssize_t)sizeof relay->tx->slots[0],
                         (Py_ssize_t)sizeof(Descriptor));
}

static PyObject *bump(Relay *relay, Counter *counter) {
    if (!relay->page->failed) counter_set(counter, counter->value + 1);
    Py_RETURN_NONE;
}

FUNCTION_OF(relay_fill, capsule) {
    Relay *relay;
    return as_relay(capsule, &relay) ? bump(relay, &relay->rx->filled) : NULL;
}

FUNCTION_OF(relay_drain, capsule) {
    Relay *relay;
    return as_relay(capsule, &relay) ? bump(relay, &relay->tx->drained) : NULL;
}

FUNCTION(relay_end) {
    Relay *relay;
    int failed;
    PARSE("O&p", as_relay, &relay, &failed);
    if (failed) link_page_fail(relay->page);
    link_page_close(relay->page, relay->rx);
    Py_RETURN_NONE;
}

FUNCTION_OF(relays_news, relays) {
    Py_ssize_t count = PyTuple_Size(relays);
    PyObject *news = count < 0 ? NULL : PyList_New(0);
    for (Py_ssize_t index = 0; news && index < count; index++) {
        Relay *relay;
        if (!as_relay(PyTuple_GetItem(relays, index), &relay)) {
            Py_CLEAR(news);
        } else if (relay_has_news(relay)) {
            uint32_t filled = relay->tx->filled.value, drained = relay->rx->drained.value;
            /* Read `failed` after the counters. A stream that is released after a failure fills
             * slots with garbage, which must not be sent. */
            PyObject *failed = relay->page->failed ? Py_True : Py_False;
            PyObject *entry = Py_BuildValue("nIIO", index, filled - relay->filled,
                                            drained - relay->drained, failed);
            relay->filled = filled;
            relay->drained = drained;
            if (!entry || PyList_Append(news, entry)) Py_CLEAR(news);
            Py_XDECREF(entry);
        }
    }
    return news;
}

FUNCTION(relays_sleep) {
    PyObject *capsules;
    int fd;
    PARSE("O!i", &PyTuple_Type, &capsules, &fd);
    Py_ssize_t count = PyTuple_Size(capsules);
    Relay *relays[count + 1];
    for (Py_ssize_t index = 0; index < count; index++)
        if (!as_relay(PyTuple_GetItem(capsules, index), &relays[index])) return NULL;
    WITHOUT_GIL(relays_sleep(relays, (size_t)count, fd));
    Py_RETURN_NONE;
}

PyMethodDef relay_functions[] = {
    METHOD(relay_new), METHOD(relay_descriptors), METHOD_OF(relay_fill), METHOD_OF(relay_drain),
    METHOD(relay_end), METHOD_OF(relays_news),    METHOD(relays_sleep),  {NULL, NULL, 0, NULL},
};
