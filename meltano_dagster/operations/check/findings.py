"""What a check reports."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from meltano_dagster.errors import Problem

Level = Literal["error", "warning", "note"]
LEVELS: tuple[Level, ...] = ("error", "warning", "note")


@dataclass(frozen=True)
class Finding:
    """An error stops a run or spoils its result. A note tells what was assumed or not checked.

    `code` names the kind of finding, for programs. No text holds a setting's value.
    """

    level: Level
    code: str
    problem: Problem
