"""Messages of several parts, which `Staging` copies between a device and host slots."""

from collections import Counter
from functools import partial
from itertools import accumulate

import torch
from torch.distributed import ReduceOp

from hetccl.device.views import Views
from hetccl.executor import torch_steps
from hetccl.executor.overlap import Overlap
from hetccl.executor.recipe import Recipe, symbolic
from hetccl.executor.staging import Staging
from hetccl.executor.workspace import Workspace
from support.scenarios import Suite


def equal_parts(peers, parts, nbytes):
    """As an all-to-all's first stage has them: each peer gets one part from every few blocks."""
    return [
        [(3 * nbytes * (peer + peers * k), nbytes) for k in range(parts)] for peer in range(peers)
    ]


def uneven_parts(peers, parts):
    """Like `equal_parts`, but of any size up to 100 bytes, and at any alignment."""
    return [
        [(start + place % 5, 1 + 37 * (place + peer) % 100) for place, (start, _) in enumerate(own)]
        for peer, own in enumerate(equal_parts(peers, parts, 100))
    ]


def there_and_back(messages, room, device, skew=0):
    """Sends each peer's parts, as (offset, bytes), and then receives them into another tensor.

    `room` is the workspace's size, and `skew` is where the tensors begin in their storage.
    """
    device, generator = torch.device(device), torch.Generator().manual_seed(room)
    size = max(start + nbytes for parts in messages for start, nbytes in parts)
    data, before = torch.randint(256, (2, skew + size), generator=generator, dtype=torch.uint8)
    source, target = (each.to(device, copy=True)[skew:] for each in (data, before))
    data, wanted, workspace = (
        data[skew:],
        before[skew:],
        Workspace(partial(torch.empty, dtype=torch.uint8, device=device), room),
    )
    slots = torch.zeros(len(messages), size + 1, dtype=torch.uint8, pin_memory=device.type != "cpu")
    for tensor, sends in ((source, True), (target, False)):
        recipe = Recipe([False, False] + [True] * len(messages), room)
        copies, start_of_data = Staging(recipe, sends), tensor.data_ptr() - skew
        for peer, parts in enumerate(messages):
            places = accumulate((nbytes for _, nbytes in parts), initial=symbolic(2 + peer))
            for slot, (start, nbytes) in zip(places, parts, strict=False):
                copies.add(slot, symbolic(1, skew + start), nbytes)
        copies.flush()
        anchors = workspace.place().address, start_of_data, *(slot.data_ptr() for slot in slots)
        with torch.inference_mode():
            recipe.run(anchors, [workspace.tensor(), tensor] + [None] * len(slots), Views(), None)
    received = target.cpu().numpy()
    data, wanted = data.numpy(), wanted.numpy()
    for slot, parts in zip(slots.numpy(), messages, strict=True):
        message = b"".join(data[start : start + nbytes].tobytes() for start, nbytes in parts)
        assert slot.tobytes() == message.ljust(size + 1, b"\0")
        for start, nbytes in parts:
            wanted[start : start + nbytes] = data[start : start + nbytes]
    assert (received == wanted).all()


def overlapped(rank, count, programs=()):
    """Lets copies of any length overlap the other work. Returns the sections on each stream."""
    begin, sections = Overlap.begin, Counter()
    Overlap.begin = lambda own, role, uses: sections.update([role]) or begin(own, role, uses)
    torch_steps.OVERLAPPED_BYTES = 0
    for suite in (Suite(), Suite(async_op=True)):
        suite.all_gather(count)
        suite.all_to_all(count)
        suite.all_reduce(count)
        suite.all_reduce(count, ReduceOp.AVG, torch.bfloat16)
        suite.reduce_scatter(count)
        suite.reduce_scatter(count, ReduceOp.AVG, torch.bfloat16)
        suite.broadcast(count, 0)
        suite.reduce(count, 0)
    for program in programs:
        program(rank)
    return dict(sections)
