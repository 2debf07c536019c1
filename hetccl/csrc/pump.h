/* A pump moves one link's messages over TCP. A long message is cut into stripes, which go over the
 * link's sockets in parallel.
 *
 * The process's k-th sending thread and k-th receiving thread serve socket k of every link, so more
 * links need no more threads. A thread ends with the last pump that uses it.
 *
 * An inline link has one stripe and no receiving thread: the rank moves its messages
 * while it waits. The sending thread only finishes the sends that a call leaves behind. */
#pragma once
#include "channel.h"

enum { MAX_SOCKETS = 16 };
/* A message of this size or more may be lent: the pump sends it straight from the tensor, and the
 * call waits for that. A shorter message is cheaper to copy into a slot. */
enum { LEND_BYTES = 64 << 10 };

typedef struct Pump Pump;

/* Starts a pump for a link with `count` stripes. It has twice as many sockets: one for each stripe,
 * and then one for each stripe's acknowledgements (flow.h). It gets them from `pump_resume`.
 * Returns NULL and sets errno on failure. */
Pump *pump_start(Link *link, int count, uint32_t least_stripe_bytes);
void pump_stop(Pump *pump);
int pump_socket_count(const Pump *pump);

/* A socket that breaks only makes the pump wait, until its owner calls these three. */

/* Stops using a socket, and gives the number of bytes that the peer need not send again. Returns
 * false if the link has failed or ended. */
bool pump_suspend(Pump *pump, int index, uint64_t *received);
/* Goes on with a non-blocking socket, which the caller still owns, from the byte that the peer's
 * `pump_suspend` gave. If this end cannot have sent just those, fails the link and returns false.
 */
bool pump_resume(Pump *pump, int index, int fd, uint64_t peer_received);
/* Says that the peer has gone. The link closes once what the sockets hold has been read. */
void pump_end(Pump *pump, int index);

/* Says that the thread which makes those calls, the mender, is able to run. */
void pump_note_mender(void);

/* Whether the sockets have taken all of the link's messages. */
bool pump_has_written_all(Pump *pump);

/* Sends, on the calling thread, as much as the first socket will take. Returns true if nothing is
 * left for the sending thread. */
bool pump_push(Pump *pump);

/* Marks a slot as filled on any link, and gets its message sent. This thread sends a short tcp
 * message itself, since waking a pump would take longer. */
void pump_hand_over(Link *link, Descriptor descriptor);

/* The same for a message that is still at `source`, which the caller may change afterwards. If this
 * thread can send it at once, the pump's copy for resending is the only one made. */
void pump_hand_over_from(Link *link, Descriptor descriptor, const char *source);

/* Whether `pump_hand_over_from` can save a copy of a message of that size. */
bool pump_sends_at_once(const Link *link, size_t bytes);

/* Moves what it can on the inline links in a guard's list. If nothing moves and the counter is
 * short of `target`, it waits up to `ns` for a socket. Only one thread may call this at a time. */
void pump_progress(Link *links, Counter *counter, uint32_t target, int64_t ns);

/* Waits for any sendmsg that is under way. If the link has failed, no more will follow. */
void pump_settle(Pump *pump);

/* Handlers for pthread_atfork: before the fork, in the parent, and in the child. In the child,
 * pumps move nothing but can still be stopped. */
void pump_before_fork(void);
void pump_after_fork(void);
void pump_forget_all(void);
