#include "check.h"
#include "meter.h"

enum { MEBIBYTE = 1 << 20 };

/* Sends calls of `messages` for two seconds. Each message takes `ns`. After each call comes a
 * pause, in which either nothing is queued, or the receiver `stalls` the next message. */
static void send_calls(Meter *meter, int messages, int64_t ns, int64_t pause_ns, bool stalls) {
    int64_t now = meter->last_left + 1;
    for (int64_t end = now + 2000 * MILLISECOND; now < end; now += pause_ns)
        for (int i = 1; i <= messages; i++)
            meter_note(meter, MEBIBYTE, i < messages || stalls, now += ns);
}

static bool is_near(float rate, int64_t ns) {
    float ratio = rate * (float)ns / 1e9f / MEBIBYTE;
    return ratio > 0.99f && ratio < 1.01f;
}

TEST(a_meter_follows_the_link_and_not_the_pauses) {
    Meter meter = {0};
    send_calls(&meter, 32, MILLISECOND, 0, true);
    CHECK(is_near(meter.best, MILLISECOND) && is_near(meter.latest, MILLISECOND));
    send_calls(&meter, 2, MILLISECOND, 30 * MILLISECOND, false);
    CHECK(is_near(meter.best, MILLISECOND) && meter.latest >= meter.best);
    send_calls(&meter, 32, MILLISECOND, 150 * MILLISECOND, true);
    CHECK(is_near(meter.latest, MILLISECOND));
    send_calls(&meter, 32, 10 * MILLISECOND, 0, true);
    CHECK(is_near(meter.best, MILLISECOND) && is_near(meter.latest, 10 * MILLISECOND));
    send_calls(&meter, 32, MILLISECOND, 0, true);
    CHECK(is_near(meter.latest, MILLISECOND));
}

TEST(a_meter_times_single_messages_from_their_filling) {
    Meter meter = {0};
    for (int64_t now = 1; now < 3000 * MILLISECOND; now += 10 * MILLISECOND) {
        meter.filled_at = now;
        meter_note(&meter, MEBIBYTE, false, now + MILLISECOND);
    }
    CHECK(is_near(meter.best, 10 * MILLISECOND) && is_near(meter.latest, MILLISECOND));
}

TEST(a_burst_into_a_buffer_is_not_a_meters_best) {
    Meter meter = {0};
    send_calls(&meter, 2, MICROSECOND, 20 * MILLISECOND, false);
    CHECK(is_near(meter.best, 10 * MILLISECOND));
}
