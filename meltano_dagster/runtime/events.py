"""The events of a run: what it reports as it goes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from meltano_dagster.masking.masker import Masker
from meltano_dagster.singer.catalog import Column


@dataclass(frozen=True)
class Output:
    """One or more lines that a plugin printed."""

    plugin: str
    text: str


@dataclass(frozen=True)
class Notice:
    """A message of our own."""

    level: Literal["debug", "info", "warning", "error"]
    text: str


@dataclass(frozen=True)
class Progress:
    """The rows that a pair, or one of its shards, has sent so far."""

    label: str
    rows: Mapping[str, int]


@dataclass(frozen=True)
class Verification:
    """What a look at the destination found of one stream, after the load."""

    is_verified: bool
    reason: str | None = None
    """Why it is not verified."""
    table: str | None = None
    """The table's full name."""
    row_count: int | None = None
    is_estimate: bool = False


@dataclass(frozen=True)
class StreamResult:
    """What a load did to one stream. `rows` is None if they went as batch files, and not by us."""

    name: str
    rows: int | None
    bookmark: Any = None
    columns: tuple[Column, ...] = ()
    table: str | None = None
    verification: Verification | None = None
    is_silent: bool = False
    """Whether the extractor was asked for it, and sent nothing of it, not even a schema."""


@dataclass(frozen=True)
class LoadEnded:
    """A pair, or one of its shards, has ended. Only if it `succeeded` have its rows arrived."""

    label: str
    extractor: str
    loader: str
    state_id: str | None
    succeeded: bool
    seconds: float
    streams: Mapping[str, StreamResult] = field(default_factory=dict)
    drift: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """By stream, a sentence for each change at the source that has not been accepted."""


@dataclass(frozen=True)
class DbtNodeEnded:
    """dbt's own event for the result of a model, seed, snapshot or test."""

    event: dict[str, Any]


Event = Output | Notice | Progress | LoadEnded | DbtNodeEnded
Listener = Callable[[Event], None]


def masked(event: Event, masker: Masker) -> Event:
    """The event without its secrets. The names of streams and nodes are keys, and stay."""
    match event:
        case Output() | Notice():
            return replace(event, text=masker.mask(event.text))
        case LoadEnded():
            streams = {
                name: replace(result, bookmark=masker.mask_values(result.bookmark))
                for name, result in event.streams.items()
            }
            return replace(event, streams=streams)
        case DbtNodeEnded():
            info = event.event["info"]
            return DbtNodeEnded({**event.event, "info": {**info, "msg": masker.mask(info["msg"])}})
    return event
