"""The guard of shared tables: a table has one source, or rows with one key replace each other."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress

from msgspec.structs import replace

from meltano_dagster.destinations.destination import tables_for
from meltano_dagster.errors import ConfigurationError
from meltano_dagster.load.plan.pipeline import Pipeline
from meltano_dagster.load.plan.routes import Routes, StreamRoute
from meltano_dagster.load.stored.memory import MEMORIES, LoadMemory, remember
from meltano_dagster.project.annotations import lists_table
from meltano_dagster.project.plugin import PluginType
from meltano_dagster.refusals import Refusal
from meltano_dagster.runtime.workspace import Workspace

Naming = Callable[[str], Mapping[str, str]]
"""For a name that the loader gets, the table of each name that its own maps make of it."""


def known_tables(pipeline: Pipeline, name: str) -> dict[str, str]:
    """A `Naming` from the loader's settings, which gives nothing where that would be a guess."""
    destination = pipeline.destination
    if not destination.family.is_known:
        return {}
    outputs = pipeline.loader_maps.outputs(name)
    tables = {output: tables_for(output, destination) for output in outputs}
    return {output: str(each[0]) for output, each in tables.items() if each}


def shared_by_streams(
    selected: Iterable[StreamRoute], running: Collection[str], naming: Naming
) -> list[Refusal]:
    """A refusal for each table that a running stream would share with another of its pair."""
    by_table: dict[str, dict[str, StreamRoute]] = defaultdict(dict)
    for route in selected:
        for name in route.loaded_as:
            for output, table in naming(name).items():
                by_table[table].setdefault(output, route)  # Those that a map joins have one name.
    refusals = []
    for table, routes in by_table.items():
        held = [route.id for route in routes.values() if route.id in running]
        if len(routes) > 1 and held and not _may_be_kept_apart(routes.values(), naming):
            pipeline = next(iter(routes.values())).pipeline
            refusals += shared_table(pipeline, table, list(routes), held)
    return refusals


def _may_be_kept_apart(routes: Collection[StreamRoute], naming: Naming) -> bool:
    """Whether their tables differ if the tap sends them under their names, as older taps do."""
    names = (name for route in routes for name in route.pipeline.loaded_as(route.stream.name))
    tables = [table for name in names for table in naming(name).values()]
    return len(tables) == len(set(tables))


def shared_table(
    pipeline: Pipeline, table: str, outputs: list[str], streams: Iterable[str] = ()
) -> list[Refusal]:
    """The refusal of a table that several of the loader's outputs go into, unless that is meant."""
    extractor, loader = pipeline.pair.extractor, pipeline.pair.loader
    if pipeline.destination.has_one_table or lists_table(
        extractor.annotations.shared_tables, table
    ):
        return []
    reason = (
        f"The {loader} would load both '{outputs[0]}' and '{outputs[1]}' into {table}, where rows "
        "with the same key replace each other."
    )
    remedies = [
        "Give one of them another name with a mapping's `__alias__`.",
        _meant(pipeline, table),
    ]
    return [
        Refusal("table-shared", reason, dict.fromkeys(streams, ""), remedies, extractor.location)
    ]


def merged_tables(pipeline: Pipeline, routes: Iterable[StreamRoute]) -> dict[str, str]:
    """The tables into which these streams are merged by key, with their address, and by which."""
    destination = pipeline.destination
    if destination.appends or destination.has_one_table or not destination.address:
        return {}
    shared = pipeline.pair.extractor.annotations.shared_tables
    return {
        f"{destination.address} {table}": route.id
        for route in routes
        if route.stream.key_properties
        for name in route.loaded_as
        for table in known_tables(pipeline, name).values()
        if not lists_table(shared, table)
    }


def take_tables(
    workspace: Workspace,
    routes: Routes,
    running: Collection[str],
    memory: LoadMemory,
    taker: str | None,
) -> list[Refusal]:
    """The refusals of tables that another extractor has. The state ID `taker` gets the rest."""
    pipeline, known = routes.pipeline, set(memory.merged_tables)
    tables = merged_tables(pipeline, routes)
    new = {table: id_ for table, id_ in tables.items() if table not in known and id_ in running}
    refusals = _shared_by_extractors(workspace, pipeline, new)
    refused = {id_ for refusal in refusals for id_ in refusal.streams}
    taken = {table for table, id_ in new.items() if id_ not in refused}

    def with_tables(now: LoadMemory) -> LoadMemory:
        kept = tuple(sorted(taken | (tables.keys() & set(now.merged_tables))))
        return replace(now, extractor=pipeline.pair.extractor.name, merged_tables=kept)

    if taken or known - tables.keys():
        remember(workspace.storage.ledger, taker, with_tables)
    return refusals


def _shared_by_extractors(
    workspace: Workspace, pipeline: Pipeline, tables: Mapping[str, str]
) -> list[Refusal]:
    """A refusal for each of these `merged_tables` that an unlike extractor merges into as well."""
    own = pipeline.pair.extractor
    others = {each.name: each for each in workspace.project.plugins_of(PluginType.EXTRACTORS)}
    del others[own.name]
    if not (tables and others):
        return []
    refusals = {}
    for state_id, memory in workspace.storage.ledger.records(MEMORIES).items():
        other = others.get(memory.extractor or "")
        common = tables.keys() & set(memory.merged_tables)
        if other is None or not common:
            continue
        with suppress(ConfigurationError):
            if workspace.resolver.plugin(other).config() == pipeline.extractor.config():
                continue
        for address_and_table in sorted(common):
            table = address_and_table.removeprefix(f"{pipeline.destination.address} ")
            if lists_table(other.annotations.shared_tables, table):
                continue
            reason = (
                f"The {own} would load into {table}, as the {other} does, and rows with the same "
                "key would replace each other."
            )
            remedies = [
                "Give the stream another name with a mapping's `__alias__`, or another schema.",
                _meant(pipeline, table),
                f"If '{state_id}' is no longer used, `state clear` frees the table.",
            ]
            streams = {tables[address_and_table]: ""}
            refusals[table] = Refusal("table-taken", reason, streams, remedies, own.location)
    return list(refusals.values())


def _meant(pipeline: Pipeline, table: str) -> str:
    name = table.lower().rpartition(".")[2]
    return (
        f"If they belong together, give the {pipeline.pair.extractor} the Dagster annotation "
        f"`shared_tables: [{name}]`."
    )
