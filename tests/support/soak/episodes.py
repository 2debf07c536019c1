"""Turns a seed into episodes.

An episode is one job, from its start to a kill, freeze or clean end. In the episode of
rejoins, the world instead shrinks and grows again after each kill.
"""

import random
from dataclasses import dataclass, replace

# Ranks are played by a crew of processes. The first few are never killed, to show any growth.
VETERANS = 2
CREW = 6
FEWEST_EPISODES = 4
FEATURES = {
    "threads": "threads make calls at once, each in its own group",
    "signals": "signal handlers make calls",
    "destroys": "a signal handler destroys a busy group",
    "forks": "a forked child tries a call",
    "dropped": "Works are dropped without a wait",
    "receives": "receives stay open across other calls",
    "strided": "tensors are not contiguous",
    "separate": "groups stand on another store, with their ranks in another order",
}
_CALLS_BETWEEN_REJOINS = 60
_NETWORK_KINDS = ("reset", "reset", "flap")
_KINDS = ("kill", "freeze", "pause", "kill")


@dataclass(frozen=True)
class Fault:
    kind: str
    victim: int
    after_calls: int
    # A further wait, so that the signal falls anywhere in a call.
    jitter: float
    pause_seconds: float = 0.0
    # For a rejoin: a rank that is killed while the others shrink the world.
    second_victim: int | None = None


@dataclass(frozen=True)
class Episode:
    name: str
    # For each rank, its place in the crew and its settings.
    places: list[int]
    settings: list[dict[str, str]]
    # Any pauses, resets and flaps, and then the fault that ends the episode. With none, it ends
    # after `calls`.
    faults: list[Fault]
    calls: int
    features: tuple[str, ...] = ()
    # Whether every fault is a rejoin. `calls` are then made after the last.
    is_elastic: bool = False
    # Whether the process that gets this episode is a replacement, which joins the running world.
    is_under_way: bool = False

    def __str__(self):
        ranks = (
            f"  rank {rank}: " + " ".join(f"{name}={value}" for name, value in own.items())
            for rank, own in enumerate(self.settings)
        )
        faults = (f"  {f.kind} rank {f.victim} after {f.after_calls} calls" for f in self.faults)
        if self.is_elastic:
            faults = [f"  {len(self.faults)} rejoins"]
        return "\n".join([self.name, *ranks, *faults])


def plan(seed, job, calls, faults, devices, libraries, features, rejoins=0, network_faults=0):
    dice = random.Random(f"{seed}/{job}")
    kinds = [_KINDS[index % len(_KINDS)] for index in range(faults)]
    stories = [[kind] for kind in kinds if kind != "pause"]
    for _ in range(kinds.count("pause")):
        dice.choice(stories).insert(0, "pause")
    dice.shuffle(stories)
    stories += [[]] * max(1, FEWEST_EPISODES - len(stories))
    for index in range(network_faults):
        # The story of a job that ends cleanly has no fault at which to end, so it gets none.
        dice.choice([story for story in stories if story]).insert(0, _NETWORK_KINDS[index % 3])
    # Uneven, so that some faults come while the first links are being made.
    weights = [[dice.random() for _ in story or [None]] for story in stories]
    scale = calls / sum(map(sum, weights))
    name = f"seed {seed}, job {job}, episode"
    first = _calm(dice, f"{name} 0", devices)
    middle = [
        _episode(
            dice,
            f"{name} {number + 1}",
            story,
            [int(scale * weight) + 1 for weight in weights[number]],
            devices,
            libraries,
        )
        for number, story in enumerate(stories)
    ]
    last = _calm(dice, f"{name} {len(stories) + 1 + bool(rejoins)}", devices)
    if rejoins:
        middle.append(_rejoins(dice, f"{name} {len(stories) + 1}", rejoins, devices, libraries))
    return [replace(episode, features=features) for episode in (first, *middle, last)]


def _calm(dice, name, devices):
    """An episode with no fault.

    The soak begins with one, which warms up the processes that are never killed. It also ends with
    one, which frees any Gloo call that a fault has left behind.
    """
    places = list(range(VETERANS))
    widest = {"HETCCL_TRANSPORT": "tcp", "HETCCL_SOCKETS": "2"}
    settings = _layout(dice, [devices[place % len(devices)] for place in places], ["builtin"])
    apart = [own | widest | {"HETCCL_DOMAIN": f"own-{rank}"} for rank, own in enumerate(settings)]
    return Episode(name, places, apart, faults=[], calls=40)


def _episode(dice, name, story, stretches, devices, libraries):
    size = dice.randint(2, 5)
    veterans = dice.sample(range(VETERANS), min(VETERANS, size - ("kill" in story)))
    places = veterans + dice.sample(range(VETERANS, CREW), size - len(veterans))
    dice.shuffle(places)
    mortals = [rank for rank, place in enumerate(places) if place >= VETERANS]
    faults = [
        Fault(
            kind=kind,
            victim=dice.choice(mortals if kind == "kill" else range(size)),
            after_calls=stretch,
            jitter=dice.uniform(0, 0.02),
            pause_seconds=dice.uniform(0.01, 0.5),
        )
        for kind, stretch in zip(story, stretches, strict=False)
    ]
    settings = _layout(dice, [devices[place % len(devices)] for place in places], libraries)
    return Episode(name, places, settings, faults, sum(stretches))


def _rejoins(dice, name, count, devices, libraries):
    """One world of five ranks, in which `count` kills are each followed by a replacement."""
    places = list(range(VETERANS + 3))
    dice.shuffle(places)
    mortals = [rank for rank, place in enumerate(places) if place >= VETERANS]
    faults = []
    for _ in range(count):
        victim, second = dice.sample(mortals, 2)
        calls, jitter = dice.randint(1, _CALLS_BETWEEN_REJOINS), dice.uniform(0, 0.02)
        second = second if dice.random() < 0.3 else None
        faults.append(Fault("rejoin", victim, calls, jitter, second_victim=second))
    settings = _layout(dice, [devices[place % len(devices)] for place in places], libraries)
    return Episode(name, places, settings, faults, calls=40, is_elastic=True)


def _layout(dice, devices, libraries):
    # Only `auto` gives ipc where a pair can have it, and something else where it cannot.
    transports = ["shm", "tcp"] + ["auto"] * (set(devices) != {"cpu"})
    shared = {"HETCCL_TRANSPORT": dice.choice(transports), "HETCCL_SOCKET_IFNAME": "lo"}
    # Not by the machine's cores, so that a seed means the same everywhere.
    shared |= {"HETCCL_THREADS": dice.choice("12"), "HETCCL_SOCKETS": dice.choice("12")}
    if dice.random() < 0.5:
        shared |= {"HETCCL_HOST_MEMORY": "8M", "HETCCL_DEVICE_MEMORY": "8M"}
    letters = "abc"[: dice.randint(1, min(3, len(devices)))]
    library_of = {letter: dice.choice(libraries) for letter in letters}
    homes = [*letters, *dice.choices(letters, k=len(devices) - len(letters))]
    dice.shuffle(homes)
    return [
        {
            "HETCCL_DEVICE": device,
            "HETCCL_DOMAIN": f"{device.partition(':')[0]}-{letter}",
            "HETCCL_LIBRARY": library_of[letter] if device == "cpu" else "auto",
            **shared,
        }
        for device, letter in zip(devices, homes, strict=True)
    ]
