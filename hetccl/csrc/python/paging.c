/* Python bindings for hetccl.kv's engine: copies of pages, and a thread's use of whole rings. */
#include "binding.h"

#include <errno.h>

#include "../pages.h"
#include "../pool.h"

FUNCTION(pages_copy) {
    const char *packed;
    Py_ssize_t bytes;
    int pid, error;
    long long words[COPY_WORDS];
    PARSE("y#i", &packed, &bytes, &pid);
    if (bytes != sizeof words) return PyErr_Format(PyExc_ValueError, "a copy of %zd bytes", bytes);
    memcpy(words, packed, sizeof words);
    WITHOUT_GIL(error = pages_copy(words, pid));
    if (!error) Py_RETURN_NONE;
    errno = error;
    return PyErr_SetFromErrno(PyExc_OSError);
}

FUNCTION(pages_pool_resize) {
    int threads;
    PARSE("i", &threads);
    WITHOUT_GIL(pool_resize(FOR_PAGES, threads));
    Py_RETURN_NONE;
}

FUNCTION(link_room_ahead) {
    Link *link;
    unsigned ahead;
    PARSE("O&I", as_link, &link, &ahead);
    if (!reached(link->tx->drained.value, link_room_target(link) + ahead)) Py_RETURN_NONE;
    return PyLong_FromVoidPtr(link_slot(link, link->tx_slots, link->sent + ahead));
}

FUNCTION(link_peek_ahead) {
    Link *link;
    unsigned ahead;
    PARSE("O&I", as_link, &link, &ahead);
    uint32_t number = link->received + ahead;
    if (!reached(link->rx->filled.value, number + 1)) Py_RETURN_NONE;
    Descriptor d = *ring_descriptor(link->rx, number);
    if (d.length > link->slot_bytes || link->page->failed)
        return PyErr_Format(PyExc_ConnectionError, "its link has failed");
    unsigned long long slot = (uintptr_t)link_slot(link, link->rx_slots, number);
    return Py_BuildValue("KILK", slot, d.length, (long long)d.tag, (unsigned long long)d.total);
}

/* Adds the counter that each of the links waits for. Returns 1 if one of them need not wait, and
 * -1 with an exception set. */
static int add_links(Sleep *sleep, PyObject *links, bool sends) {
    for (Py_ssize_t index = 0; index < PyList_Size(links); index++) {
        Link *link;
        if (!as_link(PyList_GetItem(links, index), &link)) return -1;
        sleep_add(sleep, sends ? &link->tx->drained : &link->rx->filled);
        if (sends ? link_has_room(link) : link_has_message(link)) return 1;
    }
    return 0;
}

static bool has_changed(const Sleep *sleep) {
    for (size_t i = 0; i < sleep->count && i < MOST_SLEEP_COUNTERS; i++)
        if (sleep->counters[i]->value != sleep->seen[i]) return true;
    return false;
}

static void yield_then_sleep(const Sleep *sleep, int64_t yielding_ns, int64_t ns) {
    int64_t start = now_ns(), waited = 0;
    for (; waited < yielding_ns && waited < ns && try_yield(); waited = now_ns() - start)
        if (has_changed(sleep)) return;
    if (waited < ns) sleep_run(sleep, ns - waited, sleep->count > 1 ? 200 * MICROSECOND : ns);
}

FUNCTION(links_sleep) {
    void *bell;
    unsigned seen;
    PyObject *sending, *receiving;
    int64_t yielding_ns, ns;
    PARSE("O&IO!O!O&O&", as_address, &bell, &seen, &PyList_Type, &sending, &PyList_Type, &receiving,
          as_ns, &yielding_ns, as_ns, &ns);
    Sleep sleep = {.count = 1, .counters = {bell}, .seen = {seen}};
    int found = add_links(&sleep, sending, true);
    if (!found) found = add_links(&sleep, receiving, false);
    if (found < 0) return NULL;
    if (!found) WITHOUT_GIL(yield_then_sleep(&sleep, yielding_ns, ns));
    Py_RETURN_NONE;
}

PyMethodDef paging_functions[] = {
    METHOD(pages_copy),      METHOD(pages_pool_resize), METHOD(link_room_ahead),
    METHOD(link_peek_ahead), METHOD(links_sleep),       {NULL, NULL, 0, NULL},
};
