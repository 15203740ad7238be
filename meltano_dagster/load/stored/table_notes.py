"""Notes on a pair's tables, which hold whatever state ID loads them, or if none does."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from meltano_dagster.load.plan.pipeline import Pipeline
from meltano_dagster.load.plan.settings_receipt import digest_of
from meltano_dagster.load.request import LoadRequest
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.storage.ledger import Topic

Window = tuple[str, str]
"""The values of an extractor's start and end settings."""


class TableNotes(Struct, frozen=True, omit_defaults=True):
    """What is known of one stream's tables."""

    is_watched: bool = False
    """Whether its values have been compared, or it was loaded from scratch by a run that looks."""
    altered: dict[str, tuple[str, ...]] = {}
    """By column, what the loader has been seen to make of its values, and nobody has accepted."""
    accepted: dict[str, tuple[str, ...]] = {}
    emptied: tuple[str, ...] = ()
    """The columns that the loader has replaced with empty ones since every row was last sent."""
    set_aside: tuple[str, ...] = ()
    """The loader's names for the old columns, as far as those have been looked into."""
    windows: tuple[Window, ...] = ()
    """The windows of time that have been loaded, joined where they meet."""


NO_NOTES = TableNotes()
_NOTES = Topic("table-notes", 1, dict[str, TableNotes])
_Change = Callable[[TableNotes], TableNotes]


def read_notes(workspace: Workspace, pipeline: Pipeline) -> dict[str, TableNotes]:
    """By stream ID."""
    return workspace.storage.ledger.read(_NOTES, _key(workspace, pipeline)) or {}


def update_notes(
    workspace: Workspace,
    pipeline: Pipeline,
    changes: Mapping[str, _Change],
    known: dict[str, TableNotes] | None = None,
) -> dict[str, TableNotes]:
    """Store what each change makes of its stream's notes, and return the notes of all streams."""

    def changed(notes: dict[str, TableNotes] | None) -> dict[str, TableNotes]:
        notes = notes or {}
        notes = notes | {id_: change(notes.get(id_, NO_NOTES)) for id_, change in changes.items()}
        return {id_: each for id_, each in notes.items() if each != NO_NOTES}

    known = read_notes(workspace, pipeline) if known is None else known
    if changed(known) != known:  # Most runs change nothing, and so need take no lock.
        workspace.storage.ledger.update(_NOTES, _key(workspace, pipeline), changed)
    return changed(known)


def without_emptied(notes: TableNotes) -> TableNotes:
    return replace(notes, emptied=())


def note_window(
    workspace: Workspace, pipeline: Pipeline, request: LoadRequest, streams: Iterable[str]
) -> None:
    """Note that these streams have been loaded for the request's window, if it has one."""
    backfill = request.pair.extractor.annotations.backfill
    if not (request.window and backfill):
        return
    window = str(request.window[backfill.start_setting]), str(request.window[backfill.end_setting])

    def with_window(notes: TableNotes) -> TableNotes:
        return replace(notes, windows=joined([*notes.windows, window]))

    update_notes(workspace, pipeline, dict.fromkeys(streams, with_window))


def joined(windows: Iterable[Window]) -> tuple[Window, ...]:
    """The fewest windows that cover the same time. Only ISO dates are known to sort as text."""
    result: list[Window] = []
    for start, end in sorted(set(windows)):
        if result and start <= result[-1][1] and re.match(r"\d{4}-", start):
            result[-1] = (result[-1][0], max(end, result[-1][1]))
        else:
            result.append((start, end))
    return tuple(result)


def _key(workspace: Workspace, pipeline: Pipeline) -> str:
    pair, place = pipeline.pair, digest_of(pipeline.destination.location)
    return f"{workspace.environment_name or ''} {pair.extractor.name} {pair.loader.name} {place}"
