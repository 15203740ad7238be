"""Annotations: our options in meltano.yml, under `annotations.dagster`, which Meltano ignores."""

from __future__ import annotations

import datetime as dt
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

from meltano_dagster.errors import ConfigurationError, Warn
from meltano_dagster.project.fields import ASTRAY, GUARDING_ANNOTATIONS, Fields, guards_data

CADENCES = ("hourly", "daily", "weekly", "monthly")
AUTOMATIONS = ("eager", "on_missing", "on_new_rows")
ON_NEW = ("allow", "warn", "block")
DBT_METADATA = ("row_count", "column_metadata")
_EARLIEST_YEAR = 1900
_MINUTES = {"m": 1, "h": 60, "d": 24 * 60, "w": 7 * 24 * 60}
_DURATION_PART = re.compile(r"([0-9]{1,5}) *([mhdw]) *")


@dataclass(frozen=True)
class Backfill:
    """Windows of time, and the two settings through which an extractor is given one."""

    cadence: str
    start: dt.datetime
    start_setting: str
    end_setting: str
    partitioned: bool = False
    """Whether the streams' assets are themselves partitioned by these windows."""


@dataclass(frozen=True)
class ScheduledVerify:
    """When to compare an extractor's tables with their source, and what to mend."""

    cron: str
    repair: bool = False
    deleted: str = "report"


@dataclass(frozen=True)
class Freshness:
    """How old an asset's latest materialization may be."""

    fail_after: dt.timedelta
    warn_after: dt.timedelta | None = None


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
    verify: ScheduledVerify | None = None
    backfill: Backfill | None = None
    independent_streams: bool = False
    lookback: dt.timedelta | None = None
    new_columns: str = "warn"
    new_streams: str = "warn"
    variable_streams: tuple[str, ...] = ()
    unmatched: tuple[str, ...] = ()
    stall_seconds: int | None = None
    direct_copy: bool = True
    shared_tables: tuple[str, ...] = ()
    flush_seconds: int = 20
    look_seconds: int = 60
    look_bytes: int = 10**9
    emptied_tables: tuple[str, ...] = ()
    shared_disk: bool = False
    after: tuple[str, ...] = ()
    on_files: tuple[str, ...] = ()
    pool: str | None = None
    op_tags: Mapping[str, Any] = field(default_factory=dict)
    deps: tuple[tuple[str, ...], ...] = ()
    """Asset keys, each as its parts."""
    freshness: Freshness | None = None
    streams: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """By glob, the options that the streams which it matches have in place of these."""
    select: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    include_metadata: tuple[str, ...] = ()

    def for_stream(self, name: str) -> Annotations:
        """The options of one stream. Every glob that matches applies, and a later one wins."""
        annotations = self
        for glob, values in self.streams.items():
            if matches(name, glob):
                annotations = annotations.overlaid(values)
        return annotations

    def varies(self, stream: str) -> bool:
        return any(matches(stream, glob) for glob in self.variable_streams)

    def overlaid(self, values: Mapping[str, Any]) -> Annotations:
        """The options with these laid over them. Tags add up, and any other option is replaced."""
        tags = {key: {**getattr(self, key), **values.get(key, {})} for key in ("tags", "op_tags")}
        return replace(self, **{**values, **tags})


def matches(stream: str, glob: str) -> bool:
    """Whether a glob matches a stream, or is its very name, which may hold a bracket."""
    return stream == glob or fnmatchcase(stream, glob)


def lists_table(globs: Collection[str], table: str) -> bool:
    """Whether a glob matches a table's name, with or without its schema and database."""
    parts = table.lower().split(".")
    names = [".".join(parts[start:]) for start in range(len(parts))]
    return any(matches(name, glob.lower()) for name in names for glob in globs)


_RETRY_KEYS = ("retries", "retry_seconds")
_STREAM_KEYS = ("group", "owners", "tags", "automation", "deps", "freshness")
_STEP_KEYS = ("pool", "op_tags")
_ASSET_KEYS = (*_STREAM_KEYS, *_STEP_KEYS, *_RETRY_KEYS)
_DBT_KEYS = (*_ASSET_KEYS, "select", "exclude", "include_metadata")
_LOAD_KEYS = ("new_columns", "new_streams", "stall_seconds", "direct_copy")
KEYS_BY_PLACE = {
    "project": ("owners", "tags", "timezone", "shared_disk", *_LOAD_KEYS, *_RETRY_KEYS),
    "extractors": (
        *_ASSET_KEYS,
        *_LOAD_KEYS,
        *("loaders", "mappings", "shards", "backfill", "independent_streams", "shared_tables"),
        "lookback",
        *("variable_streams", "unmatched"),
        "verify",
        "streams",
    ),
    "mappers": ("unmatched",),
    "loaders": (
        "unmatched",
        "flush_seconds",
        "look_seconds",
        "look_bytes",
        "emptied_tables",
        "direct_copy",
        *_STEP_KEYS,
    ),
    "transformers": _DBT_KEYS,
    "utilities": _DBT_KEYS,
    "job": ("owners", "tags", "after", "on_files", *_RETRY_KEYS),
    "schedule": ("tags", "timezone"),
}


def read_annotations(entry: Fields, place: str, inherited: Annotations, warn: Warn) -> Annotations:
    """Lay an entry's options over the inherited ones.

    A faulty one is reported and left out, unless it is there to keep data out of a destination.
    """
    try:
        outer = entry.section("annotations")
        fields = Fields(
            outer.data.get("dagster"),
            f"the Dagster annotations of {entry.what}",
            outer.where("dagster"),
        )
    except ConfigurationError as error:
        if guards_data(entry.data.get("annotations")):
            raise
        warn(replace(error.problem, code="project"))
        return inherited
    for problem in outer.unknown_keys(["dagster"], ASTRAY):
        if problem.hint:  # Other tools have keys here too, so only a near miss is a slip.
            warn(problem)
    values = _read_options(fields, KEYS_BY_PLACE.get(place, ()), warn)
    # A parent's empty list is for itself alone.
    values.setdefault("loaders", inherited.loaders or None)
    return inherited.overlaid(values)


def _read_options(fields: Fields, known: Collection[str], warn: Warn) -> dict[str, Any]:
    for problem in fields.unknown_keys(known, ASTRAY):
        warn(problem)
    values: dict[str, Any] = {}
    for key in filter(fields.__contains__, known):
        try:
            values[key] = _streams(fields, warn) if key == "streams" else _READERS[key](fields, key)
        except ConfigurationError as error:
            if key in GUARDING_ANNOTATIONS:
                raise
            warn(replace(error.problem, code="project"))
    return values


def _streams(outer: Fields, warn: Warn) -> dict[str, dict[str, Any]]:
    globs = outer.section("streams")
    keys = (*_STREAM_KEYS, "lookback")
    return {str(glob): _read_options(globs.section(glob), keys, warn) for glob in globs.data}


def _automation(fields: Fields, key: str) -> str:
    value = fields.required_text(key)
    if value not in AUTOMATIONS and len(value.split()) != 5:  # Dagster judges the fields.
        raise fields.error(key, f"{', '.join(AUTOMATIONS)} or a cron expression")
    return value


def _timezone(fields: Fields, key: str) -> str:
    from zoneinfo import ZoneInfo, ZoneInfoNotFoundError  # Slow to import.

    try:
        return ZoneInfo(fields.required_text(key)).key
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise fields.error(key, "a time zone, such as Europe/Paris") from None


def _backfill(outer: Fields, key: str) -> Backfill:
    fields = _section(outer, key, "cadence", "start", "start_setting", "end_setting", "partitioned")
    cadence = fields.choice("cadence", CADENCES) or fields.required_text("cadence")
    try:
        start = dt.datetime.fromisoformat(fields.required_text("start").replace("Z", "+00:00"))
    except ValueError:
        raise fields.error("start", "a date, such as 2024-01-31") from None
    if start.year < _EARLIEST_YEAR:
        raise fields.error("start", f"a date in {_EARLIEST_YEAR} or later")
    settings = fields.required_text("start_setting"), fields.required_text("end_setting")
    return Backfill(cadence, start, *settings, fields.flag("partitioned"))


def _verify(outer: Fields, key: str) -> ScheduledVerify:
    fields = _section(outer, key, "cron", "repair", "deleted")
    deleted = fields.choice("deleted", ("report", "ignore", "mark", "remove")) or "report"
    return ScheduledVerify(fields.required_text("cron"), fields.flag("repair"), deleted)


def _section(outer: Fields, key: str, *known: str) -> Fields:
    fields = outer.section(key)
    for problem in fields.unknown_keys(known):
        raise ConfigurationError.of(problem)
    return fields


def _freshness(outer: Fields, key: str) -> Freshness:
    fields = _section(outer, key, "warn_after", "fail_after")
    fail_after = _duration(fields, "fail_after")
    warn_after = _duration(fields, "warn_after") if "warn_after" in fields else None
    if warn_after and warn_after >= fail_after:
        raise fields.error("warn_after", "shorter than 'fail_after'")
    return Freshness(fail_after, warn_after)


def _duration(fields: Fields, key: str) -> dt.timedelta:
    text = fields.required_text(key).strip().lower()
    minutes = sum(int(count) * _MINUTES[unit] for count, unit in _DURATION_PART.findall(text))
    if not minutes or _DURATION_PART.sub("", text):
        raise fields.error(key, "minutes, hours, days or weeks, such as 90m, 2h, 1d12h or 1w")
    return dt.timedelta(minutes=minutes)


def _lookback(fields: Fields, key: str) -> dt.timedelta:
    is_zero = re.fullmatch("0+[mhdw]?", fields.required_text(key).strip())
    return dt.timedelta() if is_zero else _duration(fields, key)


def _asset_keys(fields: Fields, key: str) -> tuple[tuple[str, ...], ...]:
    """Read asset keys, each written as Dagster shows it, `a/b`, or as the list of its parts."""
    value = fields.data[key]
    keys = [
        item if isinstance(item, list) else item.split("/") if isinstance(item, str) else [item]
        for item in ([value] if isinstance(value, str) else fields.items(key))
    ]
    parts = [part for each in keys for part in each]
    if not all(keys) or any(
        isinstance(part, Mapping | list | None) or part == "" for part in parts
    ):
        raise fields.error(key, "a list of asset keys, such as [raw/orders, exchange_rates]")
    return tuple(tuple(map(str, each)) for each in keys)


def _tables_or_all(fields: Fields, key: str) -> tuple[str, ...]:
    if isinstance(fields.data[key], list):
        return fields.texts(key)
    return ("*",) if fields.flag(key) else ()


def _pool(fields: Fields, key: str) -> str:
    if not re.fullmatch(r"\S+", value := fields.required_text(key)):
        raise fields.error(key, "a name without spaces")
    return value


def _op_tags(fields: Fields, key: str) -> dict[str, Any]:
    """Read an op's tags, whose values may be whole mappings, as that of `dagster-k8s/config` is."""
    tags = fields.section(key).data
    return {str(name): value for name, value in tags.items() if value is not None}


def _on_new(fields: Fields, key: str) -> str:
    return fields.choice(key, ON_NEW) or fields.required_text(key)


def _dbt_metadata(fields: Fields, key: str) -> tuple[str, ...]:
    if not set(values := fields.texts(key)) <= set(DBT_METADATA):
        raise fields.error(key, f"a list of {' or '.join(DBT_METADATA)}, or of both")
    return values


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
    "verify": _verify,
    "independent_streams": Fields.flag,
    "lookback": _lookback,
    "new_columns": _on_new,
    "new_streams": _on_new,
    "variable_streams": Fields.texts,
    "unmatched": Fields.texts,
    "stall_seconds": _number(1, 604_800),
    "shared_tables": Fields.texts,
    "emptied_tables": _tables_or_all,
    "shared_disk": Fields.flag,
    "direct_copy": Fields.flag,
    "flush_seconds": _number(0, 86_400),
    "look_seconds": _number(0, 86_400),
    "look_bytes": _number(0, 10**15),
    "after": Fields.texts,
    "on_files": Fields.texts,
    "pool": _pool,
    "op_tags": _op_tags,
    "deps": _asset_keys,
    "freshness": _freshness,
    "select": Fields.texts,
    "exclude": Fields.texts,
    "include_metadata": _dbt_metadata,
}
