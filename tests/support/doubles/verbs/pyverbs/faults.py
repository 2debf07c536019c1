"""What goes wrong with a work request: an outage that a test has ordered, or a random mishap."""

import functools
import random
from pathlib import Path

from .memory import SETTINGS

# The request fails, and nothing is delivered.
LOST = "lost"
# The request fails, though it has been delivered.
UNACKNOWLEDGED = "unacknowledged"
# The request fails, and is delivered some time later, even if its queue pair has gone by then.
LATE = "late"
# The request is neither delivered nor completed, for as long as the outage lasts.
SILENT = "silent"
# The request is delivered, and never completes.
MUTE = "mute"
# The request succeeds, and its queue pair then fails and refuses all further requests.
REFUSING = "refusing"
MISHAPS = LOST, UNACKNOWLEDGED, LATE, SILENT, MUTE, REFUSING
# Writes of data end with a remote access error, and empty ones succeed.
DENIED = "denied"
# Flushes are lost, and writes are not.
UNFLUSHED = "unflushed"
# The write that ends a message is acknowledged and never delivered, and its queue pair then fails.
SWALLOWED = "swallowed"
# The same happens to an empty write, which is a credit or a marker.
SWALLOWED_EMPTY = "swallowed-empty"
# No request can be posted.
REFUSED = "refused"


def outage(nic):
    """The fault that the NICs of this name have now, on every host, or ""."""
    try:
        return Path(SETTINGS["folder"], f"outage-{nic}").read_text()
    except FileNotFoundError:
        return ""


@functools.cache
def dice():
    return random.Random(f"{SETTINGS.get('seed')} {Path(SETTINGS['sysfs']).name}")


def mishap():
    """A random fault for one request, or "". They begin once the file `folder`/mishaps exists."""
    if "mishaps" not in SETTINGS or not Path(SETTINGS["folder"], "mishaps").exists():
        return ""
    if dice().random() >= SETTINGS["mishaps"]:
        return ""
    with open(Path(SETTINGS["folder"], "mishaps"), "a") as log:
        log.write(f"{(kind := dice().choice(MISHAPS))}\n")
    return kind
