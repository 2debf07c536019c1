#include "system.h"

#include <limits.h>
#include <linux/futex.h>
#include <signal.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 * MILLISECOND + now.tv_nsec;
}

void cpu_pause(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

void word_sleep(Word *word, uint32_t seen, int64_t ns) {
    struct timespec limit = {ns / (1000 * MILLISECOND), ns % (1000 * MILLISECOND)};
    syscall(SYS_futex, word, FUTEX_WAIT, seen, &limit, NULL, 0);
}

void word_wake(Word *word) { syscall(SYS_futex, word, FUTEX_WAKE, INT_MAX, NULL, NULL, 0); }

int64_t poll_interval(int64_t waited_ns) {
    int64_t interval = waited_ns / 16;
    if (interval < 10 * MICROSECOND) return 10 * MICROSECOND;
    if (interval < 2 * MILLISECOND) return interval;
    /* From here on it is the wake-ups that cost, and the delay is a fraction of a percent. */
    interval = 2 * MILLISECOND + waited_ns / 256;
    return interval < 10 * MILLISECOND ? interval : 10 * MILLISECOND;
}

int start_thread(pthread_t *thread, const char *name, void *(*body)(void *), void *argument) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(thread, NULL, body, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (!error) pthread_setname_np(*thread, name);
    return error;
}
