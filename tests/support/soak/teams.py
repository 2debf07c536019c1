"""The groups of one episode: the world, its subgroups, and groups on a store of their own."""

import contextlib
from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

import hetccl
from hetccl.errors import HetcclError

_MOST_BESIDE_THE_WORLD = 4


@dataclass(frozen=True, eq=False)
class Team:
    """A group, as every rank knows it. `group` is None on a rank that is not a member."""

    group: dist.ProcessGroup | None
    # World ranks, in the order of their ranks in the group.
    members: list[int]
    # Whether it is a group between jobs, which knows nothing of the world's ranks.
    is_separate: bool = False

    @contextlib.contextmanager
    def blamed(self):
        """Sets `team` on an error that leaves this block, unless an inner block already has."""
        try:
            yield
        except HetcclError as error:
            vars(error).setdefault("team", self)
            raise

    def destroy(self):
        if self.group in c10d._world.pg_map:
            dist.destroy_process_group(self.group)
        elif self.group:
            self.group.shutdown()


class Teams:
    """All of an episode's groups.

    Every rank makes the same random changes, even as a non-member.
    """

    def __init__(self, dice, other_store, seconds):
        self.world = Team(dist.group.WORLD, list(range(dist.get_world_size())))
        self.all = [self.world]
        self._dice, self._other_store = dice, other_store
        self._timeout = timedelta(seconds=seconds)
        self._separates_made = 0

    def pick(self):
        return self._dice.choice([self.world, *self.all])

    def change(self, may_separate):
        others = len(self.all) - 1
        if self._dice.randrange(_MOST_BESIDE_THE_WORLD) < others:
            team = self.all.pop(self._dice.randint(1, others))
            with team.blamed():
                team.destroy()
        else:
            self.all.append(self.make(may_separate and self._dice.random() < 0.5))

    def make(self, is_separate):
        everyone = self.world.members
        members = self._dice.sample(everyone, self._dice.randint(2, len(everyone)))
        return self._separate(members) if is_separate else self._subgroup(sorted(members))

    def set_timeout(self, seconds):
        self._timeout = timedelta(seconds=seconds)
        for team in self.all:
            if team.group:
                team.group.set_timeout(self._timeout)

    def destroy(self):
        for team in self.all:
            if team.is_separate:
                team.destroy()
        dist.destroy_process_group()

    def _subgroup(self, members):
        with Team(None, members).blamed():
            group = dist.new_group(members, self._timeout)
        return Team(group if dist.get_rank() in members else None, members)

    def _separate(self, members):
        """A group on the other store, made directly or by the torch helper that RL code uses."""
        self._separates_made += 1
        name, is_direct = f"separate-{self._separates_made}", self._dice.random() < 0.5
        if dist.get_rank() not in members:
            return Team(None, members, is_separate=True)
        store = dist.PrefixStore(name, self._other_store)
        rank, size = members.index(dist.get_rank()), len(members)
        with Team(None, members, is_separate=True).blamed():
            if is_direct:
                group = hetccl.ProcessGroupHetccl(store, rank, size, self._timeout)
            else:
                group, _ = c10d._new_process_group_helper(
                    size, rank, [], "hetccl", store, group_name=name, timeout=self._timeout
                )
                c10d._world.pg_group_ranks[group] = {each: each for each in range(size)}
        return Team(group, members, is_separate=True)
