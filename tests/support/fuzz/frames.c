/* For coverage-guided fuzzing, from the repository's root:
 *
 *   clang -g -O1 -D_GNU_SOURCE -Ihetccl/csrc -fsanitize=fuzzer,address,undefined \
 *       -fno-sanitize-recover=all tests/support/fuzz/frames.c hetccl/csrc/{channel,pacer,system}.c -o frames
 *   ./frames -max_len=600 -max_total_time=120
 */
#include "frames.h"

#include <sys/socket.h>

#include "../../csrc/check.h"

/* The pump's flows, with its sockets replaced. */
static ssize_t scripted_recv(int socket, void *buffer, size_t wanted, int flags);
#define recv scripted_recv
#define shutdown(socket, how) ((void)0)
#include "flow.c"

void pump_wake_sender(int stripe) {}
void pump_read_last_acks(Pump *pump) {}

enum { QUEUE_FRAMES = 16 };

typedef struct {
    Frame frames[QUEUE_FRAMES], current;
    size_t queued, taken; /* bytes of frames; bodies are endless, and are noted but not written */
    size_t ready;
    int error;
    bool hung_up;
} Socket;

/* What has been written to a slot since the rank last had it. */
typedef struct {
    size_t start[FUZZ_SOCKETS], end[FUZZ_SOCKETS];
    Frame frames[FUZZ_SOCKETS];
} Writes;

static char slots[RING_SLOTS][FUZZ_SLOT];
static struct {
    LinkPage page;
    Link link;
    Socket sockets[FUZZ_SOCKETS];
    Writes writes[RING_SLOTS];
    Descriptor delivered[RING_SLOTS];
    uint32_t checked;
    const uint8_t *script, *script_end;
} play;

static void note_body(int socket, uintptr_t buffer, size_t wanted, size_t got) {
    const Frame *frame = &play.sockets[socket].current;
    size_t slot = frame->number % RING_SLOTS, start = buffer - (uintptr_t)slots[slot];
    CHECK(start < FUZZ_SLOT && wanted <= FUZZ_SLOT - start);
    /* The slot is this message's, and the rank is not reading it. */
    CHECK(frame->number - play.link.received < RING_SLOTS);
    CHECK(reached(frame->number, play.link.rx->filled.value));
    Writes *writes = &play.writes[slot];
    if (!writes->end[socket]) writes->start[socket] = writes->end[socket] = start;
    CHECK(start == writes->end[socket]);
    writes->end[socket] += got;
    writes->frames[socket] = *frame;
}

static ssize_t scripted_recv(int index, void *buffer, size_t wanted, int flags) {
    Socket *socket = &play.sockets[index];
    CHECK(wanted);
    bool in_frame = (uintptr_t)buffer - (uintptr_t)play.link.pump < sizeof(Pump);
    size_t got = wanted < socket->ready ? wanted : socket->ready;
    if (in_frame && socket->taken == socket->queued) got = 0;
    if (!got) {
        errno = socket->error ? socket->error : EAGAIN;
        return socket->hung_up ? 0 : -1;
    }
    if (in_frame) {
        CHECK(socket->taken % sizeof(Frame) + wanted == sizeof(Frame));
        socket->current = socket->frames[socket->taken / sizeof(Frame) % QUEUE_FRAMES];
        memcpy(buffer, (char *)&socket->current + socket->taken % sizeof(Frame), got);
        socket->taken += got;
    } else {
        note_body(index, (uintptr_t)buffer, wanted, got);
    }
    socket->ready -= got;
    return (ssize_t)got;
}

/* A delivered message has each of its bytes once, all from frames that describe it alike. */
static void check_deliveries(void) {
    for (; play.checked != play.link.rx->filled.value; play.checked++) {
        CHECK(play.checked - play.link.received < RING_SLOTS);
        const Descriptor *descriptor = ring_descriptor(play.link.rx, play.checked);
        Writes *writes = &play.writes[play.checked % RING_SLOTS];
        size_t covered = 0;
        for (int socket = 0; socket < FUZZ_SOCKETS; socket++) {
            if (!writes->end[socket]) continue;
            CHECK(writes->start[socket] == covered &&
                  writes->frames[socket].number == play.checked);
            CHECK(!memcmp(&writes->frames[socket].descriptor, descriptor, sizeof *descriptor));
            covered = writes->end[socket];
        }
        CHECK(covered == descriptor->length);
        *writes = (Writes){0};
        play.delivered[play.checked % RING_SLOTS] = *descriptor;
    }
}

static uint8_t next_byte(void) { return play.script < play.script_end ? *play.script++ : 0; }

static void queue_frame(Socket *socket, bool raw) {
    Frame frame = {0};
    if (raw) {
        for (size_t i = 0; i < sizeof frame; i++) ((uint8_t *)&frame)[i] = next_byte();
    } else {
        frame.number = COUNTER_START + next_byte();
        frame.descriptor.length = next_byte() % 8u * FUZZ_STRIPE;
        frame.descriptor.length += (uint32_t)(int8_t)next_byte();
        frame.descriptor.tag = next_byte();
    }
    if (socket->queued - socket->taken > (QUEUE_FRAMES - 1) * sizeof frame) return;
    socket->frames[socket->queued / sizeof frame % QUEUE_FRAMES] = frame;
    socket->queued += sizeof frame;
}

static void read_socket(int socket, size_t ready) {
    Flow *flow = &play.link.pump->flows[RECEIVE][socket];
    play.sockets[socket].ready = ready;
    flow->data.is_blocked = false;
    for (int turns = 0; flow_advance(flow, RECEIVE) == MOVED; turns++) {
        CHECK(turns < 2 * QUEUE_FRAMES + 4);
        check_deliveries();
    }
    check_deliveries();
}

static void consume(void) {
    Link *link = &play.link;
    if (link->received == play.checked) return;
    CHECK(!memcmp(ring_descriptor(link->rx, link->received),
                  &play.delivered[link->received % RING_SLOTS], sizeof(Descriptor)));
    link_release(link);
}

static void act(Action action, int socket, int sockets) {
    switch (action) {
        case RAW_FRAME:
        case NEAR_FRAME:
            queue_frame(&play.sockets[socket], action == RAW_FRAME);
            break;
        case READ_SOME: {
            size_t amount = next_byte();
            read_socket(socket, amount < 128 ? amount : (amount - 127) << 12);
            break;
        }
        case READ_ALL:
            read_socket(socket, SIZE_MAX);
            break;
        case READ_ALL_SOCKETS:
            for (int k = 0; k < sockets; k++) read_socket((socket + k) % sockets, SIZE_MAX);
            break;
        case CONSUME:
            consume();
            break;
        case HANG_UP:
            play.sockets[socket].hung_up = true;
            break;
        case SOCKET_ERROR:
            play.sockets[socket].error = next_byte() % 2 ? EINTR : ECONNRESET;
    }
}

Outcome play_frames(const uint8_t *script, size_t size) {
    memset(&play, 0, sizeof play);
    play.script = script;
    play.script_end = script + size;
    play.checked = COUNTER_START;
    link_page_init(&play.page);
    play.link = (Link){.page = &play.page,
                       .tx = play.page.rings,
                       .rx = play.page.rings + 1,
                       .rx_slots = (char *)slots,
                       .slot_bytes = FUZZ_SLOT,
                       .received = COUNTER_START};
    int sockets = 1 + next_byte() % FUZZ_SOCKETS;
    CHECK(play.link.pump = flows_new(&play.link, sockets, FUZZ_STRIPE));
    for (int k = 0; k < sockets; k++) {
        Flow *flow = &play.link.pump->flows[RECEIVE][k];
        flow->data.fd = k, flow->data.is_usable = true;
    }
    while (play.script < play.script_end) {
        uint8_t byte = next_byte();
        act(byte % (1 << ACTION_BITS), (byte >> ACTION_BITS) % sockets, sockets);
    }
    flows_free(play.link.pump);
    return (Outcome){play.checked - COUNTER_START, (int)play.page.failed};
}

int LLVMFuzzerTestOneInput(const uint8_t *script, size_t size) {
    play_frames(script, size);
    return 0;
}
