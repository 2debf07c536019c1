#include "channel.h"

#include <sched.h>
#include <sys/eventfd.h>

void link_page_init(LinkPage *page) {
    for (int side = 0; side < 2; side++) {
        page->rings[side].filled.value = COUNTER_START;
        page->rings[side].drained.value = COUNTER_START;
        page->rings[side].booked = COUNTER_START;
        for (int slot = 0; slot < RING_SLOTS; slot++)
            page->rings[side].slots[slot].place = (uint32_t)(side * RING_SLOTS + slot);
    }
}

void link_start_meter(Link *link) {
    size_t least = link->slot_bytes / 4;
    if (least < LEAST_METERED_BYTES) least = LEAST_METERED_BYTES;
    link->tx->meter.least_bytes =
        (uint32_t)(least < ALWAYS_METERED_BYTES ? least : ALWAYS_METERED_BYTES);
    link->tx->drained.is_metered = true;
}

void link_update_intake(Link *link) {
    Intake *intake = &link->intake;
    uint64_t bytes = link->counts.bytes[1], ns = link->counts.waited_ns;
    double news = (double)(bytes - intake->counted_bytes), kept = RUN_BYTES / (RUN_BYTES + news);
    intake->bytes = intake->bytes * kept + news;
    intake->ns = intake->ns * kept + (double)(ns - intake->counted_ns);
    intake->counted_bytes = bytes;
    intake->counted_ns = ns;
    intake->rate = (float)(intake->bytes * 1e9 / (intake->ns + 1));
}

/* Tells the ring's meter of the messages that have left, before the rank can reuse their slots. */
static void meter_drained(Ring *ring, uint32_t drained) {
    uint32_t first = ring->drained.value, least = ring->meter.least_bytes;
    if (drained - first > RING_SLOTS) return;
    for (uint32_t number = first; number != drained; number++) {
        uint32_t bytes = ring_descriptor(ring, number)->length & (IS_LENT - 1);
        bool is_queued = !reached(number + 1, ring->filled.value) &&
                         (ring_descriptor(ring, number + 1)->length & (IS_LENT - 1)) >= least;
        if (bytes >= least) meter_note(&ring->meter, bytes, is_queued, now_ns());
    }
}

void counter_set(Counter *counter, uint32_t value) {
    if (counter->is_metered)
        meter_drained((Ring *)((char *)counter - offsetof(Ring, drained)), value);
    atomic_store_explicit(&counter->core, own_core(), memory_order_relaxed);
    counter->value = value;
    if (counter->sleeping) {
        counter->sleeping = 0;
        word_wake(&counter->value);
    }
}

void counter_sleep(Counter *counter, uint32_t seen, int64_t ns) {
    counter->sleeping = 1;
    word_sleep(&counter->value, seen, ns);
}

void sleep_add(Sleep *sleep, Counter *counter) {
    if (sleep->count++ >= MOST_SLEEP_COUNTERS) return;
    sleep->counters[sleep->count - 1] = counter;
    sleep->seen[sleep->count - 1] = counter->value;
}

void sleep_run(const Sleep *sleep, int64_t ns, int64_t poll_ns) {
    if (sleep->count <= MOST_SLEEP_COUNTERS) {
        Word *words[MOST_SLEEP_COUNTERS];
        for (size_t i = 0; i < sleep->count; i++) {
            sleep->counters[i]->sleeping = 1;
            words[i] = &sleep->counters[i]->value;
        }
        if (words_sleep(words, sleep->seen, sleep->count, ns)) return;
    }
    counter_sleep(sleep->counters[0], sleep->seen[0], poll_ns < ns ? poll_ns : ns);
}

void link_ring_doorbell(Link *link) {
    if (link->doorbell < 0) return;
    link->tx->booked = link->sent;
    link->ringers++;
    int doorbell = link->doorbell;
    if (doorbell >= 0) eventfd_write(doorbell, 1);
    link->ringers--;
}

void link_drop_doorbell(Link *link) {
    link->doorbell = -1;
    while (link->ringers) sched_yield();
}

int64_t mover_pause(bool awake, int64_t waited_ns) {
    /* After this long, the delay that sleeping adds is at most 1% of the wait. */
    const int64_t longest_ns = 1000 * MILLISECOND;
    return awake && waited_ns < longest_ns && try_yield() ? 0 : poll_interval(waited_ns);
}

static void wake_all(LinkPage *page) {
    for (int side = 0; side < 2; side++) {
        word_wake(&page->rings[side].filled.value);
        word_wake(&page->rings[side].drained.value);
    }
}

void link_page_close(LinkPage *page, Ring *rx) {
    rx->closed = 1;
    wake_all(page);
}

void link_page_fail(LinkPage *page) {
    page->failed = 1;
    wake_all(page);
}

static uint32_t *place_of(Ring *ring, uint32_t number) {
    return &ring->slots[number % RING_SLOTS].place;
}

static char *slot_of(Link *link, Ring *ring, char *slots, uint32_t number) {
    if (!link->trades) return link_slot(link, slots, number);
    char *first = link->tx_slots < link->rx_slots ? link->tx_slots : link->rx_slots;
    return first + *place_of(ring, number) % (2 * RING_SLOTS) * link->slot_bytes;
}

char *link_tx_slot(Link *link) { return slot_of(link, link->tx, link->tx_slots, link->sent); }
char *link_rx_slot(Link *link) { return slot_of(link, link->rx, link->rx_slots, link->received); }

void link_trade(Link *link) {
    uint32_t *tx = place_of(link->tx, link->sent), *rx = place_of(link->rx, link->received);
    uint32_t empty = *tx;
    *tx = *rx;
    *rx = empty;
    link->traded = true;
}

void link_fill(Link *link, Descriptor descriptor) {
    *ring_descriptor(link->tx, link->sent) = descriptor;
    link->traded = false;
    if (descriptor.length >= LEAST_METERED_BYTES && link->tx->drained.is_metered &&
        link->tx->drained.value == link->sent)
        link->tx->meter.filled_at = now_ns();
    counter_set(&link->tx->filled, ++link->sent);
}

void link_publish(Link *link, Descriptor descriptor) {
    link_fill(link, descriptor);
    link_ring_doorbell(link);
}

void link_release(Link *link) { counter_set(&link->rx->drained, ++link->received); }
