"""A rank's recent calls and its groups' state, as JSON. docs/faults.md has the format."""

from __future__ import annotations

import json
import time
from pathlib import Path
from typing import Any

from . import __version__
from .card import Contact

FORMAT, VERSION = "hetccl-dump", 1


def write(folder: Path, job: str, me: Contact, groups: list[dict[str, Any]]) -> Path:
    dump = {
        "format": FORMAT,
        "version": VERSION,
        "hetccl": __version__,
        "job": job,
        "time": time.time(),
        "rank": me.rank,
        "host": me.host,
        "groups": groups,
    }
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"hetccl-{job}-rank{me.rank}.json"
    # A rank that is killed while it writes must leave its last dump whole.
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(dump, indent=1), "utf-8")
    return draft.replace(path)
