"""A repair: the same transfer as a load, from a file of the rows that are missing or different."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from meltano_dagster.load.plan.plan import LoadPlan, Part
from meltano_dagster.load.stored.memory import LoadMemory, Receipt, remember
from meltano_dagster.load.stored.table_notes import update_notes, without_emptied
from meltano_dagster.load.transfer.ends import Source, loader_sink
from meltano_dagster.load.transfer.transfer import transfer
from meltano_dagster.operations.verify.comparing import FilledTable
from meltano_dagster.operations.verify.comparison import Comparison
from meltano_dagster.processes.guard import Command
from meltano_dagster.refusals import Refusal, Remedy
from meltano_dagster.runtime.context import RunContext


def refusal_to_repair(plan: LoadPlan, table: FilledTable, found: Comparison) -> Refusal | None:
    """Why a table must not be sent only some of its rows, if it must not."""
    destination = plan.pipeline.destination
    remedy = Remedy("Empty it, and then", "resync", table.ids)
    if not found.has_key:
        fact = "it has no key, so the next load could add the same rows again"
    elif any(destination.family.overwrites(stream.name) for stream in table.streams):
        fact = "the loader replaces the table with what it is sent"
        remedy = replace(remedy, purpose="To send it every row")
    elif destination.appends:
        fact = "the loader appends, so the wrong rows would stay"
    else:
        return None
    reason = f"{table.name} was not repaired:"
    return Refusal("repair-unsafe", reason, dict.fromkeys(table.ids, fact), [remedy])


def repair(context: RunContext, plan: LoadPlan, part: Part, tables: Sequence[FilledTable]) -> None:
    """Send the loader the wrong rows of these tables, as the mappers left them."""
    files = [str(table.folder / "repair.jsonl") for table in tables]
    replay = Command("repair", ["cat", *files], context.workspace.inputs.shell, tables[0].folder)
    plan = replace(plan, pipeline=replace(plan.pipeline, mappers=()))
    account = transfer(context, plan, part, Source(lambda: replay), loader_sink(context, plan))
    account.raise_if_failed()


def note_mended(
    context: RunContext,
    plan: LoadPlan,
    tables: Sequence[FilledTable],
    comparisons: Mapping[str, Comparison],
) -> None:
    """Have the next load expect the tables as they now are, and not hold back one that is whole."""
    faulty = {
        id_ for each in comparisons.values() if each.wrong or each.reason for id_ in each.streams
    }
    whole = [table for table in tables if faulty.isdisjoint(table.ids)]
    whole_names = {stream.name for table in whole for stream in table.streams}
    thinned = [table for table in tables if comparisons[table.name].removed]
    names = {stream.name for table in thinned for stream in table.streams}

    def renewed(name: str, receipt: Receipt) -> Receipt:
        if name in names:  # The rows that it names may be among those removed.
            filled = receipt.filled and dict.fromkeys(receipt.filled, 0)
            receipt = replace(receipt, rows=(), erased=0, filled=filled)
        if name in whole_names and receipt.is_in_doubt:
            return Receipt(receipt.place, receipt.bookmark)
        return receipt

    def change(memory: LoadMemory) -> LoadMemory:
        receipts = {
            name: tuple(renewed(name, each) for each in its)
            for name, its in memory.receipts.items()
        }
        return replace(memory, receipts=receipts)

    remember(context.workspace.storage.ledger, plan.state_id, change)
    ids = [id_ for table in whole for id_ in table.ids]
    update_notes(context.workspace, plan.pipeline, dict.fromkeys(ids, without_emptied))
