"""A forked child that tries to use its parent's group, as a DataLoader's worker might."""

import os
import signal
import traceback
import warnings

import torch.distributed as dist

from hetccl.errors import HetcclError

from .calls import WrongResult

# Python warns of any fork in a process with threads, which is the very case to be tried.
warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning)

_LONGEST_LIFE_SECONDS = 10


def be_refused_in_a_child(start, destroys):
    """Forks a child, in which the call that `start` makes must be refused.

    With `destroys`, the child then destroys the world that it has inherited.
    """
    child = os.fork()
    if not child:
        status = 1
        try:
            _try_call(start, destroys)
            status = 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)
    if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
        raise WrongResult(f"a forked child was not refused cleanly, and ended with status {status}")


def _try_call(start, destroys):
    # The supervisor does not know of this process, so it has to end by itself.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_LONGEST_LIFE_SECONDS)
    try:
        start()
    except HetcclError as error:
        if "forked child" not in str(error):
            raise
    else:
        raise WrongResult("a forked child's call was accepted")
    if destroys:
        dist.destroy_process_group()
