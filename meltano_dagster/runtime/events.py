"""What a run reports as it goes. Text in events is already masked; names and state are data."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from meltano_dagster.singer.catalog import Column


@dataclass(frozen=True)
class Output:
    """One or more lines that a plugin printed."""

    plugin: str
    text: str


@dataclass(frozen=True)
class Notice:
    level: Literal["debug", "info", "warning", "error"]
    text: str


@dataclass(frozen=True)
class Progress:
    """The rows that a pair, or one of its shards, has sent so far."""

    label: str
    rows: Mapping[str, int]


@dataclass(frozen=True)
class StreamResult:
    """`rows` is None for a stream sent as batch files, whose rows do not pass through us."""

    name: str
    rows: int | None
    bookmark: Any = None
    columns: tuple[Column, ...] = ()
    table: str | None = None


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


@dataclass(frozen=True)
class DbtNodeEnded:
    """dbt's own event for the result of a model, seed, snapshot or test."""

    event: dict[str, Any]


Event = Output | Notice | Progress | LoadEnded | DbtNodeEnded
Emit = Callable[[Event], None]
