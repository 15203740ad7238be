"""The stage that ties a transfer to its state."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from msgspec import Struct
from msgspec.structs import replace

from meltano_dagster.errors import Problem
from meltano_dagster.load.guards.limits import limits_of
from meltano_dagster.load.resume.served_streams import streams_after
from meltano_dagster.load.resume.start import Start
from meltano_dagster.load.stored.memory import LoadMemory, remember
from meltano_dagster.load.transfer.stages import Stage
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.singer.block import Block
from meltano_dagster.storage.session import StateSession


class Saving(Stage, Struct):
    """It stores what must be known before the loader gets a row, and stops if no state is saved."""

    context: RunContext
    start: Start
    session: StateSession
    _has_sent: bool = False

    def passed(self, block: Block) -> Iterable[Block]:
        if not self._has_sent:
            self._has_sent = True
            self._before_sending()
        return [block]

    def tick(self) -> None:
        self.session.raise_if_failed()

    def _before_sending(self) -> None:
        context, start = self.context, self.start
        plan, policy = start.plan, start.policy
        self.session.before_sending()
        others = policy.forgotten_too()
        if others and (plan.request.resync or policy.full_refresh):
            context.warn(_refresh_spreads(others))
        limits = limits_of(plan.pipeline, start.part) if plan.has_own_settings else {}

        def remembered(memory: LoadMemory) -> LoadMemory:
            streams = streams_after(plan, start.resumption.history, policy, memory.streams)
            merged = (memory.limits | limits).items()
            kept = {name: each for name, each in merged if each.filters or each.loader}
            return replace(memory, streams=streams, limits=kept)

        if plan.saves_state:
            remember(context.workspace.storage.ledger, plan.state_id, remembered)


def _refresh_spreads(others: Collection[str]) -> Problem:
    return Problem(
        "This refresh forgets a position that its streams may resume from, so these are read from "
        f"the start too, by the next run that has them: {', '.join(sorted(others))}.",
        "If no stream resumes from another's bookmark, annotate the extractor with "
        "`independent_streams: true`.",
        code="refresh-spreads",
    )
