"""Scenarios with the layouts, dtypes and overlaps of users' tensors, on any ranks and devices."""

import functools
import operator
import time

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from support.scenarios import check_reduced, device, raises_within, same, values

FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
ONLY_MOVED = [torch.float8_e8m0fnu, torch.float4_e2m1fn_x2, torch.bits16]


def everyones(count, dtype=torch.float32):
    return [values(rank, count, dtype) for rank in range(dist.get_world_size())]


def own(tensors):
    return tensors[dist.get_rank()].to(device(), copy=True)


def in_layout(logical, kind):
    """Copies a 4-d tensor into the memory layout numbered `kind`.

    Returns the copy and, if the copy has gaps, the larger tensor that it is a view of.
    """
    logical = logical.to(device())
    if kind % 4 == 0:
        return logical.clone(), None
    if kind % 4 == 1:
        return logical.contiguous(memory_format=torch.channels_last), None
    if kind % 4 == 2:
        return logical.transpose(0, 3).contiguous().transpose(0, 3), None
    around = torch.full((*logical.shape, 3), 77, dtype=logical.dtype, device=device())
    return around[..., 1].copy_(logical), around


def strides_that_differ_between_ranks(rank):
    size = dist.get_world_size()
    shape = (2 * size, 3, 4, 5)
    data = [each.view(shape) for each in everyones(120 * size, torch.int64)]
    total, rows = sum(data), slice(2 * rank, 2 * rank + 2)
    for turn in range(4):
        made = []

        def laid(logical, turn=turn, made=made):
            made.append(in_layout(logical, rank + turn + len(made)))
            return made[-1][0]

        def check(call, output, wanted, *inputs, turn=turn, **options):
            work = call(output, *inputs, **options, async_op=turn % 2 == 1)
            if work:
                work.wait()
            same(torch.cat(output) if isinstance(output, list) else output, wanted)

        mine = laid(data[rank])
        check(dist.all_reduce, laid(data[rank]), total)
        check(dist.reduce, laid(data[rank]), total if rank == 1 else data[rank], dst=1)
        check(dist.broadcast, laid(data[rank]), data[1], src=1)
        check(dist.all_gather, [laid(total) for _ in data], torch.cat(data), mine)
        check(dist.all_gather_into_tensor, laid(torch.cat(data) * 0), torch.cat(data), mine)
        check(dist.reduce_scatter_tensor, laid(data[0][:2]), total[rows], mine)
        check(dist.all_to_all_single, laid(total), torch.cat([each[rows] for each in data]), mine)
        check(dist.scatter, laid(total), data[rank], [laid(d) for d in data] if rank == 0 else None)
        same(mine, data[rank])
        assert all((around[..., ::2] == 77).all() for _, around in made if around is not None)


def lazy_signs(rank):
    data = [torch.view_as_complex(each.float().view(-1, 2)) for each in everyones(10, torch.int32)]
    for _ in range(2):
        gathered = torch.zeros(5 * len(data), dtype=torch.complex64, device=device()).conj()
        dist.group.WORLD._allgather_base(gathered, own(data).conj()).wait()
        same(gathered.resolve_conj(), torch.cat(data).conj().resolve_conj())
        # Contiguous, and with the sign of its one element still to be applied.
        negated = own(data)[:1].conj().imag if rank else -own(data)[:1].imag
        dist.all_reduce(negated)
        same(negated.resolve_neg(), -sum(data)[:1].imag)


def every_dtype_moves(rank):
    size = dist.get_world_size()
    dtypes = [torch.bool, torch.complex128, torch.complex32, torch.uint16, *FLOAT8, *ONLY_MOVED]
    for dtype in dtypes:
        data = [each.view(6, 2, -1) for each in everyones(12 * dtype.itemsize, torch.uint8)]
        data = [each % 2 for each in data] if dtype == torch.bool else data
        gathered = torch.zeros(6 * size, dtype.itemsize, dtype=torch.uint8, device=device())
        column = own(data).view(dtype)[:, 1, 0]
        dist.group.WORLD._allgather_base(gathered.view(dtype), column).wait()
        same(gathered, torch.cat([each[:, 1] for each in data]))


def complex_sums(rank):
    size = dist.get_world_size()
    data = [torch.view_as_complex(each.view(-1, 2)) for each in everyones(14 * size)]
    share = torch.zeros(7, dtype=torch.complex64, device=device())
    dist.reduce_scatter_tensor(share, own(data), ReduceOp.AVG)
    parts = [torch.view_as_real(each.view(size, 7)[rank]) for each in data]
    check_reduced(torch.view_as_real(share), parts, ReduceOp.AVG)
    for call in (dist.reduce_scatter_tensor, lambda _, whole, op: dist.all_reduce(whole, op)):
        raises_within(5, ValueError, "MAX", call, share, own(data), ReduceOp.MAX)


def float8_reductions(rank):
    for dtype in FLOAT8:
        most = torch.finfo(dtype).max
        # So near in size that their sums are exact in float32, in any order.
        data = [(each * most / 128).to(dtype) for each in everyones(999, torch.int32)]
        wide = torch.stack([each.double() for each in data])
        for op, wanted in ((ReduceOp.SUM, wide.sum(0)), (ReduceOp.MIN, wide.amin(0))):
            mine = own(data)
            dist.all_reduce(mine, op)
            same(mine.cpu().double(), wanted.clamp(-most, most).to(dtype).double())
        assert (wide.sum(0) > most).any()


def unsigned_reductions(rank):
    size = dist.get_world_size()
    folds = {
        ReduceOp.SUM: operator.add, ReduceOp.AVG: operator.add, ReduceOp.PRODUCT: operator.mul,
        ReduceOp.MIN: min, ReduceOp.MAX: max, ReduceOp.BXOR: operator.xor,
    }  # fmt: skip
    for dtype in (torch.uint16, torch.uint32, torch.uint64):
        data = [each.view(dtype) for each in everyones(40 * dtype.itemsize, torch.uint8)]
        columns = list(zip(*(each.tolist() for each in data), strict=True))
        for op, fold in folds.items():
            wanted = [functools.reduce(fold, column) for column in columns]
            if op == ReduceOp.AVG:
                wanted = [total % 2**64 // size for total in wanted]
            mine = own(data)
            dist.all_reduce(mine, op)
            assert mine.tolist() == [value % 256**dtype.itemsize for value in wanted], (dtype, op)


def premultiplied_sums(rank):
    """PREMUL_SUM with a different factor on each rank, as NCCL allows."""
    size = dist.get_world_size()
    for dtype in (torch.float32, torch.bfloat16):
        data = everyones(50 * size, dtype)
        scaled = [each * 2.0**peer for peer, each in enumerate(data)]
        for factor in (2.0**rank, torch.tensor([2.0**rank], device=device())):
            op = dist._make_nccl_premul_sum(factor)
            for _ in range(2):
                dist.all_reduce(mine := own(data), op)
                check_reduced(mine, scaled, ReduceOp.SUM)
            mine, share = own(data), own(data)[:50]
            dist.reduce_scatter_tensor(share, mine, op, async_op=True).wait()
            check_reduced(share, [each.view(size, 50)[rank] for each in scaled], ReduceOp.SUM)
            dist.reduce(mine, 0, op)
            if rank:
                same(mine, data[rank])
            else:
                check_reduced(mine, scaled, ReduceOp.SUM)
    integers = own(everyones(3, torch.int32))
    raises_within(5, ValueError, "no PREMUL_SUM of torch.int32", dist.all_reduce, integers, op)


def sparse_sums(rank):
    size = dist.get_world_size()

    def of_rank(peer, entries, sparse_dims):
        indices = values(peer, sparse_dims * entries, torch.int64).view(sparse_dims, entries) % 5
        dense = (5, 6, 7)[sparse_dims:]
        data = values(peer, entries * torch.Size(dense).numel(), torch.int64, 1).float()
        shape = (5, 6, 7)
        return torch.sparse_coo_tensor(
            indices, data.view(entries, *dense), shape, check_invariants=True
        )

    for sparse_dims in (1, 2, 3):
        # Rank 0 has no entry, and the others have repeated ones.
        for scale in (9, 0):
            data = [of_rank(peer, scale * peer, sparse_dims) for peer in range(size)]
            mine = own(data)
            (result,) = dist.all_reduce(mine, async_op=True).get_future().wait()
            assert result is mine
            same(mine.to_dense(), sum(each.to_dense() for each in data))
            assert mine.is_coalesced()
            same(mine.indices(), functools.reduce(operator.add, data).coalesce().indices())
    raises_within(5, ValueError, "no MAX of sparse", dist.all_reduce, mine, ReduceOp.MAX)
    raises_within(5, ValueError, "layout torch.sparse_coo", dist.broadcast, mine, 0)


def aliased_buffers(rank, count):
    """Inputs that overlap outputs: in place as in FSDP, and in ways that NCCL would get wrong."""
    size = dist.get_world_size()
    data = everyones(size * count, torch.int64)
    blocks = [each.view(size, count) for each in data]
    for block in (rank, (rank + 1) % size):
        whole = own(data)
        dist.all_gather_into_tensor(whole, whole.view(size, count)[block])
        shift = block - rank
        same(whole, torch.cat([blocks[peer][(peer + shift) % size] for peer in range(size)]))
        parts = list(own(blocks))
        dist.all_gather(parts, parts[block])
        same(torch.cat(parts), whole.cpu())
        whole, wanted = own(blocks), blocks[rank].clone()
        dist.reduce_scatter_tensor(whole[block], whole.view(-1))
        wanted[block] = sum(blocks)[rank]
        same(whole, wanted)
    whole = own(data)
    dist.all_to_all_single(whole, whole)
    same(whole, torch.cat([each[rank] for each in blocks]))


def calls_in_flight_on_one_tensor(rank):
    """Async calls share a tensor with no wait between them, as NCCL allows.

    Some need a stand-in.
    """
    size = dist.get_world_size()
    data = everyones(600 * size, torch.int64)
    matrix, whole, swapped = own(data).view(-1, 2), own(data).float(), own(data)
    share = whole[:600].clone()
    # Once before, so that the third call below could take the shorter path of a repeated one.
    dist.all_reduce(matrix.clone())
    time.sleep(0.1 * (rank == 1))
    works = [
        dist.all_reduce(matrix[:, 0], async_op=True),
        dist.all_reduce(matrix[:, 0], async_op=True),
        dist.all_reduce(matrix, async_op=True),
        dist.reduce_scatter_tensor(share, whole, dist._make_nccl_premul_sum(2.0), async_op=True),
        dist.all_gather_into_tensor(whole, share, async_op=True),
        dist.all_reduce(swapped, async_op=True),
        dist.all_to_all_single(swapped, swapped, async_op=True),
    ]
    for work in works:
        work.wait()
    same(matrix, sum(data).view(-1, 2) * torch.tensor([size**2, 1]))
    same(whole.long(), 2 * sum(data))
    same(swapped, sum(data).view(size, -1)[rank].repeat(size))


def uneven_lists(rank):
    data = everyones(99, torch.int64)
    lengths = [7 * peer for peer in range(len(data))]
    gathered = [own(data)[:length] for length in lengths]
    dist.all_gather(gathered, own(data)[: lengths[rank]])
    same(torch.cat(gathered), torch.cat([d[:n] for d, n in zip(data, lengths, strict=True)]))
    mine, share = own(data), own(data)[: lengths[rank]] * 0
    dist.reduce_scatter(share, list(mine[: sum(lengths)].split(lengths)), async_op=True).wait()
    same(share, sum(data)[: sum(lengths)].split(lengths)[rank])
    same(mine, data[rank])


def autograd_is_undisturbed(rank):
    data = everyones(50_000, torch.int64)
    weight = torch.nn.Parameter(own(data).double().view(-1, 2))
    versions = weight._version
    for tensor in (weight, weight[:, 0]):
        dist.all_reduce(tensor, async_op=True).wait()
    assert weight._version == versions
    assert weight.grad_fn is None
    same(weight.detach().long(), sum(data).view(-1, 2) * torch.tensor([len(data), 1]))
    with torch.inference_mode():
        made_there = own(data).view(-1, 2)
        work = dist.all_reduce(made_there.t(), async_op=True)
    work.wait()
    same(made_there, sum(data).view(-1, 2))


def scalars_and_empties(rank):
    size = dist.get_world_size()
    scalar = torch.tensor(-7 - 3 * rank, device=device())
    gathered = torch.zeros(size, dtype=torch.int64, device=device())
    dist.all_gather_into_tensor(gathered, scalar)
    same(gathered, -7 - 3 * torch.arange(size))
    dist.all_reduce(scalar.sub_(int(rank == 0)), ReduceOp.AVG)
    assert scalar.item() == int((gathered.sum().item() - 1) / size)
    empty = torch.empty(4, 0, 3, device=device()).transpose(0, 2)
    dist.all_reduce(empty)
    dist.all_gather([empty.clone() for _ in range(size)], empty)
    assert empty.shape == (3, 0, 4)


def every_kind(rank, count=30_001):
    strides_that_differ_between_ranks(rank)
    lazy_signs(rank)
    every_dtype_moves(rank)
    complex_sums(rank)
    float8_reductions(rank)
    unsigned_reductions(rank)
    premultiplied_sums(rank)
    sparse_sums(rank)
    aliased_buffers(rank, count)
    calls_in_flight_on_one_tensor(rank)
    uneven_lists(rank)
    autograd_is_undisturbed(rank)
    scalars_and_empties(rank)


def past_two_to_the_31(rank):
    """Calls on over 2^31 elements.

    The data's period is prime, so a wrapped index would be noticed.
    """
    period, repeats = 1_000_003, 2148
    data = everyones(period, torch.uint8)
    tensor = own(data).repeat(repeats)
    assert len(tensor) > 2**31

    def check(wanted):
        wanted = wanted.to(device())
        assert all(torch.equal(row, wanted) for row in tensor.view(repeats, period))

    dist.all_reduce(tensor)
    check(sum(data))
    tensor += rank
    dist.broadcast(tensor, 1)
    check(sum(data) + 1)
    tensor += rank
    (dist.recv if rank else dist.send)(tensor, 1 - rank)
    check(sum(data) + 1)
    halves = tensor.view(2, -1)
    dist.reduce_scatter_tensor(halves[rank], tensor)
    dist.all_gather_into_tensor(tensor, halves[rank])
    check((sum(data) + 1) * 2)
