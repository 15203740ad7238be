"""The pace of a load: what the last one took, and what slows this one."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec.structs import replace

from meltano_dagster.destinations.files import files_written
from meltano_dagster.errors import StorageError
from meltano_dagster.load.stored.memory import LoadMemory, Pace, recall, remember
from meltano_dagster.runtime.events import Timing
from meltano_dagster.runtime.workspace import Workspace

if TYPE_CHECKING:  # The plan deals shards by their pace.
    from meltano_dagster.load.plan.plan import LoadPlan, Part
    from meltano_dagster.load.transfer.account import Account

LONG_RUN_SECONDS = 30
_BOTTLENECK_SHARE = 0.7


def last_pace(workspace: Workspace, state_id: str | None) -> dict[str, Pace]:
    """The last pace of each stream. It only informs estimates, so a fault counts as none."""
    with suppress(StorageError):
        return recall(workspace.storage.ledger, state_id).pace
    return {}


def last_seconds(workspace: Workspace, state_id: str | None) -> dict[str, float]:
    """How long each stream took when it was last loaded."""
    return {name: pace.seconds for name, pace in last_pace(workspace, state_id).items()}


def remember_pace(workspace: Workspace, plan: LoadPlan, part: Part, account: Account) -> None:
    """Keep each stream's time and rows. One that resumes sends far fewer than one read whole."""

    def with_pace(memory: LoadMemory) -> LoadMemory:
        paces = dict(memory.pace)
        for route in account.loaded_routes:
            result = account.results[route.id]
            pace = replace(paces.get(route.id, Pace()), seconds=round(result.seconds or 0.0, 1))
            if part.resumes(route.stream):
                paces[route.id] = replace(pace, resumed_rows=result.rows)
            else:
                paces[route.id] = replace(pace, whole_rows=result.rows)
        return replace(memory, pace=paces)

    is_telling = account.sent.rows or account.seconds >= 1
    if is_telling and not plan.one_off and plan.request.window is None:
        with suppress(StorageError):  # The rows have landed, and the next run can do without this.
            remember(workspace.storage.ledger, plan.state_id, with_pace)


def bottleneck_of(workspace: Workspace, plan: LoadPlan, part: Part, account: Account) -> str | None:
    if account.timing is None or account.seconds < LONG_RUN_SECONDS:
        return None
    pair, pipeline = plan.request.pair, plan.pipeline
    has_log = any(route.stream.is_log_based for route in part.routes)
    return bottleneck(
        account.timing,
        str(pair.extractor),
        str(pair.loader),
        stream_seconds=[result.seconds or 0.0 for result in account.results.values()],
        can_shard=pair.extractor.annotations.shards == 1 and plan.takes_catalog and not has_log,
        shares_a_file=bool(files_written(workspace, pipeline.loader, workspace.cwd)),
        can_copy=pipeline.destination.family.could_copy,
    )


def bottleneck(
    timing: Timing,
    extractor: str,
    loader: str,
    *,
    stream_seconds: Iterable[float],
    can_shard: bool,
    shares_a_file: bool,
    can_copy: bool,
) -> str | None:
    """For a long load that mostly waited for one side, a line that names it and what helps."""
    total = timing.extractor_seconds + timing.loader_seconds
    share = max(timing.extractor_seconds, timing.loader_seconds) / total if total else 0.0
    if total < LONG_RUN_SECONDS or share < _BOTTLENECK_SHARE:
        return None
    is_loader = timing.loader_seconds > timing.extractor_seconds
    line = f"The {loader if is_loader else extractor} was the bottleneck, {share:.0%} of the time."
    if is_loader and can_copy:
        return f"{line} Its setting `use_copy: true` loads faster."
    # Shards split streams, and take turns at a loader's one file.
    times = list(stream_seconds)
    is_spread = max(times, default=0.0) < _BOTTLENECK_SHARE * sum(times)
    if can_shard and is_spread and not shares_a_file:
        return f"{line} The extractor's annotation `shards` runs its streams side by side."
    return line
