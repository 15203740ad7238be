"""Watching Singer messages go by, without decoding the records."""

from __future__ import annotations

import json
import re
from collections import Counter
from operator import itemgetter
from typing import Any

from meltano_dagster.singer.state import parse_json

# Nearly every tap starts a record with its type and stream, as the SDK and singer-python do.
# Any other line is matched whole and parsed, so counts are exact whatever a tap writes.
_RECORD_HEAD = rb'\{ ?"type": ?"RECORD", ?"stream": ?("[^"\\\n]*"),'
_LINES = re.compile(rb"(?:" + _RECORD_HEAD + rb".*|(.*))\n")
_FIRST_HEAD = re.compile(_RECORD_HEAD)
# `int` refuses thousands of digits, and no number matters here.
_LENIENT = json.JSONDecoder(strict=False, parse_int=len, parse_float=len)
_LOG_KEYS = frozenset({"event", "level", "levelname", "message", "msg", "severity"})


class Tally:
    """Counts the records of each stream, and keeps the newest schemas and state."""

    def __init__(self) -> None:
        self.rows: Counter[str] = Counter()
        self.schemas: dict[str, Any] = {}
        self.batched: set[str] = set()
        """Streams that were sent as files, whose rows cannot be counted here."""
        self._last_state: bytes | None = None
        self._state_keys: set[str] = set()

    @property
    def streams(self) -> dict[str, None]:
        """The streams seen so far, as an ordered set."""
        return dict.fromkeys([*self.schemas, *self.rows, *self.batched])

    def observe(self, block: bytes) -> None:
        """Take in whole lines, the last of which ends with a newline."""
        if head := _FIRST_HEAD.match(block):
            records = block.count(b"\n" + head[0]) + 1
            if records == block.count(b"\n"):
                self.rows[_name(head[1])] += records
                return
        lines = _LINES.findall(block)
        for stream, records in Counter(map(itemgetter(0), lines)).items():
            if stream:
                self.rows[_name(stream)] += records
        for other in filter(None, map(itemgetter(1), lines)):
            self._parse(other)

    def ends_with(self, state: dict[str, Any] | None) -> bool:
        """Whether no state was seen, or this is the last one."""
        try:
            return not self._last_state or parse_json(self._last_state)["value"] in ({}, state)
        except ValueError:
            return False

    def confirmed_state(self, line: bytes) -> dict[str, Any] | None:
        """The state that a line of the loader's output confirms, or None for a log line."""
        try:
            value = parse_json(line)
        except ValueError:
            return None
        if isinstance(value, dict) and value.get("type") == "STATE":
            value = value.get("value")
        if not (value and isinstance(value, dict)):
            return None
        # A line of a JSON log may share a key, such as `timestamp`, with the tap's state.
        foreign = value.keys() - self._state_keys
        is_reworked = isinstance(value.get("bookmarks"), dict) and not foreign & _LOG_KEYS
        return value if is_reworked or not foreign else None

    def _parse(self, line: bytes) -> None:
        try:
            message = _LENIENT.decode(line.decode(errors="replace"))
        except (ValueError, RecursionError):
            return  # The loader decides what to make of it.
        if not isinstance(message, dict):
            return
        kind, stream = message.get("type"), message.get("stream")
        if kind == "STATE" and isinstance(message.get("value"), dict):
            self._last_state = line
            self._state_keys.update(message["value"])
        elif not isinstance(stream, str):
            return
        elif kind == "RECORD":
            self.rows[stream] += 1
        elif kind == "SCHEMA":
            self.schemas[stream] = message.get("schema")
        elif kind == "BATCH":
            self.batched.add(stream)


def _name(quoted: bytes) -> str:
    return quoted[1:-1].decode(errors="replace")
