"""tap-postgres's way through a replication slot.

The slot says what is sent: every transaction that commits after its position. A bookmark says only
that its stream has been copied, and has missed nothing.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence

from msgspec import Struct, field

from meltano_dagster.databases.slots import SlotStatus, slot_status
from meltano_dagster.databases.source import SourceConnection
from meltano_dagster.load.capture.completion import is_change
from meltano_dagster.load.transfer.stages import Stage
from meltano_dagster.singer.block import Block
from meltano_dagster.singer.exact_json import dump_json, parse_json
from meltano_dagster.singer.state import BOOKMARKS, State, bookmarks_in

_POSITION = "replication_key_value"


class SlotReading(Stage, Struct):
    """A stage that notes how far the tap has read, and keeps its bookmarks from going back.

    The tap starts from earlier ones than are stored. Saved, they would put the slot ahead.
    """

    source: SourceConnection
    slot: str
    start: SlotStatus
    catalog_file: str
    streams: Sequence[str]
    resumed: Mapping[str, int]
    """The stored position of each stream that is not copied again."""
    _reached: dict[str, int] = field(default_factory=dict)
    _has_changes: bool = False

    def rewound(self, state: State) -> State:
        """The state with which the tap passes on all that the slot sends it."""
        # The tap drops a change from before its bookmark, even if that was committed after it.
        starts = dict.fromkeys(self.streams) | dict.fromkeys(self.resumed, self.start.restart)
        return _with_positions(state, starts)

    def passed(self, block: Block) -> Iterable[Block]:
        states = {}
        for number, message in enumerate(block.messages):
            if message.kind == "STATE":
                states[number] = self._state_line(parse_json(bytes(message.value)))
            elif message.record and not self._has_changes:
                self._has_changes = is_change(message.record)
        if not states:
            return [block]
        return [Block(b"".join(states.get(n, line) for n, line in enumerate(block.lines)))]

    def advance(self, saved: State) -> bool:
        """Move the slot to where every stream is loaded. False if older changes are left in it."""
        kept, end_of_log = positions_in(saved, self.streams), self.start.end_of_log
        position = min(min(kept.get(s, 0), self._reached.get(s, 0)) for s in self.streams)
        if len(self.resumed) < len(self.streams):
            # The tap has dropped what a transaction wrote before a copy and committed after it.
            position = min(position, end_of_log)
        status = slot_status(self.source, self.slot)
        if status and position > status.confirmed:
            # A tap that hears nothing in its idle time jumps to the end of the log.
            if not self._has_changes and self._holds_changes_before(position):
                return False
            self.source.ask("advance_slot", self.slot, position, seconds=math.inf)
        return position >= end_of_log or not self._holds_changes_before(end_of_log)

    def _state_line(self, state: State) -> bytes:
        self._reached = positions_in(state, self.streams)
        behind = {name: at for name, at in self.resumed.items() if self._reached.get(name, 0) < at}
        return state_message(_with_positions(state, behind))

    def _holds_changes_before(self, position: int) -> bool:
        request = ("has_changes", self.slot, position, self.catalog_file, list(self.resumed))
        return bool(self.resumed and self.source.ask(*request, seconds=math.inf))


def positions_in(state: State, streams: Collection[str]) -> dict[str, int]:
    """The bookmarks that are tap-postgres's positions in the log, and not another method's."""
    marks = {name: bookmarks_in(state).get(name) or {} for name in streams}
    return {
        name: mark[_POSITION]
        for name, mark in marks.items()
        if mark.get("replication_key") in (None, "_sdc_lsn") and type(mark.get(_POSITION)) is int
    }


def state_message(state: State) -> bytes:
    return f"{dump_json({'type': 'STATE', 'value': state})}\n".encode()


def _with_positions(state: State, positions: Mapping[str, int | None]) -> State:
    """The state with these streams at these positions, or for None with no bookmark."""
    marks = dict(bookmarks_in(state))
    for name, position in positions.items():
        mark = marks.pop(name, {})
        if position is not None:
            marks[name] = {**mark, _POSITION: position}
    return {**state, BOOKMARKS: marks} if marks or BOOKMARKS in state else state
