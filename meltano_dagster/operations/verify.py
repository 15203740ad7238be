"""`verify`: the keys that a source has, compared with those that its destination has."""

from __future__ import annotations

import shlex
import sqlite3
from collections.abc import Collection, Iterable, Sequence, Set
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from meltano_dagster.databases.inspector import (
    CannotLookError,
    Inspector,
    why_never_looked_into,
)
from meltano_dagster.destinations.destination import Destination
from meltano_dagster.destinations.files import files_written
from meltano_dagster.errors import ConfigurationError, MeltanoDagsterError, Problem, suggest
from meltano_dagster.load.guards.mappings import refuse_unset_variables
from meltano_dagster.load.plan.discovery import Selection, select_streams
from meltano_dagster.load.plan.pipeline import Pipeline, resolve_pipeline
from meltano_dagster.load.transfer.sent_keys import SentKeys, SentStream
from meltano_dagster.project.blocks import Pair
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.file_locks import holding
from meltano_dagster.runtime.installing import install_missing, with_locks
from meltano_dagster.runtime.launching import launch_command, taking_turns
from meltano_dagster.singer.catalog import Stream
from meltano_dagster.singer.likeness import match_sent_names


@dataclass(frozen=True)
class Comparison:
    """One table against the streams that fill it. The numbers count keys, or else rows."""

    stream: str
    """Streams that share a table are compared together, and named with commas between them."""
    table: str | None = None
    at_source: int | None = None
    at_destination: int | None = None
    missing: int = 0
    """Those that the source has, and the destination lacks."""
    deleted: int = 0
    """Those that the destination has, and the source no longer does."""
    reason: str | None = None
    """Why it could not be compared."""
    missing_keys: Sequence[Sequence[str]] = ()
    deleted_keys: Sequence[Sequence[str]] = ()
    """The first few of each."""

    @property
    def differs(self) -> bool:
        return bool(self.missing or self.deleted)

    def as_json(self) -> dict[str, Any]:
        """Its numbers, without the keys themselves, which may be personal."""
        return {name: value for name, value in vars(self).items() if not name.endswith("_keys")}


def can_verify(destination: Destination) -> bool:
    """Whether a loader might be looked into, as far as its settings show."""
    return why_never_looked_into(destination) is None


def verify(context: RunContext, pair: Pair, streams: Sequence[str] = ()) -> list[Comparison]:
    """Extract these streams, or all, in full. Nothing is loaded, and no state is read or saved."""
    context, [pair] = with_locks(context, [pair])
    pipeline = resolve_pipeline(context, pair)
    refuse_unset_variables(pipeline)
    with (
        context.logged(f"verify-{pair.extractor.name}-to-{pair.loader.name}"),
        Inspector(context) as inspector,
    ):
        install_missing(context, pair.plugins)
        inspector.start(pipeline.loader)
        selection = select_streams(context, pipeline.extractor, with_columns=False)
        try:
            return _Verifier(context, pipeline, selection, inspector).run(streams)
        except CannotLookError as error:
            raise ConfigurationError(
                f"The destination of the {pair.loader} cannot be compared, because "
                f"{str(error).rstrip('.')}.",
                "`verify` reads the databases of target-duckdb, of PipelineWise's loaders, and of "
                "the SQL loaders on the Singer SDK, with the loader's own settings.",
            ) from None
        except sqlite3.Error as error:
            raise MeltanoDagsterError(
                f"The keys cannot be kept in the temporary folder: {error}.",
                "Free some space there, or name another in TMPDIR.",
            ) from None


def problem_of(pair: Pair, comparisons: Sequence[Comparison]) -> Problem | None:
    """What a user is told unless every stream was compared, and none differs."""
    lines, hints = [], []
    if short := [each for each in comparisons if each.missing]:
        lines.append(f"Missing at the destination: {sum(each.missing for each in short):,}.")
        streams = (name for each in short for name in each.stream.split(", "))
        words = ["resync", pair.extractor.name, pair.loader.name, *dict.fromkeys(streams)]
        hints.append(f"`meltano-dagster {shlex.join(words)}` loads what is missing.")
    if deleted := sum(each.deleted for each in comparisons):
        lines.append(f"Deleted at the source, and still at the destination: {deleted:,}.")
        hints.append("A load by key deletes nothing. Empty such a table, and then `resync` it.")
    lines += [
        f"'{each.stream}' was not compared, because {each.reason.rstrip('.')}."
        for each in comparisons
        if each.reason
    ]
    return Problem("\n".join(lines), "\n".join(hints) or None) if lines else None


@dataclass(frozen=True)
class _Verifier:
    """One run of `verify`."""

    context: RunContext
    pipeline: Pipeline
    selection: Selection | None
    inspector: Inspector

    def run(self, asked: Sequence[str]) -> list[Comparison]:
        context, pipeline = self.context, self.pipeline
        wanted = self._wanted(asked)
        follows_maps = self.inspector.traits().follows_maps
        streams = self._with_sharers(wanted) if asked else wanted
        self._refuse_log_based(streams)
        files = files_written(context.workspace, pipeline.loader, context.workspace.cwd)
        with holding(context, files), self.inspector.visit():
            # A destination that is out of reach should show before the whole source is read.
            self.inspector.connect()
        self.inspector.stop()  # Its memory would add to the extractor's.

        path = context.guard.private_directory() / "keys.db"
        maps = pipeline.destination.config.get("stream_maps") if follows_maps else None
        with closing(SentKeys(path, maps, size=None)) as keys:
            self._extract(streams, keys)

        owners = self._owners(streams, keys.streams.keys())
        if self.selection is None:
            owners = {name: stream for stream in asked for name in pipeline.loaded_as(stream)}
        is_narrowed = bool(asked) and not (self.selection and self.selection.flag)
        sent = [each for each in keys.streams.values() if each.name in owners or not is_narrowed]
        by_table: dict[str, list[SentStream]] = {}
        for each in sent:
            for table in dict.fromkeys(self.inspector.tables(each.name).values()):
                by_table.setdefault(table, []).append(each)
        with holding(context, files), self.inspector.visit():
            compared = [self._compare(table, its, owners, path) for table, its in by_table.items()]
        heard = {owners.get(each.name) for each in sent}
        silent = (id_ for id_ in dict.fromkeys(owners.values()) if id_ not in heard)
        reason = "the extractor sent nothing of it, not even a schema"
        return compared + [Comparison(stream, reason=reason) for stream in silent]

    def _wanted(self, asked: Sequence[str]) -> list[Stream]:
        if self.selection is None:
            return []
        selected = {stream.id: stream for stream in self.selection.chosen}
        for name in asked:
            if name not in selected:
                message = f"The {self.pipeline.pair.extractor} has no selected stream '{name}'."
                raise ConfigurationError(message, suggest(name, selected))
        return [stream for stream in selected.values() if not asked or stream.id in asked]

    def _with_sharers(self, wanted: Sequence[Stream]) -> list[Stream]:
        """These streams, and those that share their tables, whose rows would else look deleted."""
        tables = {table for stream in wanted for table in self._tables(stream)}
        chosen = self.selection.chosen if self.selection else []
        return [stream for stream in chosen if tables.intersection(self._tables(stream))]

    def _tables(self, stream: Stream) -> list[str]:
        names = self.pipeline.loaded_as(stream.id)
        return [table for name in names for table in self.inspector.tables(name).values()]

    def _refuse_log_based(self, streams: Sequence[Stream]) -> None:
        pair, selection = self.pipeline.pair, self.selection
        read = selection.chosen if selection and not selection.flag else streams
        if log_based := [stream.id for stream in read if stream.is_log_based]:
            raise ConfigurationError(
                f"The log-based streams of the {pair.extractor} ({', '.join(log_based)}) cannot be "
                "verified: reading a log uses it up, and the next load would miss those changes.",
                "Name only other streams, or verify an extractor that inherits from this one and "
                "reads these as FULL_TABLE.",
            )

    def _extract(self, streams: Iterable[Stream], keys: SentKeys) -> None:
        context, pipeline = self.context, self.pipeline
        ids = {stream.id for stream in streams}
        arguments = self.selection.arguments(context, ids) if self.selection else []
        context.inform(f"Reading the {pipeline.pair.extractor} in full. Nothing is loaded.")
        stall_seconds = pipeline.pair.extractor.annotations.stall_seconds
        with taking_turns(context, [pipeline.extractor]):
            commands = [
                launch_command(context, pipeline.extractor, arguments),
                *(launch_command(context, mapper) for mapper in pipeline.mappers),
            ]
            context.chain(commands, output=keys.observe, stall_seconds=stall_seconds).run()

    def _owners(self, streams: Sequence[Stream], sent: Set[str]) -> dict[str, str]:
        """For each name that the loader would get, the ID of its stream."""
        names = {stream.id: self._names(stream, sent) for stream in streams}
        silent = [
            stream for stream in streams if names[stream.id] and sent.isdisjoint(names[stream.id])
        ]
        unexpected = sent - {name for its in names.values() for name in its}
        names |= {id_: [name] for id_, name in match_sent_names(silent, unexpected).items()}
        return {name: id_ for id_, its in names.items() for name in its}

    def _names(self, stream: Stream, sent: Collection[str]) -> list[str]:
        """The loader's names for a stream, by its ID or, with older taps, by its name."""
        by_id, by_name = map(self.pipeline.loaded_as, (stream.id, stream.name))
        is_by_name = any(n in sent for n in by_name) and not any(n in sent for n in by_id)
        return by_name if is_by_name else by_id

    def _compare(
        self, table: str, sent: Sequence[SentStream], owners: dict[str, str], path: Path
    ) -> Comparison:
        streams = ", ".join(dict.fromkeys(owners.get(each.name, each.name) for each in sent))
        if any(each.is_batched for each in sent):
            return Comparison(streams, table, reason="it is sent as batch files")
        described = [
            {
                "stream": each.name,
                "number": each.number,
                "key_properties": each.key_properties,
                "schema": each.schema,
            }
            for each in sent
        ]
        try:
            return Comparison(streams, table, **self.inspector.compare(table, described, path))
        except CannotLookError as error:
            return Comparison(streams, table, reason=str(error))
