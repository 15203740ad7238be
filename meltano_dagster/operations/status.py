"""`status`: how each state ID stands, from what its runs have stored. No plugin is started."""

from __future__ import annotations

import datetime as dt
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Literal

from msgspec import Struct

from meltano_dagster.load.request import StateKey
from meltano_dagster.masking.secrets import HIDDEN
from meltano_dagster.runtime.events import StreamResult
from meltano_dagster.runtime.results import (
    AcceptResult,
    BuildResult,
    Finding,
    LoadResult,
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
    results: dict[str, list[_Result]] = defaultdict(list)
    told: dict[str, set[str]] = defaultdict(set)
    for result in latest_results(storage):
        if isinstance(result, BuildResult) or not result.state_id:
            continue
        told[result.state_id].add(result.origin.run_id)
        # A one-off or a window of a backfill says nothing of how the pipeline stands.
        if not isinstance(result, LoadResult) or result.kind == "usual":
            results[result.state_id].append(result)
    loaded = {state_id for state_id, own in results.items() if _loads(own)}
    state_ids = [
        state_id
        for state_id in sorted(recorded_ids(storage.database) | loaded)
        if fnmatchcase(state_id, pattern) and not StateKey.is_generated(state_id)
    ]
    found = []
    for state_id, standing in standings(storage.database, state_ids).items():
        own = results[state_id]
        if standing.is_cleared and standing.last_row:
            own = [each for each in own if each.origin.ended_at > standing.last_row.started_at]
        if _loads(own) or not standing.is_cleared:
            found.append(_status(state_id, standing, own, told[state_id]))
    return found


def _loads(results: Iterable[_Result]) -> list[LoadResult]:
    return [each for each in results if isinstance(each, LoadResult)]


def _status(
    state_id: str, standing: Standing, results: Sequence[_Result], told: set[str]
) -> Status:
    """`results` are oldest first. `told` are the runs that have a result, and need no row."""
    loads = _loads(results)
    errors = _open_errors(loads)
    failed_runs = {load.origin.run_id for load, _ in errors}
    problems = [_with_log(finding, load.origin.run_id) for load, finding in errors]
    last_run = _from_results(loads, failed_runs)

    row = standing.live_run or standing.last_run
    if row and standing.live_run:
        last_run = LastRun(str(row.run_id), "running", row.started_at)
    elif row and str(row.run_id) not in told and not (last_run and last_run.time > row.started_at):
        last_run = _from_row(row)
        problems = [] if last_run.outcome == "succeeded" else [_unexplained(row)]

    success = standing.last_success
    if success and (str(success.run_id) in told or success.outcome is not RunState.SUCCESS):
        success = None
    differences = _open_differences(results)
    return Status(
        state_id,
        last_run,
        last_success=_last_success(loads, failed_runs, success),
        oldest_bookmark=_oldest_bookmark(standing.state or {}, loads),
        verified=_verified(results, [*problems, *differences]),
        problems=_distinct([*problems, *_open_drift(results), *differences]),
    )


def _last_success(
    loads: Sequence[LoadResult], failed_runs: set[str], row: Run | None
) -> dt.datetime | None:
    """Our own `row` may be of a one-off or of one shard, so a result is trusted first."""
    good = [load.origin for load in loads if not load.errors]
    times = [origin.ended_at for origin in good if origin.run_id not in failed_runs]
    if row and row.ended_at and not (times and row.notes):
        times.append(row.ended_at)
    return max(times, default=None)


def _from_results(loads: Sequence[LoadResult], failed_runs: set[str]) -> LastRun | None:
    """Each shard that is a step of its own has a result, and so may each of its tries."""
    if not loads:
        return None
    origin = loads[-1].origin
    own = [load for load in loads if load.origin.run_id == origin.run_id]
    rows = {name: each.rows or 0 for load in own for name, each in _streams(load).items()}
    outcome: Outcome = "failed" if origin.run_id in failed_runs else "succeeded"
    return LastRun(origin.run_id, outcome, origin.ended_at, sum(rows.values()) if rows else None)


def _from_row(row: Run) -> LastRun:
    outcome: Outcome = "succeeded" if row.outcome is RunState.SUCCESS else "failed"
    rows = row.details.get("rows")
    total = sum(count or 0 for count in rows.values()) if rows else None
    return LastRun(str(row.run_id), outcome, row.ended_at or row.started_at, total)


def _unexplained(row: Run) -> Finding:
    what = "failed" if row.outcome is RunState.FAIL else "was killed"
    finding = Finding("run-unfinished", f"Its last run {what}, and stored no reason.")
    return _with_log(finding, str(row.run_id))


def _with_log(finding: Finding, run_id: str) -> Finding:
    """The same, with a remedy if it had none."""
    remedy = f"Read `meltano-dagster logs show {run_id}`, and run it again."
    return Finding(finding.code, finding.message, finding.remedy or remedy, finding.streams)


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


def _open_errors(loads: Sequence[LoadResult]) -> list[tuple[LoadResult, Finding]]:
    """The errors of each stream's last load. A run of other streams settles nothing."""
    errors = []
    for number, load in enumerate(loads, 1):
        later = loads[number:]
        if any(each.subset == load.subset and each.shard == load.shard for each in later):
            continue
        other_runs = [each for each in later if each.origin.run_id != load.origin.run_id]
        for finding in load.errors:
            if not _is_superseded(finding.streams or load.subset or _streams(load), other_runs):
                errors.append((load, finding))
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


def _distinct(findings: Iterable[Finding]) -> list[Finding]:
    """Each shard may have met the same."""
    return list(dict.fromkeys(findings))
