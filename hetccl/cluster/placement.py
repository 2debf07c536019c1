"""Finds one rank of a running job in a topology file."""

from __future__ import annotations

from typing import NamedTuple

from ..bootstrap.peer_info import Stated
from ..launch import find, local_rank
from .description import Description, Host, has, listed
from .schema import vendor_names


class Placement(NamedTuple):
    """The domain in which a topology file puts a rank, and what else it states about the rank."""

    domain: str
    vendor: str  # empty if the file states none
    stated: Stated


class Finder:
    """Looks up one rank in a topology file: `early`, before it has a device, and `late`, after."""

    def __init__(self, file: Description, rank: int, ranks: int, host: str, domain: str) -> None:
        """`ranks` is the job's size, and `domain` is the rank's HETCCL_DOMAIN."""
        self.file, self._rank, self._host, self._domain = file, rank, host, domain
        self._me = f"rank {rank} on {host}"
        for name, own in file.domains.items():
            last = max((span[-1] for span in (*file.ranks[name], *own.border_ranks)), default=0)
            if last >= ranks:
                raise file.error((name,), f"it has rank {last}, but the job has only {ranks} ranks")

    def early(self) -> Placement | None:
        """Places the rank by its number, host or HETCCL_DOMAIN.

        None means that its vendor must decide.
        """
        file = self.file
        claims = [name for name, spans in file.ranks.items() if has(spans, self._rank)]
        claims = claims or [n for n in file.domains if not file.ranks[n] and self._host_entry(n)]
        if len(claims) > 1 and self._domain in claims:
            claims = [self._domain]
        if not claims and self._domain in self._open_domains():
            claims = [self._domain]
        return self._only(claims) if claims else None

    def late(self, early: Placement | None, vendor: str) -> Placement:
        """Checks an early placement against the device's vendor, or places the rank by vendor."""
        if early and early.vendor not in ("", vendor):
            cause = f"it is {early.vendor}, but {self._me} has a {vendor} device; see HETCCL_DEVICE"
            raise self.file.error((early.domain, "vendor"), cause)
        meant = {
            n: self.file.domains[n].vendor or vendor_names().get(n.lower())
            for n in self._open_domains()
        }
        return early or self._only([name for name in meant if meant[name] == vendor])

    def _open_domains(self) -> list[str]:
        """The domains that list neither ranks nor hosts, and so take the ranks of their vendor."""
        return [n for n in self.file.domains if not (self.file.ranks[n] or self.file.hosts[n])]

    def _host_entry(self, name: str) -> Host | None:
        """The entry for this rank's host in domain `name`.

        An exact name is preferred to a pattern.
        """
        found = [host for host in self.file.hosts[name] if host.matches(self._host)]
        found = [host for host in found if not host.ranks or has(host.ranks, self._rank)]
        return min(found, key=lambda host: host.is_pattern, default=None)

    def _only(self, claims: list[str]) -> Placement:
        """The placement in the single domain that claims the rank.

        Raises ValueError for none or several.
        """
        file = self.file
        if not claims:
            raise file.error((), f"{self._me} is in no domain; add its rank or its host to one")
        name, *others = claims
        if others:
            cause = f"{self._me} is also in domain {others[0]!r}; state the ranks of each"
            raise file.error((name,), cause)
        if self._domain not in ("", name):
            raise file.error((name,), f"it has {self._me}, whose HETCCL_DOMAIN is {self._domain!r}")
        host = self._host_entry(name)
        if file.hosts[name] and not host:
            cause = f"they do not put rank {self._rank} on {self._host}, which is where it runs"
            raise file.error((name, "hosts"), cause)
        stated = file.stated(name, host, self._rank, *self._place_on(name, host))
        return Placement(name, file.domains[name].vendor, stated)

    def _place_on(self, name: str, host: Host | None) -> tuple[int, int]:
        """This rank's index among the domain's ranks on its host, and their count or else 0."""
        if host and host.ranks:
            return listed(host.ranks).index(self._rank), sum(map(len, host.ranks))
        ranks, hosts, launched = listed(self.file.ranks[name]), self.file.hosts[name], find()
        count = self.file.domains[name].ranks_per_host
        if not count and ranks and hosts and not any(each.is_pattern for each in hosts):
            count = -(-len(ranks) // len(hosts))
        count = count or (launched and launched.local_size) or 0
        place = local_rank()
        if place is None:
            place = ranks.index(self._rank) if ranks else self._rank
        return place % count if count else place, count
