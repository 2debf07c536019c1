/* Booking reserves the numbers of the messages that a device's stream will send and receive.
 *
 * An ordinary call books when it is enqueued. A captured call only counts its messages from a base,
 * and each replay of its graph books them all. */
#pragma once
#include "program.h"
#include "table.h"

/* A link's messages in one call, or in one replay of a graph. */
typedef struct {
    Link *link;
    uint32_t sent, received;
    uint64_t calls, bytes_sent, bytes_received; /* for the statistics */
} Booking;

/* Reserves numbers for messages on a link, and returns the first in each direction.
 *
 * This is done before any step is enqueued. A long plan can fill the driver's queue, which then
 * drains only if pumps and proxies already expect the messages. */
Booking book_messages(Booking wanted);

/* Where a call lies in a graph that captures it. */
typedef struct {
    uint64_t bases, alarm;  /* as in Table */
    uint32_t earlier_calls; /* the group's, that have tables */
    /* For each of the call's channels: its base, and the graph's earlier messages and bytes on it.
     * queue_run adds the call's own. */
    struct {
        uint64_t base, messages, bytes;
    } *channels;
    Opening *opening; /* for queue_run to fill in, with a message that counts from the base */
} Capture;

/* Adds a captured call's messages on one channel to its graph's. Returns the first one's number,
 * counted from the channel's base. */
static inline uint32_t capture_messages(const Capture *capture, size_t channel, uint32_t messages,
                                        uint64_t bytes) {
    uint32_t first = (uint32_t)capture->channels[channel].messages;
    capture->channels[channel].messages += messages;
    capture->channels[channel].bytes += bytes;
    return first;
}

/* Books a task's messages, or counts them if `capture` is not NULL. Puts the first number of each
 * channel in `firsts`, and returns the task's senders, as an Opening has them. */
uint64_t book_task(const Task *task, const Capture *capture, uint32_t *firsts);

/* Tells the watchdog how it can see that the stream has reached each of a replay's calls. `number`
 * is that of the first. This must come before book_replay. */
void watch_replay(Guard *guard, uint32_t number, const Opening *openings, size_t count);

/* Books a replay's messages, and has `writer` set the bases from which its tables count. `number`
 * is that of the last call before the replay. */
void book_replay(TableWriter *writer, uint64_t bases, uint32_t number, const Booking *bookings,
                 size_t count);
