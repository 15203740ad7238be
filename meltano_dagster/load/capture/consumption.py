"""A slot of which the tap cannot be given a copy, so that what it reads there may be gone.

From its first change until all are in the tables, the load's memory says that it is consumed.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

from msgspec.structs import replace

from meltano_dagster.load.plan.plan import LoadPlan, Part
from meltano_dagster.load.stored.memory import remember
from meltano_dagster.load.transfer.account import Account
from meltano_dagster.load.transfer.stages import Stage
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.singer.block import Block
from meltano_dagster.singer.exact_json import parse_json


class Consumption(Stage):
    """A stage that notes whether a tap has read changes of some streams."""

    def __init__(
        self, context: RunContext, plan: LoadPlan, part: Part, streams: Sequence[str]
    ) -> None:
        @cache
        def is_from_slot(name: str) -> bool:
            routes = part.routes.sent_under(name)
            return not routes or any(route.id in streams for route in routes)

        self._context, self._plan, self._is_from_slot = context, plan, is_from_slot
        self.has_records = False
        self._state: Any = None
        self._state_before_records: Any = None

    def passed(self, block: Block) -> Iterable[Block]:
        for message in block.messages:
            if message.kind == "STATE":
                self._state = parse_json(bytes(message.value))
            elif message.kind in ("RECORD", "BATCH") and self._is_from_slot(message.stream):
                self._state_before_records = self._state
                if not self.has_records:
                    self.has_records = True
                    note_consumed(self._context, self._plan, is_consumed=True)
        return [block]

    def is_confirmed(self, account: Account) -> bool:
        """Whether there were changes, and the loader confirmed a new state that followed them."""
        ends_with_state = bool(self._state != self._state_before_records)
        return self.has_records and ends_with_state and account.is_confirmed


def note_consumed(context: RunContext, plan: LoadPlan, *, is_consumed: bool) -> None:
    ledger = context.workspace.storage.ledger
    remember(ledger, plan.state_id, lambda memory: replace(memory, is_slot_consumed=is_consumed))
