"""Moves a job to the interface that NCCL_SOCKET_IFNAME names, if that joins all of its hosts.

The setting was written for one vendor's hosts, so it may name a network that the other hosts are
not on. A job therefore meets on the interface that reaches the store, with a second listening
socket on NCCL's. Each host then dials the second sockets of all the others.
"""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from ipaddress import ip_address

from ..bootstrap import address
from ..bootstrap.listener import Listener
from ..bootstrap.peer_info import PeerInfo
from ..bootstrap.rendezvous import NextRound
from ..common import nccl_settings
from ..common.log import log, warn_once

# Long enough for TCP to send a lost first packet again.
_DIAL_SECONDS = 3.0
_DIALS_AT_ONCE = 64


def named_address(usual: str) -> str:
    """The address that NCCL_SOCKET_IFNAME selects, or "". `usual` is the one towards the store."""

    def parse(listed: str) -> str:
        return address.address_of_interface(address.interfaces_among(listed, usual)[0])

    return nccl_settings.default("SOCKET_IFNAME", parse, "")


def settle(
    peer_infos: list[PeerInfo], me: PeerInfo, named: str, listener: Listener, exchange: NextRound
) -> list[PeerInfo]:
    """The peer infos, with the addresses that the job will use. `named` is from `named_address`."""
    if len({info.network for info in peer_infos}) == 1:
        return peer_infos
    if named and ip_address(named).is_loopback:
        _warn(me, "no other host can reach a loopback address")
    if not any(info.second_address for info in peer_infos):
        return peer_infos
    moved = [
        replace(info, address=info.second_address, port=info.second_port)
        if info.second_address
        else info
        for info in peer_infos
    ]
    if len({ip_address(info.address).version for info in moved}) > 1:
        problem = "the hosts would mix IPv4 and IPv6, which Gloo refuses"
    else:
        firsts = {info.network: info.rank for info in reversed(peer_infos)}
        # One rank stands for all that listen on the same address of a host.
        targets = {
            (new.network, new.address): new
            for old, new in zip(peer_infos, moved, strict=True)
            if old.second_address and old.network != me.network and firsts[me.network] == me.rank
        }
        problems = exchange("dials", lambda: _first_problem(me, list(targets.values()), listener))
        problem = next(filter(None, problems), "")
    if not problem:
        log.info("hetccl rank %d: the job follows NCCL_SOCKET_IFNAME", me.rank)
        return moved
    if me.second_address:
        _warn(me, problem)
    return peer_infos


def _first_problem(me: PeerInfo, targets: Sequence[PeerInfo], listener: Listener) -> str:
    def problem_with(target: PeerInfo) -> str:
        try:
            # Two networks can use one address, so only the job's secret shows who answered.
            listener.try_address(target, _DIAL_SECONDS)
        except OSError as error:
            return f"{me} cannot reach {target} at {target.address} ({error})"
        return ""

    with ThreadPoolExecutor(_DIALS_AT_ONCE) as threads:
        problem = next(filter(None, threads.map(problem_with, targets)), "")
        threads.shutdown(cancel_futures=True)
    return problem


def _warn(me: PeerInfo, problem: str) -> None:
    warn_once(
        f"{me} ignores NCCL_SOCKET_IFNAME={nccl_settings.text('SOCKET_IFNAME')!r} and uses "
        f"{me.address}, which reaches the store, since {problem}; set "
        "HETCCL_SOCKET_IFNAME to choose"
    )
