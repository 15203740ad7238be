"""The options under `annotations: {dagster: ...}`, which Meltano ignores."""

from __future__ import annotations

import datetime as dt
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from meltano_dagster.errors import ConfigurationError, Warn
from meltano_dagster.project.fields import Fields
from meltano_dagster.project.intervals import is_cron

CADENCES = ("hourly", "daily", "weekly", "monthly")
AUTOMATIONS = ("eager", "on_missing")
ON_NEW = ("allow", "warn", "block")
_EARLIEST_YEAR = 1900


@dataclass(frozen=True)
class Backfill:
    """Windows of time, and the two settings through which an extractor is given one."""

    cadence: str
    start: dt.datetime
    start_setting: str
    end_setting: str


@dataclass(frozen=True)
class Annotations:
    """The options of one entry, with those that it inherits."""

    group: str | None = None
    owners: tuple[str, ...] = ()
    tags: Mapping[str, str] = field(default_factory=dict)
    automation: str | None = None
    retries: int = 0
    retry_seconds: int = 0
    timezone: str | None = None
    loaders: tuple[str, ...] | None = None
    mappings: tuple[str, ...] | None = None
    shards: int = 1
    backfill: Backfill | None = None
    independent_streams: bool = False
    new_columns: str = "warn"
    new_streams: str = "warn"
    stall_seconds: int | None = None
    shared_tables: tuple[str, ...] = ()
    flush_seconds: int = 20
    emptied_tables: bool = False
    shared_disk: bool = False
    after: tuple[str, ...] = ()
    on_files: tuple[str, ...] = ()


_RETRY_KEYS = ("retries", "retry_seconds")
_ASSET_KEYS = ("group", "owners", "tags", "automation", *_RETRY_KEYS)
_LOAD_KEYS = ("new_columns", "new_streams", "stall_seconds")
KEYS_BY_PLACE = {
    "project": ("owners", "tags", "timezone", "shared_disk", *_LOAD_KEYS, *_RETRY_KEYS),
    "extractors": (
        *_ASSET_KEYS,
        *_LOAD_KEYS,
        *("loaders", "mappings", "shards", "backfill", "independent_streams", "shared_tables"),
    ),
    "loaders": ("flush_seconds", "emptied_tables"),
    "transformers": _ASSET_KEYS,
    "utilities": _ASSET_KEYS,
    "job": ("owners", "tags", "after", "on_files", *_RETRY_KEYS),
    "schedule": ("tags", "timezone"),
}


def read_annotations(entry: Fields, place: str, inherited: Annotations, warn: Warn) -> Annotations:
    """Lay an entry's options over the inherited ones. A faulty one is reported and left out."""
    try:
        outer = entry.section("annotations")
        fields = Fields(
            outer.data.get("dagster"),
            f"the Dagster annotations of {entry.what}",
            outer.where("dagster"),
        )
    except ConfigurationError as error:
        warn(error.problem)
        return inherited
    for problem in outer.unknown_keys(["dagster"]):
        if problem.hint:  # Other tools have keys here too, so only a near miss is a slip.
            warn(problem)
    known = KEYS_BY_PLACE.get(place, ())
    for problem in fields.unknown_keys(known):
        warn(problem)
    values: dict[str, Any] = {}
    for key in filter(fields.__contains__, known):
        try:
            values[key] = _READERS[key](fields, key)
        except ConfigurationError as error:
            warn(error.problem)
    values["tags"] = {**inherited.tags, **values.get("tags", {})}
    # A parent's empty list is for itself alone.
    values.setdefault("loaders", inherited.loaders or None)
    return replace(inherited, **values)


def _automation(fields: Fields, key: str) -> str:
    value = fields.required_text(key)
    if value not in AUTOMATIONS and not is_cron(value):
        raise fields.error(key, f"{', '.join(AUTOMATIONS)} or a cron expression")
    return value


def _timezone(fields: Fields, key: str) -> str:
    try:
        return ZoneInfo(fields.required_text(key)).key
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise fields.error(key, "a time zone, such as Europe/Paris") from None


def _backfill(outer: Fields, key: str) -> Backfill:
    fields = outer.section(key)
    for problem in fields.unknown_keys(["cadence", "start", "start_setting", "end_setting"]):
        raise ConfigurationError.of(problem)
    if (cadence := fields.required_text("cadence")) not in CADENCES:
        raise fields.error("cadence", f"one of {', '.join(CADENCES)}")
    try:
        start = dt.datetime.fromisoformat(fields.required_text("start").replace("Z", "+00:00"))
    except ValueError:
        raise fields.error("start", "a date, such as 2024-01-31") from None
    if start.year < _EARLIEST_YEAR:
        raise fields.error("start", f"a date in {_EARLIEST_YEAR} or later")
    return Backfill(
        cadence, start, fields.required_text("start_setting"), fields.required_text("end_setting")
    )


def _on_new(fields: Fields, key: str) -> str:
    if (value := fields.required_text(key)) not in ON_NEW:
        raise fields.error(key, f"one of {', '.join(ON_NEW)}")
    return value


def _switch(fields: Fields, key: str) -> bool:
    if not isinstance(value := fields.data[key], bool):
        raise fields.error(key, "true or false")
    return value


def _number(least: int, most: int) -> Callable[[Fields, str], int | None]:
    return lambda fields, key: fields.whole_number(key, least=least, most=most)


_READERS: Mapping[str, Callable[[Fields, str], Any]] = {
    "group": Fields.text,
    "owners": Fields.texts,
    "tags": Fields.variables,
    "automation": _automation,
    "retries": _number(0, 100),
    "retry_seconds": _number(0, 86_400),
    "timezone": _timezone,
    "loaders": Fields.texts,
    "mappings": Fields.texts,
    "shards": _number(1, 64),
    "backfill": _backfill,
    "independent_streams": _switch,
    "new_columns": _on_new,
    "new_streams": _on_new,
    "stall_seconds": _number(1, 604_800),
    "shared_tables": Fields.texts,
    "emptied_tables": _switch,
    "shared_disk": _switch,
    "flush_seconds": _number(0, 86_400),
    "after": Fields.texts,
    "on_files": Fields.texts,
}
