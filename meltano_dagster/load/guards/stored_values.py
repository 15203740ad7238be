"""The guard of values: some of a load's rows compared whole, and columns that a loader replaced.

What it says names columns and kinds of change, and never a value.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from meltano_dagster.databases.inspector import CannotLookError, Inspector, Shortfall
from meltano_dagster.load.guards.landing import Landing
from meltano_dagster.load.plan.pipeline import Pipeline
from meltano_dagster.load.plan.plan import ALL_STREAMS, LoadPlan, Part
from meltano_dagster.load.remedies import worded
from meltano_dagster.load.stored.table_notes import NO_NOTES, TableNotes, read_notes, update_notes
from meltano_dagster.load.transfer.sent_rows import SentRows
from meltano_dagster.refusals import Refusal, Remedy, listed
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.workspace import Workspace

_Alterations = Mapping[str, Sequence[str]]
"""By column, what the loader makes of its values."""


class _Found(Struct, frozen=True):
    """What the look after a load found of one stream."""

    landing: Landing
    difference: str | None
    notes: TableNotes
    """As they are to be from now on."""
    baseline: _Alterations
    """What the loader is first seen to do to a table that it had been loading all along."""
    emptied: Collection[str]
    """The columns that are new, and lack values which those that they replace have."""


def watch_new_tables(workspace: Workspace, plan: LoadPlan, part: Part) -> None:
    """Note the streams that start from scratch, so that no later load takes a baseline of them."""
    if plan.saves_state:
        new = (route.id for route in part.routes if not part.resumes(route.stream))
        update_notes(
            workspace, plan.pipeline, dict.fromkeys(new, partial(replace, is_watched=True))
        )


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
    find = partial(_find, plan, part, inspector, sent)
    found = {id_: find(landing, notes.get(id_, NO_NOTES)) for id_, landing in landed.items()}
    changes = {id_: partial(_with_values_of, each.notes) for id_, each in found.items()}
    update_notes(workspace, pipeline, changes, known=notes)

    if facts := _facts({id_: each.baseline for id_, each in found.items()}):
        context.inform(
            "These tables were loaded before their values were compared, so what the loader makes "
            f"of their columns is taken as usual:{listed(facts)}"
        )
    altered = {id_: each.notes.altered for id_, each in found.items()}
    if plan.request.options.accept_changes:
        accept_alterations(context, pipeline, found)
        altered = {}
    for warning in _warnings(found, _facts(altered), plan.review.accept):
        context.warn(worded(warning, plan.request, workspace))
    for id_, each in found.items():
        landed[id_] = replace(each.landing, altered=_sentences(altered.get(id_, {})))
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
    facts = _facts(
        {id_: each.altered for id_, each in notes.items() if streams is None or id_ in streams}
    )

    def accepted(each: TableNotes) -> TableNotes:
        return replace(each, altered={}, accepted=_joined(each.accepted, each.altered))

    if facts:
        update_notes(context.workspace, pipeline, dict.fromkeys(facts, accepted), known=notes)
        context.inform(f"Accepting what the loader makes of these columns:{listed(facts)}")


def _find(
    plan: LoadPlan,
    part: Part,
    inspector: Inspector,
    sent: SentRows,
    landing: Landing,
    notes: TableNotes,
) -> _Found:
    route = landing.route
    results, is_sample = _compared(inspector, sent, landing)
    is_compared = any(each.checked > each.missing for each in results)
    resumes = part.resumes(route.stream)
    is_heard = any(name in sent.streams for name in route.loaded_as)
    is_whole = is_heard and plan.request.window is None and not resumes

    seen = _joined(*(each.altered for each in results))
    baseline = seen if resumes and not notes.is_watched else {}
    accepted = _joined(notes.accepted, baseline)
    # What a comparison of every row does not show has been put right.
    earlier = {} if is_whole and not is_sample else notes.altered
    set_aside, emptied = _replaced(inspector, landing, notes, is_whole)
    notes = replace(
        notes,
        is_watched=notes.is_watched or is_compared or not resumes,
        altered=_joined(earlier, seen, less=accepted),
        accepted=accepted,
        emptied=() if is_whole else tuple(sorted({*notes.emptied, *emptied})),
        set_aside=tuple(sorted({*notes.set_aside, *set_aside})),
    )

    difference = "; ".join(_difference(each) for each in results if each.outdated) or None
    doubt = landing.doubt or (_emptied_fact(emptied) if emptied else difference)
    left_out = tuple(f"{name} ({why})" for each in results for name, why in each.left_out.items())
    landing = replace(landing, doubt=doubt, left_out=left_out)
    if is_compared:
        landing = replace(landing, values="sample" if is_sample else "all")
    return _Found(landing, difference, notes, baseline, emptied)


def _compared(
    inspector: Inspector, sent: SentRows, landing: Landing
) -> tuple[list[Shortfall], bool]:
    """How each of a stream's tables compares with whole records, and whether those are a sample."""
    results, is_sample = [], False
    for whole in map(sent.whole_records, landing.tables):
        try:
            results += inspector.check(whole) if whole else []
            is_sample |= whole is None or whole.is_sample
        except CannotLookError:
            is_sample = True
    return results, is_sample


def _replaced(
    inspector: Inspector, landing: Landing, notes: TableNotes, is_whole: bool
) -> tuple[list[str], list[str]]:
    """The columns that are newly set aside, and those in their place that lack values."""
    set_aside, emptied = [], []
    for name, tables in landing.tables.items():
        new = [old for table in tables for old in table.set_aside if old not in notes.set_aside]
        with suppress(CannotLookError):  # Then the next load asks again.
            emptied += inspector.emptied_columns(name, new) if new and not is_whole else []
            set_aside += new
    return set_aside, emptied


def _with_values_of(new: TableNotes, stored: TableNotes) -> TableNotes:
    """Another run may meanwhile have noted a window, or accepted a column."""
    accepted = _joined(stored.accepted, new.accepted)
    altered = _joined(new.altered, less=accepted)
    return replace(new, windows=stored.windows, accepted=accepted, altered=altered)


def _joined(
    *alterations: _Alterations, less: _Alterations | None = None
) -> dict[str, tuple[str, ...]]:
    kinds: dict[str, set[str]] = defaultdict(set)
    for each in alterations:
        for name, its in each.items():
            kinds[name] |= set(its).difference((less or {}).get(name, ()))
    return {name: tuple(sorted(its)) for name, its in kinds.items() if its}


def _sentences(alterations: _Alterations) -> tuple[str, ...]:
    return tuple(f"`{name}` has {' and '.join(kinds)}." for name, kinds in alterations.items())


def _facts(by_stream: Mapping[str, _Alterations]) -> dict[str, str]:
    return {id_: " ".join(_sentences(each)) for id_, each in by_stream.items() if each}


def _difference(result: Shortfall) -> str:
    rows = f"{result.outdated:,} of {result.checked - result.missing:,} rows in {result.table}"
    verb = "differs" if result.outdated == 1 else "differ"
    return f"{rows} {verb} from what was sent, in {_named(result.columns)}"


def _warnings(
    found: Mapping[str, _Found], altered: dict[str, str], accept: Remedy
) -> Iterator[Refusal]:
    if altered:
        reason = "The loader does not store these columns as it is sent them:"
        other = "If not, give them other types with the extractor's `schema`, and resync."
        yield Refusal("column-altered", reason, altered, [accept, other])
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
