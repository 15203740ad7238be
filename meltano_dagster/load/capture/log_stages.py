"""The stages that follow a tap's way through a replication slot."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from msgspec import Struct, field

from meltano_dagster.load.capture.completion import is_change
from meltano_dagster.load.transfer.stages import Stage
from meltano_dagster.singer.block import Block
from meltano_dagster.singer.exact_json import dump_json, parse_json
from meltano_dagster.singer.state import BOOKMARKS, State, bookmarks_in

_POSITION = "replication_key_value"


def positions_in(state: State, streams: Collection[str]) -> dict[str, int]:
    """The bookmarks that are tap-postgres's positions in the log, and not another method's."""
    marks = {name: bookmarks_in(state).get(name) or {} for name in streams}
    return {
        name: mark[_POSITION]
        for name, mark in marks.items()
        if mark.get("replication_key") in (None, "_sdc_lsn") and type(mark.get(_POSITION)) is int
    }


def with_positions(state: State, positions: Mapping[str, int | None]) -> State:
    """The state with these streams at these positions, or for None with no bookmark."""
    marks = dict(bookmarks_in(state))
    for name, position in positions.items():
        mark = marks.pop(name, {})
        if position is not None:
            marks[name] = {**mark, _POSITION: position}
    return {**state, BOOKMARKS: marks} if marks or BOOKMARKS in state else state


class LogProgress(Stage, Struct):
    """A stage that notes how far tap-postgres has read, and keeps its bookmarks from going back.

    The tap starts from earlier ones than are stored. Saved, they would put the slot ahead.
    """

    streams: Collection[str]
    stored: Mapping[str, int]
    reached: dict[str, int] = field(default_factory=dict)
    has_changes: bool = False

    def passed(self, block: Block) -> Iterable[Block]:
        states = {}
        for number, message in enumerate(block.messages):
            if message.kind == "STATE":
                states[number] = self._state_line(parse_json(bytes(message.value)))
            elif message.record and not self.has_changes:
                self.has_changes = is_change(message.record)
        if not states:
            return [block]
        return [Block(b"".join(states.get(n, line) for n, line in enumerate(block.lines)))]

    def _state_line(self, state: State) -> bytes:
        self.reached = positions_in(state, self.streams)
        behind = {name: at for name, at in self.stored.items() if self.reached.get(name, 0) < at}
        return f"{dump_json({'type': 'STATE', 'value': with_positions(state, behind)})}\n".encode()


class Consumption(Stage, Struct):
    """A stage that notes whether a tap has read changes out of a slot that we cannot protect."""

    is_from_slot: Callable[[str], bool]
    """By the name under which a stream is sent."""
    on_first: Callable[[], None]
    has_records: bool = False
    _state: Any = None
    _state_before_records: Any = None

    def passed(self, block: Block) -> Iterable[Block]:
        for message in block.messages:
            if message.kind == "STATE":
                self._state = parse_json(bytes(message.value))
            elif message.kind in ("RECORD", "BATCH") and self.is_from_slot(message.stream):
                self._state_before_records = self._state
                if not self.has_records:
                    self.has_records = True
                    self.on_first()
        return [block]

    @property
    def ends_with_state(self) -> bool:
        """Whether a new state followed the last of them, so that confirming it confirms all."""
        return bool(self._state != self._state_before_records)
