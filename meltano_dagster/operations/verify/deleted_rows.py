"""Rows that are gone from the source: when they may be marked or removed, and doing so.

A row counts as gone because the extractor did not send it, so that must prove something.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from meltano_dagster.databases.inspector import CannotLookError, Inspector
from meltano_dagster.errors import MeltanoDagsterError
from meltano_dagster.load.guards.limits import narrowing_of
from meltano_dagster.load.guards.shared_tables import merged_tables
from meltano_dagster.load.plan.plan import LoadPlan
from meltano_dagster.load.stored.memory import MEMORIES
from meltano_dagster.operations.verify.comparing import FilledTable
from meltano_dagster.operations.verify.comparison import Comparison, VerifyRequest, facts_of
from meltano_dagster.operations.verify.reading import Reading
from meltano_dagster.project.annotations import lists_table
from meltano_dagster.project.plugin import PluginType
from meltano_dagster.refusals import Refusal, Remedy
from meltano_dagster.runtime.context import RunContext


def refusal_to_erase(
    context: RunContext,
    request: VerifyRequest,
    plan: LoadPlan,
    reading: Reading,
    table: FilledTable,
    found: Comparison,
) -> Refusal | None:
    """Why a table's deleted rows must stay as they are, if they must."""

    def refusal(code: str, fact: str, remedy: Remedy | str) -> Refusal:
        verb = "marked" if request.deleted == "mark" else "removed"
        reason = f"No row of {table.name} was {verb}:"
        return Refusal(code, reason, dict.fromkeys(table.ids, fact), [remedy])

    by_hand = "If those rows should go, delete them by hand."
    if not found.has_key:
        return refusal("deleted-without-key", "it has no key", by_hand)
    if sharing := _sharing(context, plan, table):
        fact = f"the table is shared {sharing}, so they may be another source's"
        return refusal("deleted-in-shared-table", fact, by_hand)
    if not found.at_source:
        return refusal("deleted-all", "the extractor sent no row of it", by_hand)
    route = table.routes[0]
    is_windowed = route.id in reading.windows
    narrowing = "reading only the loaded windows" if is_windowed else narrowing_of(route)
    if narrowing:
        fact = f"{narrowing} may have left out rows that the source still has"
        remedy = "To mark or remove rows, verify the stream without that."
        return refusal("deleted-after-filter", fact, remedy)
    if request.deleted == "mark" and not found.can_mark:
        remedy = (
            "Give the loader `add_record_metadata: true` (`add_metadata_columns: true` for "
            "target-duckdb and PipelineWise's), and run the pair once."
        )
        return refusal("deleted-without-column", "it has no `_sdc_deleted_at`", remedy)
    if found.deleted * 2 > (found.at_destination or 0) and not request.force:
        fact = f"that is over half of the table's {found.at_destination:,} rows"
        options = {"deleted": request.deleted if request.erases else "remove", "force": True}
        forced = Remedy("If they are really gone", "verify", table.ids, options)
        return refusal("deleted-most", fact, forced)
    return None


def rows_deleted(
    request: VerifyRequest, comparisons: Sequence[Comparison], obstacles: Mapping[str, Refusal]
) -> Iterator[Refusal]:
    """The refusal of the deleted rows that are left. `obstacles` are by table."""
    left = [each for each in comparisons if each.deleted and each.has_key]
    if request.deleted == "ignore" or not left:
        return
    facts = facts_of(left, lambda each: f"{each.deleted:,} in {each.table}")
    remedies: list[Remedy | str] = []
    if request.deleted == "report":
        free = tuple(id_ for each in left if each.table not in obstacles for id_ in each.streams)
        if free:
            remedies.append(Remedy("To remove them", "verify", free, {"deleted": "remove"}))
            remedies.append("With `mark` in place of `remove`, they get a `_sdc_deleted_at`.")
        for obstacle in filter(None, (obstacles.get(str(each.table)) for each in left)):
            facts |= {id_: f"{facts[id_]}, but {fact}" for id_, fact in obstacle.streams.items()}
            remedies += [each for each in obstacle.remedies if each not in remedies]
        remedies.append("With `--deleted ignore`, they are no failure.")
    reason = "These tables have rows that are gone from their source:"
    yield Refusal("rows-deleted", reason, facts, remedies)


def erase(request: VerifyRequest, inspector: Inspector, tables: Sequence[FilledTable]) -> None:
    """Mark or remove the deleted rows of all these tables, in one transaction."""
    try:
        inspector.erase_deleted([table.folder for table in tables], marks=request.deleted == "mark")
    except CannotLookError as error:
        raise MeltanoDagsterError(
            f"No row was changed for `--deleted {request.deleted}`, because {error}",
            "The loader's role must be allowed to update or delete these rows.",
            code="deleted-not-written",
        ) from None


def _sharing(context: RunContext, plan: LoadPlan, table: FilledTable) -> str | None:
    """How a table is known to have more than one source."""
    pipeline = plan.pipeline
    names = {stream.name for stream in table.streams}
    ids = {*table.ids, *(route.id for route in plan.routes if names.intersection(route.loaded_as))}
    if len(ids) > 1 or pipeline.destination.has_one_table:
        return "by several streams"
    for extractor in context.workspace.project.plugins_of(PluginType.EXTRACTORS):
        if lists_table(extractor.annotations.shared_tables, table.name):
            return f"by the `shared_tables` of the {extractor}"
    own = merged_tables(pipeline, table.routes).keys()
    for state_id, memory in context.workspace.storage.ledger.records(MEMORIES).items():
        if state_id != plan.state_id and not own.isdisjoint(memory.merged_tables):
            return f"with the state ID '{state_id}' (until `state clear`)"
    return None
