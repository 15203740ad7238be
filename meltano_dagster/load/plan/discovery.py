"""The catalog that an extractor is given: discovered or read, and then shaped by its extras."""

from __future__ import annotations

import hashlib
import json
import math
import re
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import accumulate
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from meltano_dagster.databases.process import CannotLookError
from meltano_dagster.databases.source import SourceConnection
from meltano_dagster.errors import (
    ConfigurationError,
    Location,
    MeltanoDagsterError,
    PluginFailedError,
    Problem,
)
from meltano_dagster.files import read_json, write_atomically
from meltano_dagster.masking.escapes import plain
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.events import Output
from meltano_dagster.runtime.launching import launch_command, private_json, taking_turns
from meltano_dagster.settings.resolver import ResolvedPlugin
from meltano_dagster.singer import rules
from meltano_dagster.singer.catalog import (
    Catalog,
    CatalogEntry,
    Stream,
    dump_catalog,
    parse_catalog,
    streams_of,
    validated,
)

_PRINTED_LINES = 10
_PRINTED_LENGTH = 500


class Selection(Struct, frozen=True, dict=True):
    """An extractor's catalog, with `select` applied, and the streams that a run of it sends."""

    catalog: Catalog
    flag: str | None
    """How the extractor takes a catalog. With none, it sends all that it has."""
    streams: list[Stream]
    """Every stream, with `selected` as it stands before `select_filter`."""
    chosen: list[Stream]
    unmatched_patterns: list[str]
    printed: Sequence[str] = ()
    """The last lines of discovery's log, which may say why a stream has no columns."""

    @cached_property
    def entries(self) -> dict[str, CatalogEntry]:
        """The catalog's, by stream ID."""
        return {entry["tap_stream_id"]: entry for entry in self.catalog["streams"]}

    @property
    def is_empty(self) -> bool:
        """Whether there are streams, but `select` picks none."""
        return bool(self.streams) and not any(stream.selected for stream in self.streams)

    def is_all(self, streams: Collection[Stream] | None) -> bool:
        return len(streams or ()) == sum(stream.selected for stream in self.streams)

    def narrowed(self, names: Collection[str]) -> Catalog:
        left_out = {stream.id for stream in self.streams if stream.selected} - set(names)
        return rules.narrowed(self.catalog, {s.id for s in self.streams} - left_out)

    def as_sent(self) -> Catalog:
        return self.narrowed({stream.id for stream in self.chosen})

    def without(
        self, streams: Collection[str], columns: Mapping[str, Collection[str]]
    ) -> Selection:
        """The same, as if `select` had left out these streams, and these columns of others."""

        def reduced(stream: Stream) -> Stream:
            kept = tuple(c for c in stream.columns if c.name not in columns.get(stream.id, ()))
            selected = stream.selected and stream.id not in streams
            return replace(stream, selected=selected, columns=kept)

        catalog = rules.narrowed(self.catalog, {s.id for s in self.streams} - set(streams))
        # A tap cannot do without the column that it resumes by.
        cursors = {stream.id: stream.replication_key for stream in self.streams}
        catalog["streams"] = [
            _deselecting(entry, set(columns[name]) - {cursors[name]})
            if (name := entry["tap_stream_id"]) in columns
            else entry
            for entry in catalog["streams"]
        ]
        return replace(
            self,
            catalog=catalog,
            streams=list(map(reduced, self.streams)),
            chosen=[reduced(stream) for stream in self.chosen if stream.id not in streams],
        )

    def arguments(self, context: RunContext, names: Collection[str]) -> list[str]:
        if self.flag is None:
            return []
        text = dump_catalog(self.narrowed(names))
        return [self.flag, private_json(context, "catalog", text)]


def select_streams(
    context: RunContext,
    extractor: ResolvedPlugin,
    *,
    refresh: bool = False,
    with_columns: bool = True,
    source: SourceConnection | None = None,
) -> Selection | None:
    """Discover or read the catalog, and apply the extras. None for an extractor that has none.

    A `source` that will be needed anyway discovers, which saves one start of the extractor.
    """
    plugin, settings = extractor.plugin, extractor.settings
    flag = next((f"--{c}" for c in ("catalog", "properties") if c in plugin.capabilities), None)
    unmatched: list[str] = []
    printed: deque[str] = deque(maxlen=_PRINTED_LINES)
    if flag is None:
        _warn_of_unused_rules(context, extractor)
    if settings["_catalog"]:
        catalog = _from_file(context.workspace.project.root / str(settings["_catalog"]))
    elif "discover" in plugin.capabilities:
        catalog = _discovered(context, extractor, printed, source, refresh=refresh)
        with _located(extractor, "schema"):
            rules.apply_schema(catalog, settings["_schema"] or {})
        with _located(extractor, "metadata"):
            metadata = rules.metadata_rules(settings["_metadata"] or {})
        select = _patterns(extractor, "select") if flag else ["*.*"]
        unmatched = rules.unmatched_patterns(catalog, select)
        rules.apply_rules(catalog, [*rules.select_rules(select), *metadata])
    elif flag:
        raise ConfigurationError(
            f"The {plugin} takes a catalog, but cannot discover one.",
            "Add `discover` to its capabilities, or name a file in its `catalog` extra.",
            plugin.location,
        )
    else:
        return None
    unmatched = [pattern for pattern in unmatched if pattern not in plugin.annotations.unmatched]
    for pattern in unmatched:
        message = f"The select pattern '{pattern}' of {plugin} matches nothing."
        context.warn(Problem(message, location=plugin.location, code="select"))
    streams = streams_of(
        catalog, settings.get("default_replication_method"), with_columns=with_columns
    )
    select_filter = _patterns(extractor, "select_filter") if flag else []
    for pattern in select_filter:
        if not rules.filtered((stream.id for stream in streams), [pattern.removeprefix("!")]):
            context.warn(
                Problem(f"The filter '{pattern}' matches no stream of {plugin}.", code="select")
            )
    passing = rules.filtered((stream.id for stream in streams), select_filter)
    chosen = [stream for stream in streams if stream.selected and stream.id in passing]
    selection = Selection(catalog, flag, streams, chosen, unmatched, tuple(printed))
    if selection.is_empty:
        context.warn(nothing_selected(extractor))
    return selection


def require_selection(
    context: RunContext, extractor: ResolvedPlugin, *, refresh: bool
) -> Selection:
    if selection := select_streams(context, extractor, refresh=refresh):
        return selection
    raise ConfigurationError(
        f"The {extractor.plugin} has no catalog.",
        "If it can discover its streams, add `discover` and `catalog` to its capabilities.",
        extractor.plugin.location,
    )


def nothing_selected(extractor: ResolvedPlugin) -> Problem:
    return Problem(
        f"No stream of the {extractor.plugin} is selected, so it loads nothing.",
        "Exclusions select nothing by themselves: put '*.*' before them.",
        extractor.settings.where("_select"),
        code="select",
    )


def _deselecting(entry: CatalogEntry, columns: Collection[str]) -> CatalogEntry:
    changed = entry.copy()
    changed["metadata"] = [
        {**each, "metadata": {**each["metadata"], "selected": False}}
        if any(name in columns for name in accumulate(_names(each["breadcrumb"]), "{}.{}".format))
        else each
        for each in entry.get("metadata") or []
    ]
    return changed


def _names(breadcrumb: Sequence[str]) -> Iterator[str]:
    """The names in `[properties, lines, items, properties, price]`."""
    steps = iter(breadcrumb)
    return (str(next(steps, "")) for step in steps if step == "properties")


def _patterns(extractor: ResolvedPlugin, extra: str) -> list[str]:
    patterns = extractor.settings[f"_{extra}"] or []
    # Written as a mapping, it would be taken for other extras, and all would be selected.
    inner = next((n for n in extractor.settings.definitions if n.startswith(f"_{extra}.")), "")
    if inner or not isinstance(patterns, list) or any(type(p) is not str for p in patterns):
        raise ConfigurationError(
            f"`{extra}` of {extractor.plugin} must be a list of text.",
            "Write each pattern as an item: - 'stream.property'.",
            extractor.settings.where(inner or f"_{extra}"),
        )
    return patterns


@contextmanager
def _located(extractor: ResolvedPlugin, extra: str) -> Iterator[None]:
    """Give the errors of an extra's rules the place where that extra is written."""
    try:
        yield
    except ConfigurationError as error:
        raise ConfigurationError.of(
            error.problem.or_at(extractor.settings.where(f"_{extra}"))
        ) from None


def _warn_of_unused_rules(context: RunContext, extractor: ResolvedPlugin) -> None:
    settings = extractor.settings
    for extra in ("select", "select_filter", "metadata", "schema"):
        if not settings.value_of(f"_{extra}").is_default:
            context.warn(
                Problem(
                    f"The {extractor.plugin} takes no catalog, so its `{extra}` does nothing"
                    f"{' but exclude columns' if extra == 'select' else ''}.",
                    "If it can take one, add `discover` and `catalog` to its capabilities.",
                    settings.where(f"_{extra}"),
                    code="rules-unused",
                )
            )


def _from_file(path: Path) -> Catalog:
    try:
        return validated(read_json(path))
    except ValueError as error:
        raise ConfigurationError(
            f"The file is not a Singer catalog: {error}.", location=Location(path)
        ) from None


def _discovered(
    context: RunContext,
    extractor: ResolvedPlugin,
    printed: deque[str],
    source: SourceConnection | None,
    *,
    refresh: bool,
) -> Catalog:
    """The extractor's own catalog. What it logs on the way is added to `printed`."""
    cache = _cache_path(context, extractor)
    if cache and not refresh:
        with suppress(OSError, ValueError):  # A missing or damaged copy is discovered again.
            return parse_catalog(cache.read_bytes())

    def log(name: str, text: str) -> None:
        printed.extend(plain(line)[:_PRINTED_LENGTH] for line in text.splitlines() if line.strip())
        context.emit(Output(name, text))

    blocks: list[bytes] = []
    stall_seconds = extractor.plugin.annotations.stall_seconds
    if source:
        with suppress(CannotLookError):  # The extractor's own process will say what is wrong.
            blocks.append(source.ask("discover", seconds=stall_seconds or math.inf).encode())
    if not blocks:
        with taking_turns(context, [extractor]):
            command = launch_command(context, extractor, ["--discover"])
            context.chain(
                [command], output=blocks.append, log=log, stall_seconds=stall_seconds
            ).run()
    output = b"".join(blocks)
    try:
        catalog = parse_catalog(output)
    except (ValueError, RecursionError) as error:
        start = context.masker.mask(output[:100_000].decode(errors="replace")).strip()[:200]
        raise PluginFailedError(
            f"Discovery by '{extractor.plugin.name}' did not give a catalog: "
            f"{context.masker.mask(str(error))}. Its output starts: {start!r}"
        ) from None
    if cache:
        with suppress(OSError, MeltanoDagsterError):  # A run needs no cache.
            for outdated in cache.parent.glob("*.json"):
                outdated.unlink(missing_ok=True)
            if not _describes_a_secret(context, output):
                write_atomically(cache, output, mode=0o600)
    return catalog


def _describes_a_secret(context: RunContext, catalog: bytes) -> bool:
    """Whether a description quotes a secret. A cached catalog could not be masked."""
    found = re.findall(rb'"description": *"((?:[^"\\]+|\\.)*)', catalog)
    text = b"\n".join(found).decode(errors="replace")
    return context.masker.mask(text) != text


def _cache_path(context: RunContext, extractor: ResolvedPlugin) -> Path | None:
    plugin, workspace = extractor.plugin, context.workspace
    if plugin.is_editable or not extractor.settings["_use_cached_catalog"]:
        return None
    inputs = [plugin.pip_url, plugin.executable, [v.value for v in extractor.settings.values()]]
    key = hashlib.sha256(json.dumps(inputs).encode()).hexdigest()
    return workspace.directory / "dagster" / "catalogs" / plugin.name / f"{key}.json"
