"""Where what a tap sends differs from its catalog: streams under other names, and further ones.

Only a load can find that out, so it is kept in the ledger for `prepare` to read.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field

from meltano_dagster.load.plan.plan import LoadPlan
from meltano_dagster.project.blocks import Pair
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.storage.ledger import Record, Topic

_TOPIC = Topic("sent-streams", 1)


@dataclass(frozen=True)
class SentStreams:
    """What the loads of one pair have shown of its extractor."""

    names: Mapping[str, str] = field(default_factory=dict)
    """By its ID in the catalog, the other name that a stream's messages carry."""
    uncatalogued: list[str] = field(default_factory=list)


def recall_sent_streams(workspace: Workspace, pair: Pair) -> SentStreams:
    return SentStreams(**(workspace.storage.ledger.read(_TOPIC, _key(workspace, pair)) or {}))


def remember_sent_streams(
    workspace: Workspace, plan: LoadPlan, reported: Iterable[str], names: Mapping[str, str]
) -> None:
    """Add what a successful load sent: the IDs that it `reported`, and their other `names`.

    A tap may leave out a stream with nothing new, so only a full refresh of all forgets one.
    """
    request = plan.request
    if not (plan.selection and request.state_key and request.options.save_state) or request.usual:
        return
    catalogued = {stream.id for stream in plan.selection.streams}
    further = set(reported) - catalogued
    is_afresh = request.options.full_refresh and all(
        part.shard is None and plan.selection.is_all(part.streams) for part in plan.parts
    )

    def change(record: Record | None) -> Record | None:
        before = SentStreams() if is_afresh else SentStreams(**(record or {}))
        now = SentStreams({**before.names, **names}, sorted({*before.uncatalogued, *further}))
        return None if now == SentStreams() else asdict(now)

    if names or further or is_afresh:
        workspace.storage.ledger.update(_TOPIC, _key(workspace, request.pair), change)


def _key(workspace: Workspace, pair: Pair) -> str:
    return f"{workspace.environment_name or ''} {pair}"
