"""The rails that a link has at present, and where their completions go."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from .flow import Handler
from .messages import Message
from .rail import IDS_A_RAIL, Layout, Rail, Regions
from .verbs import Nic


class Completions:
    """For all of a proxy's rails: each work request ID's handler, and each rail's link.

    A closed rail's IDs are never used again, so its late completions reach no handler.
    """

    def __init__(self) -> None:
        self.handlers: dict[int, Handler] = {}
        self.owners: dict[int, tuple[int, Rail]] = {}

    def owner(self, completion: int) -> tuple[int, Rail] | None:
        """The number of the completion's link, and its rail, unless that has been closed."""
        return self.owners.get(completion - completion % IDS_A_RAIL)


class RailSet:
    """A link's open rails, by index. Each of the link's `ports` has at most one."""

    def __init__(
        self,
        order: Message,
        nics: Sequence[Nic],
        layout: Layout,
        regions: Mapping[Nic, Regions],
        completions: Completions,
        handlers_of: Callable[[Rail], dict[int, Handler]],
    ) -> None:
        """`handlers_of` gives the handlers for a rail's completions, by kind."""
        self.ports: list[Message] = order["ports"]
        self.open: dict[int, Rail] = {}
        # The rails that carry messages, and those that have returned and wait to be taken back.
        self.carrying: list[Rail] = []
        self.returned: list[Rail] = []
        # The indices of rails that would pass a test of the network, and then fail the link.
        self.barred: set[int] = set()
        self._link, self._nics, self._layout, self._regions = order["link"], nics, layout, regions
        self._completions, self._handlers_of = completions, handlers_of

    @property
    def missing(self) -> list[int]:
        return [i for i in range(len(self.ports)) if i not in self.open and i not in self.barred]

    def add(self, index: int, port: Message) -> Rail:
        nic = self._nics[index]
        rail = self.open[index] = Rail(index, nic, port, self._layout, self._regions[nic])
        self._completions.owners[rail.first_id] = self._link, rail
        for kind, handler in self._handlers_of(rail).items():
            self._completions.handlers[rail.first_id + kind] = handler
        return rail

    def drop(self, rail: Rail) -> None:
        """Destroys a rail's queue pair. Afterwards no NIC reads or writes anything for the rail."""
        del self.open[rail.index], self._completions.owners[rail.first_id]
        for kind in range(IDS_A_RAIL):
            del self._completions.handlers[rail.first_id + kind]
        rail.close()

    def close(self) -> None:
        for rail in list(self.open.values()):
            self.drop(rail)
