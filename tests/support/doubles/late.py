"""The switch that makes a vendor's double asynchronous, as a real device is.

Work on a stream then runs after the call that queued it has returned, and only streams, events
and counters order it. DOUBLES_SEED picks among the orders that those allow. DOUBLES_QUEUES is the
number of hardware queues, like CUDA_DEVICE_MAX_CONNECTIONS.
"""

import ctypes
import os

from . import futures, streams, tensors
from .queues import Queues

_M_PERTURB = -6


def install():
    seed = f"{os.environ['DOUBLES_SEED']}/{os.environ['DOUBLES_RANK']}"
    streams.queues = Queues(int(os.environ["DOUBLES_QUEUES"]), seed)
    tensors.install()
    futures.install()
    # glibc then overwrites what is freed, so a late copy from freed host memory reads garbage.
    ctypes.CDLL(None).mallopt(_M_PERTURB, 0x5A)
