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
    """By name, the preferred first."""
    found = [entry.load()() for entry in entry_points(group="hetccl.transports")]
    if not found:
        raise ValueError("hetccl is importable but not installed; run `python -m pip install .`")
    return {t.name: t for t in sorted(found, key=lambda t: -t.preference)}


def transport_settings() -> dict[str, tuple[str, ...]]:
    return {name: transport.settings for name, transport in transports().items()}


class Choice(NamedTuple):
    transport: Transport
    forced: bool
    # Why the better ones were passed over, and of those the one that users expected.
    reason: str
    regret: str


def choose_transport(
    one: PeerInfo,
    other: PeerInfo,
    transports: Mapping[str, Transport],
    failures: Mapping[str, str] | None = None,
) -> Choice:
    """The transport between two ranks. `failures` has those that were tried, and what happened."""
    forced = {one.wants_transport, other.wants_transport} - {"auto"}
    if one.domain == other.domain:
        forced = set()
    if len(forced) > 1:
        require_same([one, other], "HETCCL_TRANSPORT", lambda c: c.wants_transport, "set one")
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
    """Refuses a link that stages device data, if the rank asked for that."""
    transport = choice.transport
    if me.require_direct and me.device and not transport.direct(me):
        raise ValueError(
            f"HETCCL_REQUIRE_DIRECT=1, but {me} would stage device data through the host to reach "
            f"{peer} over {transport.name} ({transport.staging(me) or choice.reason}); unset it to "
            "allow that"
        )
