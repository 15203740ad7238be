"""`preview`: the first rows of each stream, as a loader would get them. Nothing is stored."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from meltano_dagster.destinations.names import Table
from meltano_dagster.errors import (
    ConfigurationError,
    MeltanoDagsterError,
    PluginFailedError,
    Problem,
    RunCancelledError,
    suggest,
)
from meltano_dagster.load.plan.full_tables import as_full_tables
from meltano_dagster.load.plan.pipeline import Pipeline
from meltano_dagster.load.plan.plan import LoadPlan, plan_load
from meltano_dagster.load.plan.routes import StreamRoute
from meltano_dagster.load.remedies import RefusedError
from meltano_dagster.load.request import LoadRequest
from meltano_dagster.load.transfer.ends import Sink, extractor_source
from meltano_dagster.load.transfer.first_rows import EnoughRowsError, FirstRows, Rows
from meltano_dagster.load.transfer.transfer import transfer
from meltano_dagster.masking.secrets import HIDDEN
from meltano_dagster.project.annotations import matches
from meltano_dagster.project.blocks import Pair
from meltano_dagster.project.pairs import (
    PlannedPair,
    pair_named,
    plan_pair,
    plan_pairs,
    standing_mappings,
)
from meltano_dagster.project.plugin import DefinitionName, Plugin, PluginType
from meltano_dagster.project.project import MeltanoProject
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.installing import lock_missing
from meltano_dagster.singer.catalog import column_types
from meltano_dagster.singer.stream_maps import StreamMaps


class Sample(Struct, frozen=True):
    """The first rows of one stream."""

    name: str
    """As the loader would get it."""
    table: str | None
    columns: dict[str, str]
    """The type of each. That of one which no schema lists is a question mark."""
    records: list[dict[str, Any]]


class Preview(Struct, frozen=True):
    """The samples, and what kept the other streams out."""

    samples: list[Sample]
    error: MeltanoDagsterError | None


def preview(
    context: RunContext,
    extractor: str,
    streams: Sequence[str] = (),
    *,
    limit: int = 10,
    loader: str | None = None,
    mappings: Sequence[str] | None = None,
) -> Preview:
    """Read some streams, or all. Without `mappings`, the project's own for this pair apply."""
    context, pair = _pair(context, extractor, loader, mappings)
    plan = as_full_tables(plan_load(context.quiet(), LoadRequest(pair, None), needs_loader=False))
    project = context.workspace.project
    loader_maps = [_loader_maps(context, each) for each in _meant(project, extractor, loader)]
    asked = _asked_for(project, plan, streams)
    routes, rows, error = _read(context.quiet(), plan, asked, limit)

    names = [name for route in routes for name in route.loaded_as]
    if not streams:
        names += rows
    if error:  # The others were not reached, and may not be empty.
        names = [name for name in names if name in rows and rows[name].records]
    samples = []
    for name in dict.fromkeys(names):
        table = next(iter(plan.pipeline.tables_named(name)), None) if loader else None
        sample = _sample(name, table, rows.get(name, Rows()), loader_maps)
        samples.append(replace(sample, records=context.masker.mask_values(sample.records)))
    is_all_read = streams and asked <= plan.whole.routes.by_id.keys()
    if plan.held and not is_all_read:
        error = error or RefusedError(plan.held, plan.request, context.workspace)
    return Preview(samples, error)


def _meant(project: MeltanoProject, extractor: str, loader: str | None) -> list[PlannedPair]:
    """The pair that is named, or else each that the extractor has or, with none, could have."""
    if loader:
        return [pair_named(project, extractor, loader)]
    plugin = project.plugin(extractor, PluginType.EXTRACTORS)
    own = [each for each in plan_pairs(project) if each.extractor == plugin]
    loaders = project.plugins_of(PluginType.LOADERS) or [_no_loader("LOADER")]
    return own or [plan_pair(project, plugin, each) for each in loaders]


def _pair(
    context: RunContext, extractor: str, loader: str | None, mappings: Sequence[str] | None
) -> tuple[RunContext, Pair]:
    """The pair whose rows are shown, and a context with the variables that it runs with."""
    project = context.workspace.project
    first, *others = _meant(project, extractor, loader)
    if mappings is None:
        mappings = _usual_mappings(project, first)
        if mappings is None or any(_usual_mappings(project, each) != mappings for each in others):
            raise ConfigurationError(
                f"The project does not say which mappings the rows of '{extractor}' go through.",
                "Choose a pair with --loader, name each with --mapping, or go without any with "
                "--skip-mappings.",
                code="unsettled-mappings",
            )
    pair = first.pair(project, mappings)
    if not loader:
        pair = replace(pair, loader=_no_loader(first.loader.name))
    if any(plugin.lacks_lock for plugin in pair.plugins):
        return _pair(lock_missing(context, pair.plugins), extractor, loader, mappings)
    return context.within(context.workspace.with_env(first.env)), pair


def _usual_mappings(project: MeltanoProject, planned: PlannedPair) -> tuple[str, ...] | None:
    if planned.mappings is not None:
        return planned.mappings
    return standing_mappings(project, planned.extractor, planned.loader)


def _no_loader(name: str) -> Plugin:
    """A loader that has no settings and is never run. Its name is for the words of a remedy."""
    definition = DefinitionName(PluginType.LOADERS, "none")
    return Plugin(PluginType.LOADERS, name, "none", "none", definition, "none", is_custom=True)


def _asked_for(project: MeltanoProject, plan: LoadPlan, patterns: Sequence[str]) -> frozenset[str]:
    """The streams' IDs. With no catalog, none means whatever the extractor sends."""
    if plan.selection is None:
        return frozenset(patterns)
    known = [stream.id for stream in plan.selection.chosen]
    asked: set[str] = set()
    for pattern in patterns or ["*"]:
        found = [name for name in known if matches(name, pattern)]
        if patterns and not found:
            is_loader = any(each.name == pattern for each in project.plugins_of(PluginType.LOADERS))
            raise ConfigurationError(
                f"The {plan.request.pair.extractor} has no selected stream '{pattern}'.",
                f"Name a loader with `--loader {pattern}`."
                if is_loader
                else suggest(pattern, known),
                code="stream-unknown",
            )
        asked.update(found)
    return frozenset(asked)


def _read(
    context: RunContext, plan: LoadPlan, asked: frozenset[str], limit: int
) -> tuple[list[StreamRoute], dict[str, Rows], MeltanoDagsterError | None]:
    """Start the extractor again, for the streams that are short, each time that one goes on."""
    whole = replace(plan.whole, label=f"Previewing {plan.request.pair.extractor.name}")
    routes = {route.id: route for route in whole.routes if route.id in asked and route.loaded_as}
    if not whole.has_catalog:
        routes = {name: whole.routes.uncatalogued(name) for name in sorted(asked)}
    rows: dict[str, Rows] = {}
    short = dict(routes)
    while short or not whole.has_catalog:
        part = replace(whole, routes=replace(whole.routes, by_id=short))
        source = extractor_source(context, plan, part, {})
        first_rows = FirstRows(part.routes, source.tally, limit, can_skip=plan.takes_catalog)
        account = transfer(context, plan, part, source, Sink([first_rows]))
        for name, read in first_rows.rows.items():
            # A child stream may give fewer without its parent.
            rows[name] = max(read, rows.get(name, read), key=lambda each: len(each.records))
        routes |= {route.id: route for route in account.routes if route.id in short}
        short = {route.id: route for route in first_rows.short_routes()}
        if isinstance(account.error, PluginFailedError | RunCancelledError):
            return list(routes.values()), rows, account.error
        if not isinstance(account.error, EnoughRowsError):
            account.raise_if_failed()  # After a guard's refusal, no row is shown.
            break
        if not plan.takes_catalog:
            if not routes:
                context.warn(_stopped_early(plan))
            break
    return list(routes.values()), rows, None


def _stopped_early(plan: LoadPlan) -> Problem:
    return Problem(
        f"The {plan.request.pair.extractor} cannot skip a long stream, so any later ones are not "
        "shown.",
        "Name the streams that you want, and the preview waits for them.",
        code="preview-incomplete",
    )


def _sample(
    name: str, table: Table | None, rows: Rows, loader_maps: Sequence[StreamMaps]
) -> Sample:
    types = column_types(rows.schema)
    sent = dict.fromkeys(column for record in rows.records for column in record)
    # A schema may still list a column that is excluded from the rows.
    columns = [*(column for column in types if column in sent or not sent), *sent]
    entries = [each for maps in loader_maps for each in (maps.primary(name), *maps.applied(name))]
    # Only the loader can tell which rows its filter keeps.
    hidden = {column for column in sent if any(e.filters or e.hides(column) for e in entries)}
    records = [
        {column: HIDDEN if column in hidden else value for column, value in record.items()}
        for record in rows.records
    ]
    return Sample(
        name,
        ".".join(filter(None, [table.schema, table.name])) if table else None,
        {column: types.get(column, "?") for column in columns},
        records,
    )


def _loader_maps(context: RunContext, planned: PlannedPair) -> StreamMaps:
    """A loader's own maps. One that is not ready to run is no obstacle, unless it has some."""
    resolver = context.within(context.workspace.with_env(planned.env)).workspace.resolver
    try:
        maps = Pipeline.resolve(resolver, Pair(planned.extractor, planned.loader)).loader_maps
    except ConfigurationError:
        if any(name.startswith("stream_maps") for name in resolver.written(planned.loader)):
            raise
        return StreamMaps({})
    if maps.changes_rows:
        context.inform(
            f"These rows have yet to pass the `stream_maps` of the {planned.loader}. "
            "Each value that those may change, drop or filter out is hidden."
        )
    return maps
