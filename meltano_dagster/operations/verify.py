"""`verify`: the keys that a source has, compared with those that its destination has."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterable, Sequence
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
from meltano_dagster.load.plan.plan import LoadPlan, Part, plan_load
from meltano_dagster.load.plan.routes import StreamRoute
from meltano_dagster.load.remedies import worded
from meltano_dagster.load.request import LoadRequest, route_of
from meltano_dagster.load.transfer.ends import Sink, extractor_source
from meltano_dagster.load.transfer.sent_keys import SentKeys, SentStream
from meltano_dagster.load.transfer.stages import Stage
from meltano_dagster.load.transfer.transfer import transfer
from meltano_dagster.project.blocks import Pair
from meltano_dagster.refusals import Refusal, Remedy
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.file_locks import holding
from meltano_dagster.runtime.installing import with_locks
from meltano_dagster.singer.block import Block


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


def verify(context: RunContext, pair: Pair) -> list[Comparison]:
    return compare(context, LoadRequest(pair, None))


def problem_of(pair: Pair, comparisons: Sequence[Comparison]) -> Problem | None:
    refusal = refusal_of(comparisons)
    return Problem(refusal.message, code=refusal.code) if refusal else None


def compare(
    context: RunContext, request: LoadRequest, streams: Sequence[str] = ()
) -> list[Comparison]:
    """Extract these streams, or all, in full. Nothing is loaded, and no state is read or saved."""
    context, [request] = with_locks(context, [request])
    pair = request.pair
    name = f"verify-{route_of(pair.extractor, pair.loader)}"
    with context.logged(name), Inspector(context) as inspector:
        plan = plan_load(context, request, inspector)
        try:
            return _compared(context, plan, inspector, streams)
        except CannotLookError as error:
            raise ConfigurationError(
                f"The destination of the {pair.loader} cannot be compared, because "
                f"{str(error).rstrip('.')}.",
                "`verify` reads the databases of target-duckdb, of PipelineWise's loaders, and of "
                "the SQL loaders on the Singer SDK, with the loader's own settings.",
                code="cannot-compare",
            ) from None
        except sqlite3.Error as error:
            raise MeltanoDagsterError(
                f"The keys cannot be kept in the temporary folder: {error}.",
                "Free some space there, or name another in TMPDIR.",
            ) from None


def refusal_of(comparisons: Sequence[Comparison]) -> Refusal | None:
    """What a user is told unless every stream was compared, and none differs."""
    lines: list[str] = []
    remedies: list[Remedy | str] = []
    if short := [each for each in comparisons if each.missing]:
        lines.append(f"Missing at the destination: {sum(each.missing for each in short):,}.")
        streams = dict.fromkeys(name for each in short for name in each.stream.split(", "))
        remedies.append(Remedy("To load what is missing", "resync", tuple(streams)))
    if deleted := sum(each.deleted for each in comparisons):
        lines.append(f"Deleted at the source, and still at the destination: {deleted:,}.")
        remedies.append("A load by key deletes nothing. Empty such a table, and then `resync` it.")
    lines += [
        f"'{each.stream}' was not compared, because {each.reason.rstrip('.')}."
        for each in comparisons
        if each.reason
    ]
    return Refusal("tables-differ", "\n".join(lines), remedies=remedies) if lines else None


def _compared(
    context: RunContext, plan: LoadPlan, inspector: Inspector, asked: Sequence[str]
) -> list[Comparison]:
    pipeline, workspace = plan.pipeline, context.workspace
    maps = (
        pipeline.destination.config.get("stream_maps") if inspector.traits().follows_maps else None
    )
    part = _part_to_read(plan, inspector, asked)
    files = files_written(workspace, pipeline.loader, workspace.cwd)
    with holding(context, files), inspector.visit():
        # A destination that is out of reach should show before the whole source is read.
        inspector.connect()
    inspector.stop()  # Its memory would add to the extractor's.

    context.inform(f"Reading the {pipeline.pair.extractor} in full. Nothing is loaded.")
    path = context.guard.private_directory() / "keys.db"
    with closing(SentKeys(path, maps, size=None)) as keys:
        source = extractor_source(context, plan, part, {})
        account = transfer(context, plan, part, source, Sink([_Keeping(keys)]))
    account.raise_if_failed()

    routes = account.loaded_routes
    if asked and not plan.takes_catalog:
        routes = [account.routes.by_id.get(id_) or part.routes.uncatalogued(id_) for id_ in asked]
    owners = {name: route.id for route in routes for name in route.loaded_as}
    sent = [each for name, each in keys.streams.items() if name in owners]
    by_table: dict[str, list[SentStream]] = {}
    for each in sent:
        for table in dict.fromkeys(inspector.tables(each.name).values()):
            by_table.setdefault(table, []).append(each)
    with holding(context, files), inspector.visit():
        compared = [
            _compare(inspector, table, its, owners, path) for table, its in by_table.items()
        ]
    heard = {owners[each.name] for each in sent}
    silent = [id_ for id_ in dict.fromkeys(owners.values()) if id_ not in heard]
    reason = "the extractor sent nothing of it, not even a schema"
    held = [id_ for refusal in plan.held for id_ in refusal.streams if id_ in (asked or [id_])]
    for refusal in plan.held if held else ():
        context.report(worded(refusal, plan.request, workspace))
    return [
        *compared,
        *(Comparison(id_, reason=reason) for id_ in silent),
        *(Comparison(id_, reason="it is held back") for id_ in held),
    ]


@dataclass
class _Keeping(Stage):
    keys: SentKeys

    def passed(self, block: Block) -> Iterable[Block]:
        self.keys.observe(block)
        return [block]


def _part_to_read(plan: LoadPlan, inspector: Inspector, asked: Sequence[str]) -> Part:
    """These streams, and those that share their tables, whose rows would else look deleted."""
    part, extractor = plan.whole, plan.request.pair.extractor
    for id_ in asked if part.has_catalog else ():
        if id_ not in plan.routes.by_id:
            message = f"The {extractor} has no selected stream '{id_}'."
            raise ConfigurationError(
                message, suggest(id_, plan.routes.by_id), code="stream-unknown"
            )

    def tables(route: StreamRoute) -> set[str]:
        return {table for name in route.loaded_as for table in inspector.tables(name).values()}

    if asked and plan.takes_catalog:
        wanted = {table for route in part.routes.only(asked) for table in tables(route)}
        part = part.only(route.stream for route in part.routes if tables(route) & wanted)
    if log_based := [route.id for route in part.routes if route.stream.is_log_based]:
        raise ConfigurationError(
            f"The log-based streams of the {extractor} ({', '.join(log_based)}) cannot be "
            "verified: reading a log uses it up, and the next load would miss those changes.",
            "Name only other streams, or verify an extractor that inherits from this one and "
            "reads these as FULL_TABLE.",
        )
    return part


def _compare(
    inspector: Inspector, table: str, sent: Sequence[SentStream], owners: dict[str, str], path: Path
) -> Comparison:
    streams = ", ".join(dict.fromkeys(owners[each.name] for each in sent))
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
        return Comparison(streams, table, **inspector.compare(table, described, path))
    except CannotLookError as error:
        return Comparison(streams, table, reason=str(error))
