"""The pace of a load: what the last one took, what to expect of this one, and what slows it."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from meltano_dagster.errors import StorageError
from meltano_dagster.runtime.events import StreamResult, Timing
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.storage.ledger import Record, Topic

PACE = Topic("pace", 1, Record)
"""By stream: its last `seconds`, and its last `whole_rows` and `resumed_rows`."""

LONG_RUN_SECONDS = 30
_BOTTLENECK_SHARE = 0.7


def last_pace(workspace: Workspace, key: str | None) -> dict[str, dict[str, Any]]:
    """The last pace of each stream. It only informs estimates, so a fault counts as none."""
    with suppress(StorageError):
        return workspace.storage.ledger.entries(PACE, key)
    return {}


def last_seconds(workspace: Workspace, key: str | None) -> dict[str, float]:
    """How long each stream took when it was last loaded."""
    return {name: float(each["seconds"]) for name, each in last_pace(workspace, key).items()}


def rows_field(*, is_whole: bool) -> str:
    """The field for a stream's rows. One that resumes sends far fewer than one read whole."""
    return "whole_rows" if is_whole else "resumed_rows"


def remember_pace(
    workspace: Workspace, key: str, results: Iterable[tuple[StreamResult, bool]]
) -> None:
    """Keep each result, with whether its stream was read whole, beside those of other streams."""

    def updated(record: Record | None) -> Record:
        streams = dict(record or {})
        for result, is_whole in results:
            streams[result.name] = {
                **streams.get(result.name, {}),
                "seconds": round(result.seconds or 0.0, 1),
                rows_field(is_whole=is_whole): result.rows,
            }
        return streams

    with suppress(StorageError):  # The rows have landed, and the next run can do without this.
        workspace.storage.ledger.update(PACE, key, updated)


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
