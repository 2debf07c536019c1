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

FUNCTION(relay_fill) {
    Relay *relay;
    unsigned count;
    PARSE("O&I", as_relay, &relay, &count);
    if (!relay->page->failed) counter_set(&relay->rx->filled, relay->rx->filled.value + count);
    Py_RETURN_NONE;
}

FUNCTION(relay_drain) {
    Relay *relay;
    unsigned count;
    PARSE("O&I", as_relay, &relay, &count);
    if (!relay->page->failed) counter_set(&relay->tx->drained, relay->tx->drained.value + count);
    Py_RETURN_NONE;
}

FUNCTION(relay_end) {
    Relay *relay;
    int failed;
    PARSE("O&p", as_relay, &relay, &failed);
    if (failed) link_page_fail(relay->page);
    link_page_close(relay->page, relay->rx);
    Py_RETURN_NONE;
}

FUNCTION(relays_news) {
    PyObject *relays;
    PARSE("O!", &PyTuple_Type, &relays);
    PyObject *news = PyList_New(0);
    for (Py_ssize_t index = 0; news && index < PyTuple_Size(relays); index++) {
        Relay *relay;
        if (!as_relay(PyTuple_GetItem(relays, index), &relay)) {
            Py_CLEAR(news);
        } else if (relay_has_news(relay)) {
            uint32_t filled = relay->tx->filled.value, drained = relay->rx->drained.value;
            /* Read last: a stream that was released after a failure fills slots with garbage. */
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
    METHOD(relay_new), METHOD(relay_descriptors), METHOD(relay_fill),   METHOD(relay_drain),
    METHOD(relay_end), METHOD(relays_news),       METHOD(relays_sleep), {NULL, NULL, 0, NULL},
};
