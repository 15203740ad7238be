"""Refusals: what a guard says when some streams, or a whole run, must not go on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal

from msgspec import Struct, field

from meltano_dagster.errors import Location

_MOST_LISTED = 20


class Remedy(Struct, frozen=True):
    """A run that ends a refusal, apart from its pair, environment, state ID and mappings."""

    purpose: str
    """The start of a sentence, such as "To load them from scratch"."""
    command: Literal["run", "resync", "accept", "verify"]
    streams: tuple[str, ...] = ()
    options: Mapping[str, bool | str] = field(default_factory=dict)
    """Named as in Dagster's launchpad, such as `full_refresh`."""


class Refusal(Struct, frozen=True):
    """A reason not to load. `load/remedies.py` puts it into words, as an error or a warning."""

    code: str
    reason: str
    streams: Mapping[str, str] = field(default_factory=dict)
    """The catalog's streams that it holds back, each with its own fact or "". With none, all."""
    remedies: Sequence[Remedy | str] = ()
    """Each is a run, or a sentence that says what to change."""
    location: Location | None = None

    @property
    def message(self) -> str:
        return self.reason + listed({name: fact for name, fact in self.streams.items() if fact})


def listed(facts: Mapping[str, str]) -> str:
    """A line for each of the first few streams, to follow a colon."""
    lines = [f"{stream}: {fact}" for stream, fact in facts.items()]
    if len(lines) > _MOST_LISTED:
        lines[_MOST_LISTED:] = [f"and {len(lines) - _MOST_LISTED:,} more"]
    return "".join(f"\n  {line}" for line in lines)
