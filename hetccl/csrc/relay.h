/* A link's page as it looks to a mover outside the core, which may be in another process. */
#pragma once
#include "channel.h"

typedef struct {
    LinkPage *page;
    Ring *tx, *rx;            /* the rank's */
    uint32_t filled, drained; /* tx's and rx's, as the mover last saw them */
} Relay;

bool relay_has_news(const Relay *relay);

/* Waits until a relay has news or `fd` is readable. Polls only while news is due that would wake
 * nobody, and otherwise sleeps on `fd` alone. */
void relays_sleep(Relay *const *relays, size_t count, int fd);
