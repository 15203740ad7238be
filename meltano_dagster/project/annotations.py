"""Annotations: our options in meltano.yml, under `annotations.dagster`, which Meltano ignores."""

from __future__ import annotations

import datetime as dt
import re
from collections.abc import Callable, Collection, Mapping
from fnmatch import fnmatchcase
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from meltano_dagster.errors import ConfigurationError, Problem, Warn
from meltano_dagster.project.fields import ASTRAY, GUARDING_ANNOTATIONS, Fields, guards_data

CADENCES = ("hourly", "daily", "weekly", "monthly")
AUTOMATIONS = ("eager", "on_missing", "on_new_rows")
ON_NEW = ("allow", "warn", "block")
DBT_METADATA = ("row_count", "column_metadata")
_EARLIEST_YEAR = 1900
_MINUTES = {"m": 1, "h": 60, "d": 24 * 60, "w": 7 * 24 * 60}
_DURATION_PART = re.compile(r"([0-9]{1,5}) *([mhdw]) *")


class Backfill(Struct, frozen=True):
    """Windows of time, and the two settings through which an extractor is given one."""

    cadence: str
    start: dt.datetime
    start_setting: str
    end_setting: str
    partitioned: bool = False
    """Whether the streams' assets are themselves partitioned by these windows."""


class ScheduledVerify(Struct, frozen=True):
    """When to compare an extractor's tables with their source, and what to mend."""

    cron: str
    repair: bool = False
    deleted: str = "report"


class Freshness(Struct, frozen=True):
    """How old an asset's latest materialization may be."""

    fail_after: dt.timedelta
    warn_after: dt.timedelta | None = None


class Annotations(Struct, frozen=True):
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
    values = _read_options(fields, place, warn)
    # A parent's empty list is for itself alone.
    values.setdefault("loaders", inherited.loaders or None)
    return inherited.overlaid(values)


def _read_options(fields: Fields, place: str, warn: Warn) -> dict[str, Any]:
    known = [key for key, option in OPTIONS.items() if place in option.places]
    elsewhere = OPTIONS.keys() - {*known, *GUARDING_ANNOTATIONS}
    misplaced = [key for key in fields.data if key in elsewhere]
    for key in misplaced:
        message = f"The key '{key}' of {fields.what} has no effect there."
        hint = f"Move it to where it applies: {', '.join(OPTIONS[key].places)}."
        warn(Problem(message, hint, fields.where(key), code="project"))
    for problem in fields.unknown_keys([*known, *misplaced], ASTRAY):
        warn(problem)
    values: dict[str, Any] = {}
    for key in filter(fields.__contains__, known):
        try:
            value = OPTIONS[key].read(fields, key)
            values[key] = _streams(value, warn) if key == "streams" else value
        except ConfigurationError as error:
            if key in GUARDING_ANNOTATIONS:
                raise
            warn(replace(error.problem, code="project"))
    return values


def _streams(globs: Fields, warn: Warn) -> dict[str, dict[str, Any]]:
    return {str(glob): _read_options(globs.section(glob), "stream", warn) for glob in globs.data}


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
    value, keys = fields.data[key], []
    items = [value] if isinstance(value, str) else fields.items(key)
    for item in items:
        if isinstance(item, str):
            keys.append(item.split("/"))
        else:
            keys.append(item if isinstance(item, list) else [item])
    parts = [part for each in keys for part in each]
    has_bad_part = any(isinstance(part, Mapping | list | None) or part == "" for part in parts)
    if has_bad_part or not all(keys):
        raise fields.error(key, "a list of asset keys, such as [raw/orders, exchange_rates]")
    return tuple(tuple(map(str, each)) for each in keys)


def _tables_or_all(fields: Fields, key: str) -> tuple[str, ...]:
    if isinstance(fields.data[key], list):
        return fields.texts(key)
    return ("*",) if fields.flag(key) else ()


def _pool(fields: Fields, key: str) -> str:
    value = fields.required_text(key)
    if not re.fullmatch(r"\S+", value):
        raise fields.error(key, "a name without spaces")
    return value


def _op_tags(fields: Fields, key: str) -> dict[str, Any]:
    """Read an op's tags, whose values may be whole mappings, as that of `dagster-k8s/config` is."""
    tags = fields.section(key).data
    return {str(name): value for name, value in tags.items() if value is not None}


def _on_new(fields: Fields, key: str) -> str:
    return fields.choice(key, ON_NEW) or fields.required_text(key)


def _dbt_metadata(fields: Fields, key: str) -> tuple[str, ...]:
    values = fields.texts(key)
    if not set(values) <= set(DBT_METADATA):
        raise fields.error(key, f"a list of {' or '.join(DBT_METADATA)}, or of both")
    return values


def _number(least: int, most: int) -> Callable[[Fields, str], int | None]:
    return lambda fields, key: fields.whole_number(key, least=least, most=most)


class Option(Struct, frozen=True):
    """One annotation. Its default is in `Annotations`, and `make docs` writes it in the manual."""

    read: Callable[[Fields, str], Any]
    places: tuple[str, ...]
    """The kinds of entry that take it. `stream` is a glob under an extractor's `streams`."""
    meaning: str


_EXTRACTOR = ("extractors",)
_LOADER = ("loaders",)
_TOOLS = ("utilities", "transformers")
_ASSETS = ("extractors", "stream", *_TOOLS)
_STEPS = ("extractors", "loaders", *_TOOLS)
_RETRIED = ("project", "extractors", *_TOOLS, "job")
_SOURCES = ("project", "extractors")

FOR_ASSETS = {
    "group": Option(Fields.text, _ASSETS, "The assets' group, by default the plugin's name."),
    "owners": Option(
        Fields.texts, ("project", *_ASSETS, "job"), "Email addresses, or `team:name`."
    ),
    "tags": Option(
        Fields.variables,
        ("project", *_ASSETS, "job", "schedule"),
        "Tags for assets, jobs or runs. A plugin's `dagster-*` tags go to its steps and jobs.",
    ),
    "deps": Option(
        _asset_keys, _ASSETS, "Asset keys to come after, as `raw/orders` or lists of parts."
    ),
    "freshness": Option(
        _freshness, _ASSETS, "`fail_after`, and optionally a shorter `warn_after`."
    ),
    "automation": Option(
        _automation,
        _ASSETS,
        "`eager`, `on_missing`, a cron expression, or `on_new_rows`, which is `eager` but for "
        "loads that sent no new rows.",
    ),
    "streams": Option(
        Fields.section,
        _EXTRACTOR,
        "Options for the streams whose IDs match each glob, of which a later one wins.",
    ),
    "loaders": Option(
        Fields.texts, _EXTRACTOR, "Loaders to pair it with, besides those of jobs and schedules."
    ),
    "mappings": Option(
        Fields.texts, _EXTRACTOR, "Its pairs' mappings, unless its jobs agree on some."
    ),
    "backfill": Option(
        _backfill,
        _EXTRACTOR,
        "Windows of time to load: `cadence` (`hourly`, `daily`, `weekly` or `monthly`), `start`, "
        "`start_setting`, `end_setting`, and optionally `partitioned`.",
    ),
    "verify": Option(
        _verify,
        _EXTRACTOR,
        "When to compare its tables with their source: `cron`, and optionally `repair` and "
        "`deleted`.",
    ),
    "select": Option(Fields.texts, _TOOLS, "The dbt nodes that are assets, in dbt's own syntax."),
    "exclude": Option(Fields.texts, _TOOLS, "The dbt nodes that are not."),
    "include_metadata": Option(
        _dbt_metadata,
        _TOOLS,
        "`row_count`, `column_metadata` or both, which cost a query for each dbt model.",
    ),
}
FOR_JOBS = {
    "pool": Option(
        _pool,
        _STEPS,
        "The concurrency pool of each step that runs the plugin; an extractor's beats its "
        "loader's.",
    ),
    "op_tags": Option(_op_tags, _STEPS, "Tags for those steps, such as `dagster-k8s/config`."),
    "retries": Option(_number(0, 100), _RETRIED, "How often to try a failed step again."),
    "retry_seconds": Option(_number(0, 86_400), _RETRIED, "How long to wait before each retry."),
    "timezone": Option(
        _timezone,
        ("project", "schedule"),
        "The time zone of schedules, cron automation and windows.",
    ),
    "after": Option(Fields.texts, ("job",), "Jobs whose success starts this one."),
    "on_files": Option(
        Fields.texts, ("job",), "Globs, from the project's folder, whose new files start it."
    ),
    "shared_disk": Option(
        Fields.flag, ("project",), "Whether all runs see one disk, which may then hold state."
    ),
}
FOR_LOADS = {
    "shards": Option(
        _number(1, 64), _EXTRACTOR, "How many pipelines share its streams and run at once."
    ),
    "lookback": Option(
        _lookback,
        ("extractors", "stream"),
        "How far before its last run a stream looks for late rows, or `0` for not at all.",
    ),
    "independent_streams": Option(
        Fields.flag,
        _EXTRACTOR,
        "Whether no stream resumes from another's bookmark, so that any can run alone.",
    ),
    "new_columns": Option(_on_new, _SOURCES, "`allow`, `warn` or `block`, for a new column."),
    "new_streams": Option(_on_new, _SOURCES, "`allow`, `warn` or `block`, for a new stream."),
    "variable_streams": Option(
        Fields.texts,
        _EXTRACTOR,
        "Globs of streams that may be empty, gone or shaped otherwise from day to day.",
    ),
    "unmatched": Option(
        Fields.texts,
        ("extractors", "mappers", "loaders"),
        "The keys, rules and exclusions that are meant to match nothing.",
    ),
    "stall_seconds": Option(
        _number(1, 604_800), _SOURCES, "Fail a load that is still and silent for so long."
    ),
    "direct_copy": Option(
        Fields.flag,
        (*_SOURCES, "loaders"),
        "Whether large tables may be copied directly, and not through the plugins.",
    ),
    "shared_tables": Option(
        Fields.texts, _EXTRACTOR, "Tables that several streams fill on purpose."
    ),
    "emptied_tables": Option(
        _tables_or_all,
        _LOADER,
        "Tables that are emptied or replaced on purpose, or `true` for all.",
    ),
    "look_seconds": Option(
        _number(0, 86_400), _LOADER, "The time limit of a look at its tables; 0 never looks."
    ),
    "look_bytes": Option(
        _number(0, 10**15),
        _LOADER,
        "The bytes that a run's looks may bill for each BigQuery table.",
    ),
    "flush_seconds": Option(
        _number(0, 86_400), _LOADER, "How long it has to finish when a run is stopped."
    ),
}
OPTIONS = FOR_ASSETS | FOR_JOBS | FOR_LOADS
