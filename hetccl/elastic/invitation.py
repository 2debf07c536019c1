"""The invitation, which tells a new process where a running world can be reached.

It holds the address of rank 0's door and the world's secret. It lies in a file or in a store, which
the manual calls the *meeting place*.
"""

from __future__ import annotations

import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from torch.distributed import Store

from ..bootstrap.peer_info import Contact
from ..common.constants import VERSION
from ..common.settings import parse_path

MeetingPlace = Store | Path

_KEY, _FORMAT = "hetccl/invitation", "hetccl-invitation"
_MOST_BYTES = 1 << 16


def checked(meeting_place: object) -> MeetingPlace:
    if isinstance(meeting_place, Store):
        return meeting_place
    if not (isinstance(meeting_place, str | os.PathLike) and os.fspath(meeting_place)):
        raise ValueError(
            f"meeting_place={meeting_place!r} is neither a path nor a torch.distributed.Store"
        )
    return parse_path(meeting_place).absolute()


class Invitation(NamedTuple):
    """Where to knock, and the secret that the door asks for."""

    door: Contact
    secret: str

    def post(self, place: MeetingPlace) -> None:
        """Replaces the invitation. Only its owner can read a file, and never half of it."""
        fields = {
            "format": _FORMAT,
            "hetccl": VERSION,
            "door": self.door.as_json(),
            "secret": self.secret,
        }
        if isinstance(place, Store):
            return place.set(_KEY, json.dumps(fields))
        _fields_at(place)  # Never overwrite some other file.
        place.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=place.parent, prefix=".hetccl-") as folder:
            draft = Path(folder, "invitation")
            draft.touch(0o600)
            draft.write_text(json.dumps(fields))
            draft.replace(place)

    @classmethod
    def read(cls, place: MeetingPlace) -> Invitation | None:
        """The invitation, or None if there is none yet."""
        if not (fields := _fields_at(place)):
            return None
        if (version := fields.get("hetccl")) != VERSION:
            raise ValueError(
                f"the invitation is from hetccl {version}, but this process runs hetccl {VERSION}; "
                "install one version on all hosts"
            )
        try:
            return cls(Contact.read(fields["door"]), fields["secret"])
        except (KeyError, TypeError):
            raise ValueError(
                f"the invitation in {place} has been changed; name another meeting place"
            ) from None


def _fields_at(place: MeetingPlace) -> dict[str, Any] | None:
    if isinstance(place, Store):
        text = place.get(_KEY) if place.check([_KEY]) else b""
    elif place.exists() and not place.is_file():
        raise ValueError(
            f"meeting_place={str(place)!r} is not a file; name a file, such as join.json"
        )
    else:
        try:
            with place.open("rb") as file:
                text = file.read(_MOST_BYTES)
        except FileNotFoundError:
            text = b""
    if not text:
        return None
    with suppress(ValueError, RecursionError):
        if isinstance(fields := json.loads(text), dict) and fields.get("format") == _FORMAT:
            return fields
    raise ValueError(
        f"meeting_place={str(place)!r} holds something other than hetccl's invitation; name a file "
        "that does not exist yet"
    )
