"""`status`: how each state ID stands, from what its runs have stored. No plugin is started."""

from __future__ import annotations

import datetime as dt
from bisect import insort
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from meltano_dagster.load.request import StateKey
from meltano_dagster.masking.secrets import HIDDEN
from meltano_dagster.runtime.events import StreamResult
from meltano_dagster.runtime.results import (
    AcceptResult,
    BuildResult,
    Finding,
    LoadResult,
    Origin,
    Result,
    VerifyResult,
    failed_verdicts,
    latest_results,
)
from meltano_dagster.singer.lookback import parse_time, times_in
from meltano_dagster.singer.state import State, bookmarks_in
from meltano_dagster.storage.runs import Run, RunState
from meltano_dagster.storage.standing import Standing, recorded_ids, standings
from meltano_dagster.storage.storage import Storage

Outcome = Literal["succeeded", "failed", "running"]
_Result = LoadResult | VerifyResult | AcceptResult


class LastRun(Struct, frozen=True):
    """The run that a state ID had last, or has now."""

    run_id: str
    outcome: Outcome
    time: dt.datetime
    """When it ended or, if it never did, began."""
    rows: int | None = None


class Status(Struct, frozen=True):
    """How one state ID stands."""

    state_id: str
    last_run: LastRun | None
    last_success: dt.datetime | None
    oldest_bookmark: dt.datetime | None
    """Of those that are times."""
    verified: Mapping[str, bool]
    """By stream, whether its rows were found at the destination when they were last looked for."""
    problems: Sequence[Finding]


def statuses(storage: Storage, pattern: str = "*") -> list[Status]:
    """The state IDs that match a glob, less those that were cleared or were for one run alone."""
    stored = _by_state_id(latest_results(storage))
    loaded = {state_id for state_id, results in stored.items() if _loads(results)}
    state_ids = [
        state_id
        for state_id in sorted(recorded_ids(storage.database) | loaded)
        if fnmatchcase(state_id, pattern) and not StateKey.is_generated(state_id)
    ]
    found = []
    for state_id, standing in standings(storage.database, state_ids).items():
        results = _history(stored[state_id], standing)
        if standing.is_cleared and standing.last_row:
            results = [r for r in results if r.origin.ended_at > standing.last_row.started_at]
        if _loads(results) or not standing.is_cleared:
            found.append(_status(state_id, standing, results))
    return found


def last_success(storage: Storage, state_id: str) -> dt.datetime | None:
    """When the last run ended that neither failed nor held a stream back."""
    stored = _by_state_id(latest_results(storage, state_id))[state_id]
    standing = standings(storage.database, [state_id])[state_id]
    return _last_success(_loads(_history(stored, standing)))


def _by_state_id(results: Iterable[Result]) -> dict[str, list[_Result]]:
    by_state_id: dict[str, list[_Result]] = defaultdict(list)
    for result in results:
        if not isinstance(result, BuildResult) and result.state_id:
            by_state_id[result.state_id].append(result)
    return by_state_id


def _loads(results: Iterable[_Result]) -> list[LoadResult]:
    """A one-off or a window of a backfill says nothing of how the pipeline stands."""
    return [each for each in results if isinstance(each, LoadResult) and each.kind == "usual"]


def _history(stored: Sequence[_Result], standing: Standing) -> list[_Result]:
    """The results, oldest first, with one made up for a run of Meltano's or one that was killed."""
    results = [each for each in stored if not isinstance(each, LoadResult) or each.kind == "usual"]
    passed_over = {each.origin.run_id for each in stored}
    if standing.live_run:
        passed_over.add(str(standing.live_run.run_id))
    rows = [standing.last_run]
    # A row of our own may be of one shard alone, so it stands for a success only if nothing does.
    success = standing.last_success
    if success and not (success.has_result and _last_success(_loads(results))):
        rows.append(success)
    for row in rows:
        if row and str(row.run_id) not in passed_over:
            passed_over.add(str(row.run_id))
            insort(results, _result_of(row), key=lambda each: each.origin.ended_at)
    return results


def _result_of(row: Run) -> LoadResult:
    origin = Origin(str(row.run_id), row.trigger or "", None, row.ended_at or row.started_at)
    what = "failed" if row.outcome is RunState.FAIL else "was killed"
    unexplained = Finding("run-unfinished", f"Its last run {what}, and stored no reason.")
    errors = () if row.outcome is RunState.SUCCESS else (unexplained,)
    return LoadResult(origin, "", "", row.state_id, errors=errors)


def _status(state_id: str, standing: Standing, results: Sequence[_Result]) -> Status:
    loads = _loads(results)
    errors = [_with_log(finding, run_id) for run_id, finding in _open_errors(loads)]
    differences = _open_differences(results)
    problems = [*errors, *_open_drift(results), *differences]
    return Status(
        state_id,
        _last_run(loads, standing.live_run),
        _last_success(loads),
        _oldest_bookmark(standing.state or {}, loads),
        _verified(results, [*errors, *differences]),
        list(dict.fromkeys(problems)),  # Each shard may have met the same.
    )


def _last_run(loads: Sequence[LoadResult], live_run: Run | None) -> LastRun | None:
    """Each shard that is a step of its own has a result, and so may each of its tries."""
    if live_run:
        return LastRun(str(live_run.run_id), "running", live_run.started_at)
    if not loads:
        return None
    origin = loads[-1].origin
    own = [load for load in loads if load.origin.run_id == origin.run_id]
    rows = {name: each.rows or 0 for load in own for name, each in _streams(load).items()}
    outcome: Outcome = "failed" if _open_errors(own) else "succeeded"
    return LastRun(origin.run_id, outcome, origin.ended_at, sum(rows.values()) if rows else None)


def _last_success(loads: Sequence[LoadResult]) -> dt.datetime | None:
    failed_runs = {run_id for run_id, _ in _open_errors(loads)}
    origins = [load.origin for load in loads if not load.errors]
    return max((each.ended_at for each in origins if each.run_id not in failed_runs), default=None)


def _with_log(finding: Finding, run_id: str) -> Finding:
    """The same, with a remedy if it had none."""
    remedy = f"Read `meltano-dagster logs show {run_id}`, and run it again."
    return replace(finding, remedy=finding.remedy or remedy)


def _streams(load: LoadResult) -> dict[str, StreamResult]:
    return {name: each for part in load.parts for name, each in part.streams.items()}


def _is_superseded(streams: Iterable[str], later: Sequence[LoadResult]) -> bool:
    """Whether later loads have been about all of these streams. With none, any later run counts."""
    covered: set[str] = set()
    for result in later:
        if result.shard is not None:
            covered.update(_streams(result))
        elif result.subset is None:
            return True
        else:
            covered.update(result.subset)
    return bool(later) and covered.issuperset(streams)


def _open_errors(loads: Sequence[LoadResult]) -> list[tuple[str, Finding]]:
    """The errors of each stream's last load, with its run's ID. Other streams' runs settle none."""
    errors = []
    for number, load in enumerate(loads, 1):
        later = loads[number:]
        if any(each.subset == load.subset and each.shard == load.shard for each in later):
            continue
        other_runs = [each for each in later if each.origin.run_id != load.origin.run_id]
        for finding in load.errors:
            if not _is_superseded(finding.streams or load.subset or _streams(load), other_runs):
                errors.append((load.origin.run_id, finding))
    return errors


def _open_drift(results: Sequence[_Result]) -> list[Finding]:
    """The drift that no later load has found gone, and that no one has accepted."""
    found = []
    for number, result in enumerate(results, 1):
        if not (isinstance(result, LoadResult) and result.drift):
            continue
        later = results[number:]
        loads = [load for load in _loads(later) if load.parts]
        is_accepted = any(isinstance(each, AcceptResult) for each in later)
        if not is_accepted:
            found += [each for each in result.drift if not _is_superseded(each.streams, loads)]
    return found


def _open_differences(results: Sequence[_Result]) -> list[Finding]:
    """Each stream's that still stand, and why the last `verify` could not compare, if so."""
    obstacles: Sequence[Finding] = ()
    for result in results:
        if isinstance(result, VerifyResult):
            obstacles = () if result.verdicts else result.errors
        elif isinstance(result, LoadResult) and result.reloaded:
            obstacles = ()
    verdicts = failed_verdicts(results).values()
    return [*(finding for verdict in verdicts for finding in verdict.findings), *obstacles]


def _verified(results: Sequence[_Result], problems: Sequence[Finding]) -> dict[str, bool]:
    """A stream that is held back, or was found to differ, is not verified."""
    verified: dict[str, bool] = {}
    for result in results:
        if isinstance(result, VerifyResult):
            verified |= {name: verdict.has_passed for name, verdict in result.verdicts.items()}
        elif isinstance(result, LoadResult) and result.parts:
            if result.subset is None and result.shard is None and not result.errors:
                verified = {}
            for name, stream in _streams(result).items():
                verified[name] = bool(stream.verification and stream.verification.is_verified)
    return verified | {name: False for finding in problems for name in finding.streams}


def _oldest_bookmark(state: State, loads: Sequence[LoadResult]) -> dt.datetime | None:
    """One whose column is masked does not count, since its age would give its value away."""
    reported = {name: each for load in loads for name, each in _streams(load).items()}
    masked = {name for name, each in reported.items() if each.bookmark == HIDDEN}
    shown = [each for name, each in (bookmarks_in(state) or state).items() if name not in masked]
    texts = (text for bookmark in shown for text in times_in(bookmark, None).values())
    return min(filter(None, map(parse_time, texts)), default=None)
