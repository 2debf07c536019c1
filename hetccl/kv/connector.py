"""The entry point of hetccl.kv, which joins prefill ranks, decode ranks and a store."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import asdict
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ..c10d.gathering import gather_json, member_of, require_same
from ..c10d.own_group import OwnGroups
from ..common import exiting
from ..common.torch_internals import never_traced
from ..device.memory import HostMemory
from .decode_side import DecodeSide, Handover
from .layout import Tokens, ids_of
from .peers import Peers
from .prefill_side import PrefillSide
from .request import Request
from .resources import Resources
from .storage.folder import size_of
from .store import Store

_PATHS = "auto", "prefill", "decode"
# Slot memory for the communicator of this rank alone, which makes no call.
_SLOT_BYTES = 1 << 20


@never_traced
class Connector:
    """Moves KV between a store, prefill ranks and decode ranks.

    Every rank of `group` must construct it. `prefill` and `decode` are ranks within `group`, and
    `memory` is the size of the host memory that holds this rank's requests.
    """

    def __init__(
        self,
        store: Store,
        *,
        prefill: Iterable[int],
        decode: Iterable[int] = (),
        group: dist.ProcessGroup | None = None,
        memory: int | str = "2G",
        timeout: timedelta | None = None,
    ) -> None:
        self.store, self._pid, nbytes = store, os.getpid(), size_of("memory", memory)
        group = member_of(group)
        self._rank, roles = group.rank(), (sorted(set(prefill)), sorted(set(decode)))
        settings = {"prefill": roles[0], "decode": roles[1], **asdict(store.layout)}
        gathered = gather_json({name: str(value) for name, value in settings.items()}, group)
        require_same(gathered, range(group.size()), "hetccl.kv.Connector")
        _check_roles(*roles, group.size())
        self._groups, self._is_closed = OwnGroups(group, timeout), False
        self._side: PrefillSide | DecodeSide | None = None
        try:
            self._connect(*roles, nbytes, group)
        except BaseException:
            self.close()
            raise
        self.device = self._resources.copier.device

    def lookup(self, tokens: Tokens) -> int:
        """Returns how many of the prompt's tokens a request would find cached.

        The last token never counts, since the model must compute it to produce logits.
        """
        return self.store.lookup(ids_of(tokens)[:-1].tolist())

    def start_load(
        self, tokens: Tokens, *, decode: int | None = None, path: str = "auto"
    ) -> Request:
        """Starts loading a prompt's cached KV. Call it on a prefill rank.

        The prompt's KV is handed over to the rank `decode`. Without `decode`, the new KV goes only
        to the store. `path` says which of the two ranks reads the store.
        """
        side, ids, me = self._side, ids_of(tokens), self._name()
        if not isinstance(side, PrefillSide):
            raise ValueError(f"{me} is not a prefill rank, so it cannot start a load")
        if decode is not None and decode not in self._peers:
            raise ValueError(f"decode={decode!r} is not among the decode ranks {[*self._peers]}")
        if path not in _PATHS or (path == "decode" and decode is None):
            raise ValueError(f"path={path!r} is not auto, prefill or, with a decode rank, decode")
        if not len(ids):
            raise ValueError(f"{me} was given a prompt of no tokens")
        return Request(side, ids, None if decode is None else self._peers[decode], path)

    def accept(self, timeout: timedelta | None = None) -> Handover | None:
        """Returns the next prompt whose KV has fully arrived. Call it on a decode rank.

        Returns None at the timeout. Raises EOFError once all prefill ranks have closed.
        """
        me = self._name()
        if not isinstance(self._side, DecodeSide):
            raise ValueError(f"{me} is not a decode rank, so it cannot accept a request")
        try:
            return self._side.accept(None if timeout is None else timeout.total_seconds())
        except EOFError:
            self._name()  # Raises ValueError if this rank's own connector was closed.
            raise

    def stats(self) -> dict[str, Any]:
        """Returns this rank's read queue in tokens, its requests, memory in use and live peers."""
        return {
            "read_queue": self._resources.reader.queued_tokens,
            "requests": len(self._side or ()),
            "memory_in_use": self._resources.arena.used,
            "peers": [rank for rank, peer in self._peers.items() if not peer.lost],
        }

    def close(self) -> None:
        """Cancels the requests that are under way, and frees the connector's threads and memory."""
        if os.getpid() == self._pid:
            # When closing because of an exception, fail the communicator first. The peers then see
            # a crash instead of a normal end.
            if error := exiting.error_in_hand():
                self._groups.fail(f"ended with {error!r}")
            self._groups.close()

    def __enter__(self) -> Connector:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _connect(
        self, prefill: list[int], decode: list[int], nbytes: int, group: dist.ProcessGroup
    ) -> None:
        groups, rank, cleanup = self._groups, self._rank, self._groups.cleanup
        solo_group = groups.make([rank], _SLOT_BYTES)
        others = decode if rank in prefill else prefill if rank in decode else []
        self._peers = peers = Peers(groups, solo_group, group, len(others))
        # This is a collective, so no rank dials until every rank has its `Peers` to answer.
        memory = _allocate(nbytes, group)
        self._resources = resources = Resources(
            solo_group, self.store._block_folder, memory, cleanup
        )
        if rank in prefill:
            self._side = PrefillSide(resources)
            peers.dial(decode, self._side)
        elif rank in decode:
            self._side = DecodeSide(resources, peers.values())
            peers.await_dials(prefill, self._side)
        if self._side is not None:
            cleanup.callback(self._side.close)
        cleanup.callback(setattr, self, "_is_closed", True)
        # Close before the interpreter exits, which would stop the connector's threads in mid-work.
        exiting.at_the_end.append(self.close)
        cleanup.callback(exiting.cancel, self.close)

    def _name(self) -> str:
        """Returns this rank's name for errors. Raises if the connector is closed or was forked."""
        if os.getpid() != self._pid:
            raise ValueError("a forked child cannot use its parent's KV connector")
        if self._is_closed:
            raise ValueError(f"the KV connector of {self._resources.health.me} is closed")
        return str(self._resources.health.me)


def _allocate(nbytes: int, group: dist.ProcessGroup) -> HostMemory:
    """Allocates this rank's host memory. Raises on every rank if any rank cannot allocate."""
    problem = ""
    try:
        block = HostMemory(nbytes)
    except (OSError, OverflowError) as error:
        problem = f"rank {group.rank()} cannot have memory={nbytes}: {error}; give less"
    if problem := max(gather_json(problem, group)):
        raise ValueError(problem)
    return block


def _check_roles(prefill: list[int], decode: list[int], size: int) -> None:
    every = prefill + decode
    if not prefill or len(set(every)) < len(every) or not set(every) <= set(range(size)):
        raise ValueError(
            f"prefill={prefill} and decode={decode} must be different ranks from 0 to {size - 1}, "
            "and at least one must prefill"
        )
