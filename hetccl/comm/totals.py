"""The statistics of the whole process, which include the groups that no longer exist."""

from __future__ import annotations

import os
from typing import Any, Protocol, get_args
from weakref import WeakKeyDictionary

from ..common.repairs import Repair, Repairs
from ..link.ledger import Amounts, CountedLinks, add_to, of_process, readings, sum_of
from ..link.stats import Tally


class Counted(Protocol):
    """A group, as the totals see it."""

    links: CountedLinks

    def amounts(self) -> Amounts:
        """What the group has counted apart from its links: its calls, and its Tally."""


# Each open group, with the repairs of its job's control connections.
_groups: WeakKeyDictionary[Counted, Repairs] = WeakKeyDictionary()
_of_groups: Amounts = {}
_of_control: Amounts = {}
for _inherited in (_groups, _of_groups, _of_control):
    os.register_at_fork(after_in_child=_inherited.clear)


def include(group: Counted, control: Repairs) -> None:
    with readings.lock:
        _groups[group] = control


def retire(group: Counted) -> None:
    """Takes a group's last counts, as it closes."""
    with readings.lock:
        if control := _groups.pop(group, None):
            _update(group, control)


def of_the_process() -> dict[str, Any]:
    """The value of "process" in `hetccl.stats`."""
    with readings.lock:
        for group, control in list(_groups.items()):
            _update(group, control)
        return {
            **sum_of(list(of_process.values())),
            "calls": 0,
            **Tally()._asdict(),
            **_of_groups,
            "by_link": of_process.by_link(),
            "control_repairs": {**dict.fromkeys(get_args(Repair), 0), **_of_control},
        }


def _update(group: Counted, control: Repairs) -> None:
    group.links.update_ledger()
    add_to(_of_groups, readings.news(group, group.amounts()))
    add_to(_of_control, readings.news(control, dict(control.counts.items())))
