/* Moves a link's messages over TCP. A long message is striped over the link's sockets.
 *
 * Socket k of every link belongs to the process's k-th sending and k-th receiving thread, so the
 * threads do not multiply with the links. Each ends with the last pump that uses it.
 *
 * A driven link has one socket, which only its rank's waits read. Its sending thread only finishes
 * what a call leaves behind. */
#pragma once
#include "channel.h"

enum { MAX_SOCKETS = 16 };

typedef struct Pump Pump;

/* The sockets must be non-blocking, and stay the caller's. Returns NULL and sets errno on failure.
 */
Pump *pump_start(Link *link, const int *sockets, int count);
void pump_stop(Pump *pump);

/* Sends on this thread what the first socket will take. Returns whether that was all. */
bool pump_push(Pump *pump);

/* Moves what it can on the driven ones in a guard's `links`. If nothing moves, and the counter is
 * short of `target`, it waits up to `ns` for that to change. One thread at a time. */
void pump_drive(Link *links, Counter *counter, uint32_t target, int64_t ns);

/* Waits for the sends now under way. Once the link has failed, no more follow. */
void pump_settle(Pump *pump);

/* Fork handlers, for before, the parent and the child. There, pumps move nothing and can be
 * stopped. */
void pump_before_fork(void);
void pump_after_fork(void);
void pump_forget_all(void);
