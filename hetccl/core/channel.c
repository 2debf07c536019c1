#include "channel.h"

#include <sys/eventfd.h>

void link_page_init(LinkPage *page) {
    for (int side = 0; side < 2; side++) {
        page->rings[side].filled.value = COUNTER_START;
        page->rings[side].drained.value = COUNTER_START;
    }
}

void counter_set(Counter *counter, uint32_t value) {
    counter->value = value;
    if (counter->sleeping) {
        counter->sleeping = 0;
        word_wake(&counter->value);
    }
}

void link_ring_doorbell(Link *link) {
    if (link->doorbell >= 0) eventfd_write(link->doorbell, 1);
}

void link_mark_closed(Link *link) {
    link->closed = 1;
    word_wake(&link->rx->filled.value);
    word_wake(&link->tx->drained.value);
}

void link_publish(Link *link, Descriptor descriptor) {
    *ring_descriptor(link->tx, link->sent) = descriptor;
    counter_set(&link->tx->filled, ++link->sent);
    link_ring_doorbell(link);
}

void link_release(Link *link) { counter_set(&link->rx->drained, ++link->received); }
