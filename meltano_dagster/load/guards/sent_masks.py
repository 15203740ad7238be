"""Masks that cannot work on a stream as the extractor sends it, which no catalog shows."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence

from meltano_dagster.load.guards.arrivals import Arrival
from meltano_dagster.load.plan.pipeline import Pipeline
from meltano_dagster.load.plan.routes import StreamRoute
from meltano_dagster.refusals import Refusal
from meltano_dagster.singer.block import Block
from meltano_dagster.singer.catalog import takes_more
from meltano_dagster.singer.mapping_check import MapMasks
from meltano_dagster.singer.rules import ColumnKind
from meltano_dagster.singer.unmatched import IN_CLEAR


def misnamed_keys(route: StreamRoute) -> Iterator[Refusal]:
    """An extractor's own key that goes by a name under which it does not send the stream."""
    maps = route.pipeline.extractor_maps
    for entry in map(maps.primary, {route.id, route.stream.name} - {route.sent_as}):
        if entry.changes_rows and not maps.matching(route.sent_as):
            what = f"sends as '{route.sent_as}' the stream that its key '{entry.key}' is for"
            remedy = f"Did you mean '{route.sent_as}'? {IN_CLEAR}"
            yield _refusal(route.pipeline, "misspelt-name", what, remedy)


def ignored_drops(pipeline: Pipeline, name: str, block: Block) -> Iterator[Refusal]:
    """A stream's first row that still has a column which the extractor's own maps drop."""
    applied = pipeline.extractor_maps.applied(name)
    if len(applied) != 1 or not applied[0].rules:
        return
    dropped = applied[0].rules.keys() - applied[0].expressions.keys()
    records = (each.record for each in block.messages if each.stream == name and each.record)
    for column in sorted(dropped.intersection(next(records, ()))):
        what = f"sends '{name}.{column}', which its own `stream_maps` drop"
        remedy = "It seems to ignore them. Move them to a mapping of a mapper."
        yield _refusal(pipeline, "ignored-maps", what, remedy)


def unmapped_batches(
    pipeline: Pipeline, stages: Sequence[MapMasks], sent: str, own_names: Sequence[str]
) -> Iterator[Refusal]:
    """The SDK hands on a `BATCH` file as it is, whatever the maps say.

    `own_names` are those that the stream has before the extractor's own maps.
    """
    names = own_names or [sent]
    for masks in stages:
        maps = masks.maps
        if any(e.changes_rows for name in names for e in (maps.primary(name), *maps.applied(name))):
            yield unmasked_batch(pipeline, sent, f"to which {masks.title} cannot be applied")
        is_own = maps is pipeline.extractor_maps
        names = [sent] if is_own else [output for name in names for output in maps.outputs(name)]


def unmasked_batch(pipeline: Pipeline, name: str, why: str) -> Refusal:
    what = f"sends '{name}' as batch files, {why}"
    return _refusal(pipeline, "batch-unmasked", what, "Remove its `batch_config`.")


def batches_hold_every_column(pipeline: Pipeline, arrival: Arrival) -> bool:
    """Whether a batch file may bring a column to the loader that the stream's schema lacks.

    The SDK writes every column into one, unless its query of a table leaves it out.
    """
    destination = pipeline.destination
    loads_by_schema = destination.family.is_known and not destination.writes_files
    is_table = arrival.entry and arrival.entry.get("table_name")
    return takes_more(arrival.schema) or not (is_table or loads_by_schema)


def defeated_exclusions(
    pipeline: Pipeline, name: str, listed: Mapping[str, ColumnKind], announced: Collection[str]
) -> Iterator[Refusal]:
    """Why columns cannot be left out that a catalog has `listed`, or a message has `announced`."""
    for column, kind in listed.items():
        if pipeline.extractor_maps.flattens and "." in column and kind is not ColumnKind.PROPERTY:
            what = f"flattens its records, so '{name}.{column}' cannot be taken out of them"
            remedy = "Exclude the whole column, or have a mapper or the loader flatten them."
            yield _refusal(pipeline, "flattened-exclusion", what, remedy)
    next_maps = pipeline.all_maps[1]
    for rule in (rule for each in next_maps.applied(name) for rule in each.expressions.values()):
        if needed := rule.needs.intersection(announced):
            what = (
                f"has '{name}.{min(needed)}' excluded by its `select`, but the rule for "
                f"'{rule.column}' in `stream_maps` reads it"
            )
            remedy = "Remove the exclusion, and have the mapping hide or drop that column."
            yield _refusal(pipeline, "excluded-input", what, remedy)


def excluded_stream(pipeline: Pipeline, name: str) -> Refusal:
    what = f"takes no catalog, and so sends the stream '{name}', which `select` excludes"
    remedy = f"Drop it with `{name}: __NULL__` in a mapping. To load it, remove the exclusion."
    return _refusal(pipeline, "excluded-stream", what, remedy)


def _refusal(pipeline: Pipeline, code: str, what: str, remedy: str) -> Refusal:
    extractor = pipeline.pair.extractor
    return Refusal(code, f"The {extractor} {what}.", {}, [remedy], extractor.location)
