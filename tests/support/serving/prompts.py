"""Prompts that differ from each other at every position."""

import random

_THINGS = ["lantern", "otter", "violin", "glacier", "turnip", "compass", "falcon", "kettle"]


def token_ids(seed, length):
    return random.Random(seed).choices(range(100, 40000), k=length)


def question(seed, facts=6):
    """A user's message of about eleven tokens for each fact."""
    choose = random.Random(seed)
    text = " ".join(
        f"The {choose.choice(_THINGS)} costs {choose.randrange(1000)} coins." for _ in range(facts)
    )
    return {"role": "user", "content": f"{text} What does the first thing cost?"}
