"""Jobs that start one another."""

from __future__ import annotations

from collections.abc import Mapping

from meltano_dagster.errors import Problem
from meltano_dagster.project.entries import Job


def endless_circle(job: Job, jobs: Mapping[str, Job]) -> Problem | None:
    """The fault of a job whose `after` annotations lead back to itself."""
    earlier = list(job.annotations.after)
    for name in earlier:  # The list grows as it is walked.
        if name in jobs:
            earlier += [other for other in jobs[name].annotations.after if other not in earlier]
    if job.name not in earlier:
        return None
    message = f"The job '{job.name}' comes after itself, so it would never stop running."
    return Problem(message, "Remove an `after` from that circle.", job.location)
