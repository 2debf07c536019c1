"""Finds the installed transports, and chooses the one that joins two ranks."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from importlib.metadata import entry_points
from typing import NamedTuple

from ..bootstrap.peer_info import PeerInfo, require_same
from .contract import Transport


@cache
def transports() -> dict[str, Transport]:
    """The installed transports by name, the most preferred first."""
    found = [entry.load()() for entry in entry_points(group="hetccl.transports")]
    if not found:
        raise ValueError("hetccl is importable but not installed; run `python -m pip install .`")
    return {t.name: t for t in sorted(found, key=lambda t: -t.preference)}


def transport_settings() -> dict[str, tuple[str, ...]]:
    """For each transport, the HETCCL_* variables that it reads."""
    return {name: transport.settings for name, transport in transports().items()}


class Choice(NamedTuple):
    """The transport chosen for a pair of ranks, and why."""

    transport: Transport
    forced: bool  # whether HETCCL_TRANSPORT named it
    # Why the more preferred transports were passed over.
    reason: str
    # Why a transport that users would expect was passed over, or "". It is shown as a warning.
    regret: str


def choose_transport(
    one: PeerInfo,
    other: PeerInfo,
    transports: Mapping[str, Transport],
    failures: Mapping[str, str] | None = None,
) -> Choice:
    """Chooses the best transport that can join two ranks, or raises ValueError.

    `failures` maps each transport that has already failed to connect them to its error.
    HETCCL_TRANSPORT applies only between domains.
    """
    forced = {one.wants_transport, other.wants_transport} - {"auto"}
    if one.domain == other.domain:
        forced = set()
    if len(forced) > 1:
        require_same([one, other], "HETCCL_TRANSPORT", lambda p: p.wants_transport, "set one")
    strict = [info for info in (one, other) if info.require_direct and info.device]
    reasons: list[str] = []
    regret = ""
    for transport in sorted(transports.values(), key=lambda t: not all(map(t.direct, strict))):
        if forced and transport.name not in forced:
            continue
        refusal = (failures or {}).get(transport.name) or transport.refusal(one, other)
        if refusal is None:
            reason = "; ".join(reasons) or ("forced" if forced else "the fastest")
            return Choice(transport, bool(forced), reason, regret)
        reasons.append(f"not {transport.name}, as {refusal}")
        if transport.expected(one, other):
            regret = reasons[-1]
    raise ValueError(
        f"HETCCL_TRANSPORT={', '.join(forced) or 'auto'} cannot join {one} and {other}: "
        f"{'; '.join(reasons) or 'it is not installed'}; or else use auto"
    )


def require_direct(me: PeerInfo, peer: PeerInfo, choice: Choice) -> None:
    """Raises ValueError if the link would stage device data although HETCCL_REQUIRE_DIRECT=1."""
    transport = choice.transport
    if me.require_direct and me.device and not transport.direct(me):
        raise ValueError(
            f"HETCCL_REQUIRE_DIRECT=1, but {me} would stage device data through the host to reach "
            f"{peer} over {transport.name} ({transport.staging(me) or choice.reason}); unset it to "
            "allow that"
        )
