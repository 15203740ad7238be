"""`preview`: the first rows of each stream, as a loader would get them. Nothing is stored."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from meltano_dagster.errors import ConfigurationError, Problem, suggest
from meltano_dagster.load.plan.full_tables import as_full_tables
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
from meltano_dagster.project.pairs import PlannedPair, pair_named, plan_pairs, standing_mappings
from meltano_dagster.project.plugin import DefinitionName, Plugin, PluginType
from meltano_dagster.project.project import MeltanoProject
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.installing import lock_missing
from meltano_dagster.settings.resolver import Resolver
from meltano_dagster.singer.catalog import column_types
from meltano_dagster.singer.stream_maps import StreamMaps


class Sample(Struct, frozen=True):
    """The first rows of one stream."""

    name: str
    """As the loader would get it."""
    table: str | None
    columns: dict[str, str]
    """The type of each. That of one which no schema lists is empty."""
    records: list[dict[str, Any]]


class Preview(Struct, frozen=True):
    """The samples, and what kept the other streams out."""

    samples: list[Sample]
    error: RefusedError | None = None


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
    loader_maps = _loader_maps(context, plan, has_loader=loader is not None)
    asked = _asked_for(context.workspace.project, plan, streams)
    routes, rows = _read(context.quiet(), plan, asked, limit)

    names = [name for route in routes for name in route.loaded_as]
    others = [] if streams else [name for name in rows if name not in names]
    samples = [
        _sample(context, plan, name, rows.get(name, Rows()), loader_maps, has_table=bool(loader))
        for name in dict.fromkeys([*names, *others])
    ]
    is_all_read = streams and asked <= plan.whole.routes.by_id.keys()
    if plan.held and not is_all_read:
        return Preview(samples, RefusedError(plan.held, plan.request, context.workspace))
    return Preview(samples)


def _pair(
    context: RunContext, extractor: str, loader: str | None, mappings: Sequence[str] | None
) -> tuple[RunContext, Pair]:
    """The pair whose rows are shown, and a context with the variables that it runs with."""

    def chosen(project: MeltanoProject) -> tuple[PlannedPair, Pair]:
        planned = _planned(project, extractor, loader)
        if planned.mappings is None and mappings is None:
            raise ConfigurationError(
                f"The project does not say which mappings the rows of '{extractor}' go through.",
                "Choose a pair with --loader, name each with --mapping, or go without any with "
                "--skip-mappings.",
                code="unsettled-mappings",
            )
        return planned, planned.pair(project, mappings)

    context = lock_missing(context, chosen(context.workspace.project)[1].plugins)
    planned, pair = chosen(context.workspace.project)
    return context.within(context.workspace.with_env(planned.env)), pair


def _planned(project: MeltanoProject, extractor: str, loader: str | None) -> PlannedPair:
    """With no loader named, the mappings are those that all of the extractor's pairs agree on."""
    plugin = project.plugin(extractor, PluginType.EXTRACTORS)
    if loader:
        planned = pair_named(project, extractor, loader)
        return replace(planned, mappings=_usual_mappings(project, planned))
    pairs = [each for each in plan_pairs(project) if each.extractor == plugin]
    first = pairs[0] if pairs else PlannedPair(plugin, _no_loader("LOADER"), None)
    choices = {_usual_mappings(project, each) for each in pairs or [first]}
    agreed = choices.pop() if len(choices) == 1 else None
    return replace(first, loader=_no_loader(first.loader.name), mappings=agreed)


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
) -> tuple[list[StreamRoute], dict[str, Rows]]:
    """Start the extractor again, for the streams that are short, each time that one goes on."""
    whole = plan.whole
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
        is_stopped = isinstance(account.error, EnoughRowsError)
        if not is_stopped:
            account.raise_if_failed()
        for name, read in first_rows.rows.items():
            # A child stream may give fewer without its parent.
            rows[name] = max(read, rows.get(name, read), key=lambda each: len(each.records))
        routes |= {route.id: route for route in account.routes if route.id in short}
        short = {route.id: route for route in first_rows.short_routes()}
        if is_stopped and not (routes or plan.takes_catalog):
            context.warn(_stopped_early(plan))
        if not (is_stopped and plan.takes_catalog):
            break
    return list(routes.values()), rows


def _stopped_early(plan: LoadPlan) -> Problem:
    return Problem(
        f"The {plan.request.pair.extractor} cannot skip a long stream, so any later ones are not "
        "shown.",
        "Name the streams that you want, and the preview waits for them.",
        code="preview-incomplete",
    )


def _sample(
    context: RunContext,
    plan: LoadPlan,
    name: str,
    rows: Rows,
    loader_maps: Sequence[StreamMaps],
    *,
    has_table: bool,
) -> Sample:
    table = next(iter(plan.pipeline.tables_named(name)), None) if has_table else None
    types = column_types(rows.schema)
    sent = dict.fromkeys(column for record in rows.records for column in record)
    # A schema may still list a column that is excluded from the rows.
    names = [*(column for column in types if column in sent or not sent), *sent]
    hidden = {column for column in sent if any(_hides(each, name, column) for each in loader_maps)}
    records = [
        {column: HIDDEN if column in hidden else value for column, value in record.items()}
        for record in rows.records
    ]
    return Sample(
        name,
        ".".join(filter(None, [table.schema, table.name])) if table else None,
        {column: types.get(column, "") for column in names},
        context.masker.mask_values(records),
    )


def _loader_maps(context: RunContext, plan: LoadPlan, *, has_loader: bool) -> list[StreamMaps]:
    """The `stream_maps` of the loader or, if none is named, of each that the extractor has."""
    pair, workspace = plan.request.pair, context.workspace
    if has_loader:
        by_loader = {pair.loader: plan.pipeline.loader_maps}
    else:
        own = (each for each in plan_pairs(workspace.project) if each.extractor == pair.extractor)
        by_loader = {each.loader: _maps_of(workspace.resolver, each.loader) for each in own}
    for loader, maps in by_loader.items():
        if maps.is_given:
            context.inform(
                f"These rows have yet to pass the `stream_maps` of the {loader}. "
                "The values that those change or drop are hidden."
            )
    return [maps for maps in by_loader.values() if maps.is_given]


def _maps_of(resolver: Resolver, loader: Plugin) -> StreamMaps:
    """A loader that is not ready to run keeps no rows from being shown, unless it has maps."""
    try:
        return StreamMaps(resolver.plugin(loader).config())
    except ConfigurationError:
        if any(name.startswith("stream_maps") for name in resolver.written(loader)):
            raise
        return StreamMaps({})


def _hides(maps: StreamMaps, stream: str, column: str) -> bool:
    entries = [maps.primary(stream), *maps.applied(stream)]
    return any(entry.hides(column) for entry in entries)
