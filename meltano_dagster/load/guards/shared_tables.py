"""The guard against two streams that a loader would merge into one table by accident."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial

from meltano_dagster.destinations.destination import tables_for
from meltano_dagster.errors import ConfigurationError
from meltano_dagster.load.plan.pipeline import Pipeline
from meltano_dagster.project.annotations import matches
from meltano_dagster.singer.catalog import Stream

Naming = Callable[[str], Mapping[str, str]]
"""For a name that the loader gets, the table of each name that its own maps make of it."""


def known_tables(pipeline: Pipeline, name: str) -> dict[str, str]:
    """A `Naming` from the loader's settings, which gives nothing where that would be a guess."""
    destination = pipeline.destination
    if not destination.family.is_known:
        return {}
    each = (
        (output, tables_for(output, destination)) for output in pipeline.loader_maps.outputs(name)
    )
    return {output: str(tables[0]) for output, tables in each if tables}


class SharedTableGuard:
    """The guard for streams as they are sent. Those that a mapping joins have one name."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._first_into: dict[str, str] = {}

    def add(self, tables: Mapping[str, str]) -> None:
        for output, table in tables.items():
            if (first := self._first_into.setdefault(table, output)) != output:
                _refuse_unless_meant(self._pipeline, first, output, table)


def refuse_shared_tables(
    pipeline: Pipeline,
    catalog: Iterable[Stream],
    running: Collection[Stream] | None,
    naming: Naming | None = None,
) -> None:
    """Raise if a stream of this run shares its table with any other that the pair selects."""
    naming = naming or partial(known_tables, pipeline)

    def tables(stream: str) -> dict[str, str]:
        return {o: t for name in pipeline.loaded_as(stream) for o, t in naming(name).items()}

    ids = {stream.id for stream in running or ()}
    first_into: dict[str, tuple[str, Stream]] = {}
    # The run's own streams come first, so that each of them meets all the others.
    for stream in sorted((s for s in catalog if s.selected), key=lambda s: s.id not in ids):
        for output, table in tables(stream.id).items():
            first, other = first_into.setdefault(table, (output, stream))
            if first == output or other.id not in ids:
                continue
            # A tap may send its streams under their names, which a mapping or loader keeps apart.
            if set(tables(stream.name).values()) & set(tables(other.name).values()):
                _refuse_unless_meant(pipeline, first, output, table)


def _refuse_unless_meant(pipeline: Pipeline, first: str, second: str, table: str) -> None:
    extractor, loader = pipeline.pair.extractor, pipeline.pair.loader
    parts = table.lower().split(".")
    names = [".".join(parts[start:]) for start in range(len(parts))]
    shared = extractor.annotations.shared_tables
    if pipeline.destination.has_one_table or any(
        matches(name, glob.lower()) for name in names for glob in shared
    ):
        return
    raise ConfigurationError(
        f"The {loader} would load both '{first}' and '{second}' into {table}, where rows with the "
        "same key replace each other.",
        "Give one of them another name with a mapping's `__alias__`. If they belong together, "
        f"give the {extractor} the Dagster annotation `shared_tables: [{parts[-1]}]`.",
        extractor.location,
    )
