"""The states that a loader is sent, and the records that confirming one vouches for."""

from __future__ import annotations

from collections import deque
from typing import Any

import msgspec

from meltano_dagster.singer.exact_json import dump_json
from meltano_dagster.singer.state import State, bookmarks_in

_STATE_BYTES = 4_000_000
_FEWEST_STATES = 16


class SentStates:
    """The last states that the loader was sent, which tell what a confirmed one vouches for."""

    def __init__(self) -> None:
        self._recent: deque[tuple[bytes, int]] = deque()
        self._bytes = 0
        self._earlier = b"{}"
        """The state that was sent before the oldest of the recent ones."""
        self._all_before = 0
        self._own_before: dict[str, int] = {}

    def add(self, state: bytes, position: int) -> None:
        self._recent.append((state, position))
        self._bytes += len(state)
        while self._bytes > _STATE_BYTES and len(self._recent) > _FEWEST_STATES:
            self._forget_oldest()

    def confirm(self, state: State) -> None:
        """Note how far a state that the loader confirmed vouches for each stream.

        A PipelineWise loader confirms a mix of states: each bookmark moves as it flushes.
        """
        confirmed = loosely(dump_json(state).encode())
        wanted = _bookmarks(confirmed)
        earlier = loosely(self._earlier)
        if earlier == confirmed:
            return
        # Where a bookmark was first sent is not known, if that was before the recent states.
        waiting = {name for name, mark in wanted.items() if _bookmarks(earlier).get(name) != mark}
        for text, position in self._recent:
            if (sent := loosely(text)) == confirmed:
                self._all_before = position
                while self._forget_oldest() is not text:
                    pass
                return
            marks = _bookmarks(sent)
            for name in [name for name in waiting if marks.get(name) == wanted[name]]:
                self._own_before[name] = position
                waiting.remove(name)

    def vouched_for(self, stream: str) -> int:
        """The position before which the loader has said that it stored the stream's records."""
        return max(self._all_before, self._own_before.get(stream, 0))

    def _forget_oldest(self) -> bytes:
        self._earlier, _ = self._recent.popleft()
        self._bytes -= len(self._earlier)
        return self._earlier


def loosely(text: bytes) -> Any:
    """JSON with floats for its decimals, as a loader may have read it."""
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return object()


def _bookmarks(state: Any) -> State:
    return bookmarks_in(state) if isinstance(state, dict) else {}
