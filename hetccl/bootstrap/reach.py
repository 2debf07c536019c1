"""What a rank has learnt about reaching other hosts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

Rail = tuple[str, str]


@dataclass
class Reach:
    """It decides which path a dial tries first, and what a failed dial proves."""

    # The world ranks that the control tree has reported as dead or exited.
    gone: set[int] = field(default_factory=set)
    # The rails that have carried a line; and those that have since failed, which are tried last.
    worked: set[Rail] = field(default_factory=set)
    doubted: set[Rail] = field(default_factory=set)
    # The networks, as in `Contact.network`, that refuse connections though their ranks are alive.
    refusing: set[str] = field(default_factory=set)
    # Tells the other ranks of one more such network.
    announce_refusing: Callable[[str], None] = lambda network: None
    # By a peer's `local_name`: when it last dialed to mend a line.
    mended_at: dict[str, float] = field(default_factory=dict)

    def note_refusing(self, network: str) -> None:
        self.refusing.add(network)
        self.announce_refusing(network)
