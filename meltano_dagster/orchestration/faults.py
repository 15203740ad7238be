"""Telling of a project's faults while its definitions load all the same."""

from __future__ import annotations

import warnings

from meltano_dagster.errors import Problem
from meltano_dagster.settings.secrets import hide_url_secrets


class MeltanoProjectWarning(UserWarning):
    """A fault in the project, in spite of which its definitions load."""


def report(problem: Problem) -> None:
    warnings.warn(str(problem), MeltanoProjectWarning, stacklevel=1)


def with_cause(heading: str, cause: object) -> str:
    """Markdown for a description, which shows the cause as it is."""
    lines = hide_url_secrets(str(cause)).splitlines()
    return "\n".join([f"**{heading}:**", "", *(f"    {line}" for line in lines)])
