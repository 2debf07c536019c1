/* How late the RDMA proxy and the TCP pump see a slot that a device fills after long compute.
 *
 * This thread plays the device, whose write to a counter wakes no thread. The proxy's time ends
 * when its native wait returns, and the pump's when the message reaches a local socket.
 *
 *     gcc -O2 -D_GNU_SOURCE -pthread -Ihetccl/csrc bench/wake_delay.c \
 *         hetccl/csrc/{channel,flow,pacer,pump,relay,system}.c -o wake_delay && ./wake_delay */
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

#include "pump.h"
#include "relay.h"

enum { TRIALS = 61, SLOT_BYTES = 64 };

static void *wait_as_the_proxy(void *relay) {
    relays_sleep(&(Relay *){relay}, 1, -1);
    return (void *)(intptr_t)now_ns();
}

static int64_t delay(bool by_pump, bool has_a_core, int64_t compute_ns) {
    static char slots[RING_SLOTS * SLOT_BYTES];
    LinkPage page = {0};
    link_page_init(&page);
    Link link = {&page,
                 &page.rings[0],
                 &page.rings[1],
                 slots,
                 slots,
                 SLOT_BYTES,
                 .spins = has_a_core,
                 .streamed = true,
                 .doorbell = -1,
                 .sent = COUNTER_START + 1,
                 .received = COUNTER_START};
    link.tx->booked = link.sent;
    Relay relay = {&page, link.tx, link.rx, COUNTER_START, COUNTER_START, has_a_core};
    int sockets[2];
    pthread_t proxy;
    Pump *pump = NULL;
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, sockets)) abort();
    if (by_pump ? !(pump = pump_start(&link, 1, 1)) || !pump_resume(pump, 0, sockets[0], 0)
                : pthread_create(&proxy, NULL, wait_as_the_proxy, &relay))
        abort();
    nanosleep(&(struct timespec){0, compute_ns}, NULL);
    int64_t filled_at = now_ns(), seen_at;
    link.tx->filled.value = link.sent;
    if (by_pump) {
        poll(&(struct pollfd){sockets[1], POLLIN, 0}, 1, -1);
        seen_at = now_ns();
        pump_stop(pump);
    } else {
        void *result;
        pthread_join(proxy, &result);
        seen_at = (intptr_t)result;
    }
    close(sockets[0]);
    close(sockets[1]);
    return seen_at - filled_at;
}

static int compare(const void *one, const void *other) {
    return (*(int64_t *)one > *(int64_t *)other) - (*(int64_t *)one < *(int64_t *)other);
}

int main(void) {
    puts("Microseconds late after 28 to 36 ms of compute: the median, and the 90th percentile.");
    for (int by_pump = 0; by_pump < 2; by_pump++) {
        for (int has_a_core = 0; has_a_core < 2; has_a_core++) {
            int64_t delays[TRIALS];
            /* The compute varies, so that it does not always end at one point between two polls. */
            for (int trial = 0; trial < TRIALS; trial++)
                delays[trial] =
                    delay(by_pump, has_a_core, (28 + 8.0 * trial / TRIALS) * MILLISECOND);
            qsort(delays, TRIALS, sizeof *delays, compare);
            printf("%-5s %-16s %8.1f %8.1f\n", by_pump ? "pump" : "proxy",
                   has_a_core ? "a core to spare" : "no core to spare", delays[TRIALS / 2] / 1e3,
                   delays[TRIALS * 9 / 10] / 1e3);
        }
    }
}
