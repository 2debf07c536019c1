"""A new process's side of growing: it knocks at the door that the invitation names."""

from __future__ import annotations

import time
from contextlib import ExitStack, suppress
from functools import partial

import torch

from ..bootstrap.auth import Dropped
from ..bootstrap.door import Door
from ..common.log import warn_once
from ..errors import CallTimeoutError
from .agreement import LeftOutError, Terms
from .invitation import Invitation, MeetingPlace
from .roster import EMPTY
from .succession import Succession

_KNOCK_EVERY_SECONDS, _READ_EVERY_SECONDS = 0.5, 0.05


def join(place: MeetingPlace, seconds: float, device_id: torch.device | None) -> None:
    """Waits for admission, and starts the world that admits this process."""
    deadline, problem = time.monotonic() + seconds, "the meeting place holds no invitation"
    is_alone = False
    while time.monotonic() < deadline:
        if not (invitation := Invitation.read(place)):
            time.sleep(_READ_EVERY_SECONDS)
            continue
        door = Door.open(invitation.door.address, invitation.secret)
        succession = Succession(door, EMPTY, door.close, device_id)
        # A member that dies can leave this process with an offer that the others never got.
        with suppress(LeftOutError), ExitStack() as unless_admitted:
            unless_admitted.callback(succession.close)
            if problem := _knock(succession, place, is_alone, deadline):
                continue
            problem = "the world changed as it was admitting this process"
            timeout = succession.agreement.roster.timeout
            try:
                succession.start(Terms(timeout, timeout))
            except ValueError as error:
                if succession.agreement.roster.newcomers == 1:
                    raise
                # The bad setting may be another newcomer's.
                is_alone, problem = True, f"its last start failed: {error}"
                continue
            unless_admitted.pop_all()
            return
    raise CallTimeoutError(
        f"hetccl: no world admitted this process within {seconds:g} s; {problem}"
    )


def _require(invitation: Invitation, place: MeetingPlace) -> None:
    """Ends a dial to a rank 0 that has died, as soon as its successor has posted an invitation."""
    if Invitation.read(place) != invitation:
        raise ConnectionAbortedError("the invitation has changed")


def _knock(succession: Succession, place: MeetingPlace, is_alone: bool, deadline: float) -> str:
    """Knocks until an offer comes, and then returns "". Otherwise returns what is in the way."""
    agreement, problem = succession.agreement, "another job has taken over the meeting place"
    while time.monotonic() < deadline:
        invitation = Invitation.read(place)
        if not invitation or invitation.secret != agreement.door.secret:
            break
        host, check = invitation.door, partial(_require, invitation, place)
        try:
            if agreement.knock(host, is_alone, _KNOCK_EVERY_SECONDS, check):
                return ""
            problem = (
                f"rank 0, on {host.host}, knows of it, but the world has reached its max_size or "
                "has not called hetccl.elastic.grow since"
            )
        except OSError as error:
            problem = f"it cannot reach rank 0 on {host.host}, at {host.address}: {error}"
            if isinstance(error, Dropped):
                problem += "; give this process the same HETCCL_SECRET as the others"
                warn_once(f"this process cannot join, since {problem}")
            time.sleep(_READ_EVERY_SECONDS)
    return problem
