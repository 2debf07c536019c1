#include "sigterm.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "dumper.h"

/* The longest that the signal is held back, even if the disk hangs. */
#define HOLD_NS (3000 * MILLISECOND)
/* For this long after a delivery, SIGTERM passes at once. A handler often sends it again. */
#define PASS_NS (1000 * MILLISECOND)
/* How often to look whether the program has set a new handler. */
#define LOOK_NS (50 * MILLISECOND)

enum { FREE, CLAIMED, HELD, SENT_AGAIN };
enum { WRAPPERS = 8 };

typedef void Handler(int, siginfo_t *, void *);

/* A handler may call the one that it replaced, which may be a wrapper. So each of the program's
 * handlers has a wrapper of its own, and the calls cannot go round in a circle. */
static struct sigaction wrapped[WRAPPERS];
static int wrapped_count;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
/* The process whose thread watches. A forked child can get a signal before any of its code runs. */
static _Atomic pid_t watched;
static Word state;
static siginfo_t held;
static _Atomic int64_t passes_until;

static void deliver(const struct sigaction *action, siginfo_t *info, void *context) {
    if (action->sa_handler == SIG_DFL || action->sa_flags & SA_RESETHAND) signal(SIGTERM, SIG_DFL);
    if (action->sa_handler == SIG_DFL)
        raise(SIGTERM);
    else if (action->sa_flags & SA_SIGINFO)
        action->sa_sigaction(SIGTERM, info, context);
    else
        action->sa_handler(SIGTERM);
}

static void write_dumps(void) {
    is_terminated = true;
    dumper_request(HOLD_NS);
    passes_until = now_ns() + PASS_NS;
}

static void on_sigterm(int index, Handler *wrapper, siginfo_t *info, void *context) {
    int saved_errno = errno;
    struct sigaction current;
    sigaction(SIGTERM, NULL, &current);
    bool is_own = info && info->si_pid == getpid();
    uint32_t expected = FREE;
    if (is_own && state == SENT_AGAIN) {
        deliver(&wrapped[index], &held, context);
    } else if (watched != getpid() || !dumper_has_files() || now_ns() < passes_until) {
        deliver(&wrapped[index], info, context);
    } else if (is_own || !info || current.sa_sigaction != wrapper) {
        /* A program that signals itself must not run on, and a handler that has called this one
         * must not run twice. So this thread waits, though it may hold the GIL. */
        write_dumps();
        deliver(&wrapped[index], info, context);
    } else if (atomic_compare_exchange_strong(&state, &expected, CLAIMED)) {
        held = *info;
        state = HELD;
        word_wake(&state);
    }
    errno = saved_errno;
}

#define WRAPPER(index)                                                        \
    static void wrapper_##index(int number, siginfo_t *info, void *context) { \
        on_sigterm(index, wrapper_##index, info, context);                    \
    }
/* clang-format off */
WRAPPER(0) WRAPPER(1) WRAPPER(2) WRAPPER(3) WRAPPER(4) WRAPPER(5) WRAPPER(6) WRAPPER(7)
static Handler *const wrappers[WRAPPERS] = {
    wrapper_0, wrapper_1, wrapper_2, wrapper_3, wrapper_4, wrapper_5, wrapper_6, wrapper_7,
};
/* clang-format on */

/* Wraps the current handler. An ignored signal stays so, since child programs inherit that. */
static void wrap(void) {
    struct sigaction current, replaced;
    if (sigaction(SIGTERM, NULL, &current) || current.sa_handler == SIG_IGN) return;
    int index = 0;
    for (; index < wrapped_count; index++) {
        if (current.sa_sigaction == wrappers[index]) return;
        if (current.sa_handler == wrapped[index].sa_handler) break;
    }
    for (int later = index + 1; later < wrapped_count; later++)
        if (current.sa_sigaction == wrappers[later]) return;
    if (index == WRAPPERS) return;
    if (index == wrapped_count) wrapped[wrapped_count++] = current;
    struct sigaction own = current;
    own.sa_sigaction = wrappers[index];
    own.sa_flags = (current.sa_flags & ~(int)SA_RESETHAND) | SA_SIGINFO;
    if (current.sa_handler == SIG_DFL) own.sa_flags |= SA_RESTART;
    /* The program may have set another handler just now. */
    if (!sigaction(SIGTERM, &own, &replaced) && replaced.sa_handler != current.sa_handler)
        sigaction(SIGTERM, &replaced, NULL);
}

static void *watch(void *unused) {
    for (;;) {
        word_sleep(&state, FREE, LOOK_NS);
        if (state == HELD) {
            write_dumps();
            state = SENT_AGAIN;
            kill(getpid(), SIGTERM);
            /* Another thread takes the signal, and needs a moment. */
            word_sleep(&state, SENT_AGAIN, LOOK_NS);
            state = FREE;
            word_wake(&state);
        }
        pthread_mutex_lock(&lock);
        if (dumper_has_files()) wrap();
        pthread_mutex_unlock(&lock);
    }
    return NULL;
}

void sigterm_settle(void) {
    for (uint32_t seen; (seen = state) != FREE;) word_sleep(&state, seen, LOOK_NS);
}

int sigterm_watch(void) {
    pthread_t thread;
    pthread_mutex_lock(&lock);
    bool is_running = watched == getpid();
    int error = is_running ? 0 : start_thread(&thread, "hetccl-sigterm", watch, NULL);
    if (!error && !is_running) {
        pthread_detach(thread);
        atexit(sigterm_settle);
        watched = getpid();
    }
    if (!error) wrap();
    pthread_mutex_unlock(&lock);
    return error;
}

/* For a forked child. It keeps the wrapper, which passes the signal on. */
void sigterm_forget_all(void) {
    pthread_mutex_init(&lock, NULL);
    state = FREE;
    passes_until = 0;
}
