/* Holds SIGTERM back until the process's dumps are written, and then delivers it as it came.
 *
 * A native handler wraps whatever the program has set, so Python's `signal` module sees no change,
 * and the main thread need not run. */
#pragma once

/* Starts watching, if that has not begun. Returns 0 or an errno. */
int sigterm_watch(void);
/* Waits until a SIGTERM that is held back has been delivered. An exit must not overtake it. */
void sigterm_settle(void);
void sigterm_forget_all(void);
