"""Results: how each load, `verify` and dbt command ended, stored once for all who tell of it.

`status` and Dagster both read them, so neither knows more than the other, wherever a run took
place. They hold the run's own events, already masked. A new field needs a default, and any other
change a new `FORMAT`.
"""

from __future__ import annotations

import datetime as dt
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from decimal import Decimal
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from meltano_dagster.errors import MeltanoDagsterError, Problem, StorageError
from meltano_dagster.runtime.events import DbtNodeEnded, LoadEnded, Notice
from meltano_dagster.singer.exact_json import dump_json, parse_json
from meltano_dagster.storage.connection import now
from meltano_dagster.storage.journal import Entry
from meltano_dagster.storage.storage import Storage

if TYPE_CHECKING:
    from meltano_dagster.runtime.context import RunContext

FORMAT = 1


class Finding(msgspec.Struct, frozen=True):
    """A refusal, an error or a drift, in words. Its remedy is worded for the command line."""

    code: str
    message: str
    remedy: str | None = None
    streams: tuple[str, ...] = ()
    """Those that it is about. With none, it is about all of the run."""

    @property
    def is_of_deleted_rows(self) -> bool:
        return "deleted" in self.code.split("-")

    def __str__(self) -> str:
        return str(Notice.of("error", Problem(self.message, self.remedy, code=self.code)))


class Origin(msgspec.Struct, frozen=True):
    """The run that a result is of."""

    run_id: str
    trigger: str
    environment: str | None
    ended_at: dt.datetime

    @classmethod
    def of(cls, context: RunContext) -> Origin:
        return cls(str(context.run_id), context.trigger, context.workspace.environment_name, now())


class LoadResult(msgspec.Struct, frozen=True, tag="load"):
    """How a load ended, even if it was refused before any row moved."""

    origin: Origin
    extractor: str
    loader: str
    state_id: str | None
    """None for a load that keeps no state, or none that a later one would resume from."""
    kind: Literal["usual", "one-off", "window"] = "usual"
    subset: tuple[str, ...] | None = None
    """The streams that were asked for, if not all."""
    shard: int | None = None
    """The shard that this is, where each runs as a step of its own."""
    is_refresh: bool = False
    resynced: tuple[str, ...] = ()
    versions: dict[str, str | None] = {}
    """The installed version of the `extractor` and of the `loader`."""
    parts: tuple[LoadEnded, ...] = ()
    """One for each pipeline that started: none, one, or one for each shard."""
    errors: tuple[Finding, ...] = ()
    """Why it failed, or held some streams back. It succeeded if there are none."""
    drift: tuple[Finding, ...] = ()
    """What has changed at the source, and what the loader alters, until it is accepted."""
    warnings: tuple[Notice, ...] = ()

    @property
    def reloaded(self) -> set[str]:
        """The streams whose usual tables it has loaded from scratch."""
        loaded = {name for part in self.parts if part.succeeded for name in part.streams}
        if self.kind != "usual":
            return set()
        return loaded if self.is_refresh else loaded.intersection(self.resynced)

    @property
    def subject(self) -> tuple[Any, ...]:
        pair = (self.origin.environment, self.extractor, self.loader, self.state_id)
        scope = (self.kind, self.subset, self.shard, self.is_refresh, self.resynced)
        return ("load", *pair, *scope, bool(self.errors))


class Verdict(msgspec.Struct, frozen=True):
    """What `verify` found of one stream."""

    findings: tuple[Finding, ...]
    """What differs, as it bears on this stream alone."""
    facts: dict[str, Any] = {}
    """As in its JSON, and so with no key or value of any row."""

    @property
    def has_passed(self) -> bool:
        return not self.findings


class VerifyResult(msgspec.Struct, frozen=True, tag="verify"):
    """How a `verify` ended."""

    origin: Origin
    extractor: str
    loader: str
    state_id: str | None
    subset: tuple[str, ...] | None = None
    verdicts: dict[str, Verdict] = {}
    errors: tuple[Finding, ...] = ()
    """What differs, or why it could not compare. It passed if there are none."""
    is_one_off: bool = False
    """Whether overrides may have had it compare other tables. It then has no state ID."""

    @property
    def subject(self) -> tuple[Any, ...]:
        pair = (self.origin.environment, self.extractor, self.loader, self.state_id)
        # One that could not compare must not hide the verdicts of the last that could.
        return ("verify", *pair, self.subset, bool(self.verdicts))


class BuildResult(msgspec.Struct, frozen=True, tag="build"):
    """How the nodes of one dbt command ended, in that order."""

    origin: Origin
    plugin: str
    nodes: tuple[DbtNodeEnded, ...]

    @property
    def subject(self) -> tuple[Any, ...]:
        nodes = sorted(node.unique_id for node in self.nodes)
        return ("build", self.origin.environment, self.plugin, nodes)


class AcceptResult(msgspec.Struct, frozen=True, tag="accept"):
    """That `accept` has settled the drift which a state ID's earlier results tell of."""

    origin: Origin
    extractor: str
    loader: str
    state_id: str | None

    @property
    def subject(self) -> tuple[Any, ...]:
        return ("accept", self.origin.environment, self.extractor, self.loader, self.state_id)


Result = LoadResult | VerifyResult | BuildResult | AcceptResult


def record(context: RunContext, result: Result) -> None:
    """Hand a result to whoever the run gives them to, or else store it."""
    (context.on_result or store)(context, result)


def store(context: RunContext, result: Result) -> None:
    """Store a result. A fault here is none of the run's, so it only warns."""
    workspace = context.workspace
    errors = result.errors if isinstance(result, LoadResult) else ()
    if any(error.code == StorageError.default_code for error in errors):
        return  # Another try would only keep the user waiting for the same error.
    try:
        owner = "" if isinstance(result, BuildResult) else result.state_id or ""
        journal, cutoff = workspace.storage.journal, workspace.retention().cutoff
        journal.append(repr(result.subject), _text_of(result), cutoff, owner, lasts=_lasts(result))
    except (MeltanoDagsterError, ValueError) as error:
        message = f"`status` and Dagster will not hear of this run. {error}"
        context.warn(Problem(message, code="result-not-stored"))


def move_results(storage: Storage, old: str, new: str) -> None:
    """Have the results of one state ID be those of another."""
    for position, result in list(opened(storage.journal.since(0))):
        if not isinstance(result, BuildResult) and result.state_id == old:
            moved = msgspec.structs.replace(result, state_id=new)
            storage.journal.rewrite(position, repr(moved.subject), _text_of(moved), new)


def _text_of(result: Result) -> str:
    fields = msgspec.to_builtins(result, builtin_types=[Decimal])
    return dump_json({"format": FORMAT, "result": fields})


def _lasts(result: Result) -> bool:
    """Time mends no table, so what `verify` found outlasts retention, as does what lifts it."""
    if isinstance(result, LoadResult):
        return bool(result.state_id and result.reloaded)
    return isinstance(result, VerifyResult) and result.state_id is not None


@contextmanager
def under_way(storage: Storage, run_id: str) -> Iterator[bool]:
    """Hold a lock that says that a run has more results to come. False if it is held already.

    It ends with its process, so the results of a run that is killed are not waited for.
    """
    with storage.database.connect() as connection:
        yield connection.try_to_hold(f"results of {run_id}")


def is_under_way(storage: Storage, run_id: str) -> bool:
    with under_way(storage, run_id) as is_free:
        return not is_free


def latest_results(storage: Storage, state_id: str | None = None) -> list[Result]:
    """The last result of each subject, or of each of one state ID, oldest first.

    A subset, a shard, a resync and a one-off each have their own, and hide no whole load.
    So do a success and a failure, so that no number of failures hides the last success.
    """
    return [result for _, result in opened(storage.journal.latest(state_id))]


def failed_verdicts(results: Iterable[Result]) -> dict[str, Verdict]:
    """By stream, what no later `verify` has lifted, nor a load from scratch has mended.

    Such a load brings every row of the source, but removes none that the source has deleted.
    """
    verdicts: dict[str, Verdict] = {}
    for result in results:
        if isinstance(result, VerifyResult) and result.verdicts:
            earlier = verdicts if result.subset else {}
            verdicts = earlier | result.verdicts
        elif isinstance(result, LoadResult):
            for name in result.reloaded & verdicts.keys():
                left = (each for each in verdicts[name].findings if each.is_of_deleted_rows)
                verdicts[name] = Verdict(tuple(left), verdicts[name].facts)
    return {name: verdict for name, verdict in verdicts.items() if not verdict.has_passed}


def opened(entries: Iterable[Entry]) -> Iterator[tuple[int, Result]]:
    """Each entry's position and result. One that this release cannot read hides no other."""
    for position, text in entries:
        try:
            stored = parse_json(text)
            if stored["format"] == FORMAT:
                yield position, msgspec.convert(stored["result"], Result)
        except (ValueError, TypeError, KeyError):
            continue
