#include "pacer.h"

#include <linux/sockios.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/ioctl.h>

#define WINDOW_NS (700 * MICROSECOND)
/* After this long with no other traffic, bulk traffic is not held back at all. */
#define QUIET_NS (1000 * MILLISECOND)
/* A socket that has moved nothing for this long is not using the network, so is not counted. */
#define STALL_NS (10 * MILLISECOND)
/* However busy the other links are, bulk traffic gets one window this often: about 1% of the
 * network's rate. */
#define HUNGER_NS (100 * MILLISECOND)
#define SAMPLE_NS (10 * MILLISECOND)

/* The bytes in all sockets' send queues, and whether any link that is not bulk is in use. */
typedef struct {
    int64_t queued, bulk_queued, bulk_delivered;
    bool is_shared;
} Load;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Outlet *outlets;
static struct {
    double rate; /* bytes a nanosecond */
    int64_t asked_at, allowed_at, sample_bytes, sample_ns;
    bool was_alone;
} pace;

void pacer_add(Outlet *outlet) {
    pthread_mutex_lock(&lock);
    outlet->next = outlets;
    outlets = outlet;
    pthread_mutex_unlock(&lock);
}

void pacer_remove(Outlet *outlet) {
    pthread_mutex_lock(&lock);
    Outlet **entry = &outlets;
    while (*entry && *entry != outlet) entry = &(*entry)->next;
    if (*entry) *entry = outlet->next;
    pthread_mutex_unlock(&lock);
}

void pacer_move(Outlet *outlet, int socket) {
    pthread_mutex_lock(&lock);
    outlet->socket = socket;
    outlet->delivered = outlet->written;
    pthread_mutex_unlock(&lock);
}

void pacer_forget_all(void) {
    pthread_mutex_init(&lock, NULL);
    outlets = NULL;
}

static Load current_load(const Outlet *asking, int64_t now) {
    Load load = {0};
    for (Outlet *outlet = outlets; outlet; outlet = outlet->next) {
        int64_t written = outlet->written, written_at = outlet->written_at;
        load.is_shared |= !outlet->is_bulk && written && now - written_at < QUIET_NS;
        int queued = 0;
        if (written == outlet->delivered) continue;
        ioctl(outlet->socket, SIOCOUTQ, &queued);
        if (written - queued > outlet->delivered) {
            if (outlet->is_bulk) load.bulk_delivered += written - queued - outlet->delivered;
            outlet->delivered = written - queued;
            outlet->delivered_at = now;
        }
        bool moves = now - outlet->delivered_at < STALL_NS || now - written_at < STALL_NS;
        if (!moves && outlet != asking) continue;
        load.queued += queued;
        if (outlet->is_bulk) load.bulk_queued += queued;
    }
    return load;
}

/* Updates the estimate of the network's rate. Time counts only if bulk traffic had bytes to send
 * and had the network nearly to itself. */
static void measure(Load load, int64_t now) {
    int64_t elapsed = now - pace.asked_at;
    bool is_alone = load.queued - load.bulk_queued <= load.bulk_queued / 4;
    if (is_alone && pace.was_alone && (load.bulk_queued || elapsed < 2 * WINDOW_NS)) {
        pace.sample_bytes += load.bulk_delivered;
        pace.sample_ns += elapsed;
    }
    pace.asked_at = now, pace.was_alone = is_alone;
    if (pace.sample_ns < SAMPLE_NS) return;
    pace.rate = (pace.rate + (double)pace.sample_bytes / (double)pace.sample_ns) / 2;
    pace.sample_bytes = pace.sample_ns = 0;
}

/* How many bytes the send queues may hold. The window includes a round trip, since bytes in flight
 * on a long path delay nobody. It is at least three segments, since TCP delays its acknowledgements
 * below two. */
static int64_t window_of(const Outlet *outlet) {
    struct tcp_info info = {0};
    getsockopt(outlet->socket, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
    int64_t window = (int64_t)(pace.rate * (double)(WINDOW_NS + info.tcpi_min_rtt * MICROSECOND));
    int64_t least = 3 * (int64_t)info.tcpi_snd_mss + (16 << 10);
    return window > least ? window : least;
}

size_t pacer_allowance(Outlet *outlet, size_t wanted) {
    pthread_mutex_lock(&lock);
    int64_t now = now_ns(), room = (int64_t)wanted;
    Load load = current_load(outlet, now);
    measure(load, now);
    if (load.is_shared) {
        int64_t window = window_of(outlet);
        int64_t free =
            window - (now - pace.allowed_at > HUNGER_NS ? load.bulk_queued : load.queued);
        if (free < room) room = free < window / 4 ? 0 : free;
    }
    if (room) pace.allowed_at = now;
    pthread_mutex_unlock(&lock);
    return (size_t)room;
}
