"""`hetccl doctor DUMP_DIR`: reads the ranks' dumps, and prints what is wrong with each job."""

from __future__ import annotations

from pathlib import Path

from ...cluster.units import spell_bandwidth
from ..flags import check_outputs
from ..terminal import say
from . import timeline
from .jobs import MOST_NAMED, Job, dump_files, read_jobs, some, spell_ranks
from .lateness import late_ranks
from .postmortem import diagnose
from .request import request_dumps
from .slow_links import slow_links


def examine(folder: Path, requests: bool, timeline_file: Path | None) -> int:
    """Diagnoses every job that has dumps in `folder`.

    Returns the exit status: 1 if any went wrong.
    """
    check_outputs(timeline_file)
    jobs = read_jobs(request_dumps(folder) if requests else dump_files(folder))
    if not jobs:
        raise ValueError(
            f"{str(folder)!r} is not a folder with a dump in it; set HETCCL_DUMP_DIR for the job, "
            "or call hetccl.dump(folder), and gather every host's files"
        )
    status = 0
    for name, job in jobs.items():
        say(f"Job {name}: dumps from {len(job.dumps)} of {len(job.ranks)} ranks")
        lines = [*_failure(job), *_late_ranks(job), *_slow_links(job)]
        say(*lines or ["  No rank has failed, is stalled or is habitually late."])
        if untimed := [rank for rank, dump in job.dumps.items() if dump.clock is None]:
            say(
                f"  The dumps of {spell_ranks(untimed)} are of version 1, which has no times for "
                "lateness, links or a timeline."
            )
        status |= bool(lines)
    if timeline_file:
        timeline.write(timeline_file, jobs)
    return status


def _failure(job: Job) -> list[str]:
    if not (finding := diagnose(job)):
        return []
    named = some(map(job.name, finding.culprits)) or "not known"
    return [f"Culprit: {named}", *(f"  {reason}" for reason in finding.reasons[:MOST_NAMED])]


def _late_ranks(job: Job) -> list[str]:
    if not (habits := late_ranks(job)):
        return []
    lines = [f"Habitually late: {some(map(job.name, sorted(habit.rank for habit in habits)))}"]
    for habit in habits[:MOST_NAMED]:
        cost = f"which took {habit.share:.0%} of the time"
        lines.append(f"  rank {habit.rank} was {habit} of {job.describe(habit.group)}, {cost}")
    if any(habit.with_its_domain for habit in habits):
        lines.append("  A library joins these ranks' devices, so any one of them may be the cause.")
    return lines


def _slow_links(job: Job) -> list[str]:
    links = slow_links(job)
    lines = [
        f"Slow link: {job.name(sender)} sends to {job.name(receiver)} over {transport} at no "
        f"more than {spell_bandwidth(latest)}, and has reached {spell_bandwidth(best)}"
        for sender, receiver, transport, best, latest in links[:MOST_NAMED]
    ]
    return lines + [f"  and {len(links) - MOST_NAMED} more"] * (len(links) > MOST_NAMED)
