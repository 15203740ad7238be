"""Watching Singer messages go by, without decoding the records."""

from __future__ import annotations

import json
import re
from collections import Counter
from typing import Any

from meltano_dagster.singer.state import parse_json

# Nearly every tap starts a record with its type and stream, as the SDK and singer-python do.
# Any other line is matched whole and parsed, so counts are exact whatever a tap writes.
_RECORD_HEAD = rb'\{ ?"type": ?"RECORD", ?"stream": ?("[^"\\\n]*"),'
_LINES = re.compile(rb"(?:" + _RECORD_HEAD + rb".*|(.*))\n")
_FIRST_HEAD = re.compile(_RECORD_HEAD)


class Tally:
    """Counts the records of each stream, and keeps the newest schemas and state."""

    def __init__(self) -> None:
        self.rows: Counter[str] = Counter()
        self.schemas: dict[str, Any] = {}
        self.batched: set[str] = set()
        """Streams that were sent as files, whose rows cannot be counted here."""
        self.last_state: bytes | None = None
        self.state_keys: set[str] = set()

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
        for (stream, _), records in Counter(line for line in lines if line[0]).items():
            self.rows[_name(stream)] += records
        for _, other in lines:
            if other:
                self._parse(other)

    def confirmed_state(self, line: bytes) -> dict[str, Any] | None:
        """The state that a line of the loader's output confirms, or None for a log line."""
        try:
            value = parse_json(line)
        except (ValueError, RecursionError):
            return None
        if isinstance(value, dict) and value.get("type") == "STATE":
            value = value.get("value")
        # A loader may rework the tap's state, but a line of its JSON log shares no key with one.
        if isinstance(value, dict) and ("bookmarks" in value or self.state_keys & value.keys()):
            return value
        return None

    def _parse(self, line: bytes) -> None:
        try:
            message = json.loads(line.decode(errors="replace"), strict=False)
        except (ValueError, RecursionError):
            return  # The loader decides what to make of it.
        if not isinstance(message, dict):
            return
        kind, stream = message.get("type"), message.get("stream")
        if kind == "STATE" and isinstance(message.get("value"), dict):
            self.last_state = line
            self.state_keys.update(message["value"])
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
