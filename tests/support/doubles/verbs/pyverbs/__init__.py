"""A pyverbs that enforces keys, bounds, access, queue depths and a dma-buf's offset addressing.

Queue pairs talk over Unix sockets. Between two real GPUs' dma-bufs, bytes go device to device.
VERBS_DOUBLE is a JSON object, which besides `folder`, `sysfs` and `gpu` may have:

    dma_buf, peer_memory   whether device memory can be registered in that way
    needs_flush            writes to device memory stay unseen until a read that is not relaxed
    is_old                 dma-bufs are refused as by pyverbs before version 44
    lost_arps              how many of the first tries to connect to a peer time out
    max_msg_sz             the longest write that a port takes
    bar_bytes              the largest region of device memory that can be registered
    blocked                device memory can be registered, and then not reached
    lag                    the seconds for which a long write waits before it reads its data
    stalled                NICs that send nothing until the file `folder`/go exists
    hidden                 NICs that sysfs shows, but that cannot be opened
    rails                  if given, a NIC reaches only the NICs of its own subnet
    unplugged              NICs that reach nobody, as all do once the file `folder`/cut exists
    mishaps, seed          the chance that a work request has a random fault; see faults.py

The file `folder`/outage-NIC gives the NICs of that name a fault until it is removed.
"""

import sys
from types import SimpleNamespace

from . import fabric, memory

_MODULES = {
    "addr": ["GID", "AHAttr", "GlobalRoute"],
    "cq": ["CQ", "CompChannel"],
    "device": ["Context"],
    "fork": ["fork_init"],
    "mr": ["MR", "DmaBufMR"],
    "pd": ["PD"],
    "pyverbs_error": ["PyverbsError"],
    "qp": ["QP", "QPAttr", "QPCap", "QPInitAttr"],
    "wr": ["SGE", "RecvWR", "SendWR"],
}
for module, names in _MODULES.items():
    everything = {**vars(memory), **vars(fabric)}
    sys.modules[f"pyverbs.{module}"] = SimpleNamespace(**{n: everything[n] for n in names})
