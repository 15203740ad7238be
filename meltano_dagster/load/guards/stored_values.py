"""The guard of values: some of a load's rows compared whole, and columns that a loader replaced.

What it says names columns and kinds of change, and never a value.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from meltano_dagster.databases.inspector import CannotLookError, Inspector, SampleResult
from meltano_dagster.load.guards.landing import Landing
from meltano_dagster.load.plan.pipeline import Pipeline
from meltano_dagster.load.plan.plan import ALL_STREAMS, LoadPlan, Part
from meltano_dagster.load.remedies import worded
from meltano_dagster.load.stored.table_notes import NO_NOTES, TableNotes, read_notes, update_notes
from meltano_dagster.load.transfer.sent_rows import SentRows
from meltano_dagster.refusals import Refusal, Remedy, listed
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.workspace import Workspace


class _Found(Struct, frozen=True):
    """What the look after a load found of one stream's values."""

    results: Sequence[SampleResult]
    is_sample: bool
    is_whole: bool
    """Whether the load sent every row."""
    set_aside: Collection[str]
    """The columns that the loader has renamed to make way for others, if that is known."""
    emptied: Collection[str]
    """Those others that are new, and lack values which the old ones have."""

    @property
    def difference(self) -> str | None:
        facts = [
            f"{each.different_rows:,} of {each.compared:,} rows in {each.table} "
            f"{'differs' if each.different_rows == 1 else 'differ'} from what was sent, in "
            f"{_named(each.different)}"
            for each in self.results
            if each.different_rows
        ]
        return "; ".join(facts) or None


def check_values(
    context: RunContext,
    plan: LoadPlan,
    part: Part,
    inspector: Inspector,
    sent: SentRows,
    landings: Sequence[Landing],
) -> list[Landing]:
    """The landings of a complete load, with what their values show. None of that fails it."""
    workspace, pipeline = context.workspace, plan.pipeline
    landed = {each.route.id: each for each in landings if each.tables and not each.loss}
    if not landed:
        return list(landings)
    notes = read_notes(workspace, pipeline)
    found = {}
    for id_, landing in landed.items():
        is_heard = any(name in sent.streams for name in landing.route.loaded_as)
        is_whole = (
            is_heard and plan.request.window is None and not part.resumes(landing.route.stream)
        )
        found[id_] = _find(inspector, sent, landing, notes.get(id_, NO_NOTES), is_whole)
    changes = {id_: partial(_with_findings, found=each) for id_, each in found.items()}
    notes = update_notes(workspace, pipeline, changes, known=notes)

    altered = {id_: _alterations(notes[id_]) for id_ in found if notes.get(id_, NO_NOTES).altered}
    if altered and plan.request.options.accept_changes:
        accept_alterations(context, pipeline, list(altered))
        altered = {}
    for warning in _warnings(found, altered, plan.review.accept):
        context.warn(worded(warning, plan.request, workspace))
    for id_, each in found.items():
        landed[id_] = _with_values(landed[id_], each, altered.get(id_, ()))
    return [landed.get(each.route.id, each) for each in landings]


def emptied_refusals(
    workspace: Workspace, pipeline: Pipeline, resuming: Collection[str]
) -> list[Refusal]:
    """Hold back each stream that would resume with a column that its earlier rows have lost."""
    notes = read_notes(workspace, pipeline) if resuming else {}
    is_any = ALL_STREAMS in resuming
    return _emptied({id_: each.emptied for id_, each in notes.items() if is_any or id_ in resuming})


def accept_alterations(
    context: RunContext, pipeline: Pipeline, streams: Collection[str] | None = None
) -> None:
    """Accept what the loader has been seen to make of some streams' columns, or of all."""
    notes = read_notes(context.workspace, pipeline)
    facts = {
        id_: " ".join(_alterations(each))
        for id_, each in notes.items()
        if each.altered and (streams is None or id_ in streams)
    }

    def accepted(each: TableNotes) -> TableNotes:
        kinds = {name: (*each.accepted.get(name, ()), *its) for name, its in each.altered.items()}
        return msgspec.structs.replace(each, altered={}, accepted=each.accepted | kinds)

    if facts:
        update_notes(context.workspace, pipeline, dict.fromkeys(facts, accepted), known=notes)
        context.inform(f"Accepting what the loader makes of these columns:{listed(facts)}")


def _find(
    inspector: Inspector, sent: SentRows, landing: Landing, notes: TableNotes, is_whole: bool
) -> _Found:
    results: list[SampleResult] = []
    set_aside: list[str] = []
    emptied: list[str] = []
    is_sample = False
    for name, tables in landing.tables.items():
        sample = sent.sample(name)
        try:
            results += inspector.compare_sample(sample) if sample else []
            is_sample |= sample is None or sample.is_sample
        except CannotLookError:
            is_sample = True
        new = [old for table in tables for old in table.set_aside if old not in notes.set_aside]
        with suppress(CannotLookError):  # Then the next load asks again.
            emptied += inspector.emptied_columns(name, new) if new and not is_whole else []
            set_aside += new
    return _Found(results, is_sample, is_whole, set_aside, emptied)


def _with_findings(notes: TableNotes, found: _Found) -> TableNotes:
    # What a comparison of every row does not show has been put right.
    altered = {} if found.is_whole and not found.is_sample else dict(notes.altered)
    for result in found.results:
        for name, kinds in result.altered.items():
            if new := set(kinds) - set(notes.accepted.get(name, ())):
                altered[name] = tuple(sorted(new.union(altered.get(name, ()))))
    emptied = () if found.is_whole else tuple(sorted({*notes.emptied, *found.emptied}))
    set_aside = tuple(sorted({*notes.set_aside, *found.set_aside}))
    return msgspec.structs.replace(notes, altered=altered, emptied=emptied, set_aside=set_aside)


def _with_values(landing: Landing, found: _Found, altered: Sequence[str]) -> Landing:
    doubt = _emptied_fact(found.emptied) if found.emptied else found.difference
    left_out = (f"{n} ({why})" for each in found.results for n, why in each.left_out.items())
    landing = replace(
        landing, doubt=landing.doubt or doubt, left_out=tuple(left_out), altered=tuple(altered)
    )
    if not any(each.compared for each in found.results):
        return landing
    return replace(landing, values="sample" if found.is_sample else "all")


def _alterations(notes: TableNotes) -> list[str]:
    return [f"`{name}` has {' and '.join(kinds)}." for name, kinds in notes.altered.items()]


def _warnings(
    found: Mapping[str, _Found], altered: Mapping[str, Sequence[str]], accept: Remedy
) -> Iterator[Refusal]:
    if altered:
        reason = "The loader does not store these columns as it is sent them:"
        facts = {id_: " ".join(sentences) for id_, sentences in altered.items()}
        other = "If not, give them other types with the extractor's `schema`, and resync."
        yield Refusal("column-altered", reason, facts, [accept, other])
    if facts := {id_: each.difference for id_, each in found.items() if each.difference}:
        remedies: list[Remedy | str] = [
            "Look for rules, triggers or other writers on these tables.",
            Remedy("Then, to mend them", "verify", tuple(facts), {"repair": True}),
        ]
        yield Refusal("values-differ", "These rows are not as they were sent:", facts, remedies)
    yield from _emptied({id_: each.emptied for id_, each in found.items()})


def _emptied(columns: Mapping[str, Collection[str]]) -> list[Refusal]:
    facts = {id_: _emptied_fact(names) for id_, names in columns.items() if names}
    reason = "These streams have lost a column of their earlier rows, so they cannot resume:"
    resync = Remedy("To fill it in", "resync", tuple(facts))
    return [Refusal("column-emptied", reason, facts, [resync])] if facts else []


def _emptied_fact(names: Collection[str]) -> str:
    return f"the loader has replaced {_named(names)} with an empty column of another type"


def _named(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)
