"""The tally of the Singer messages that pass, taken without decoding the records."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from operator import itemgetter
from typing import Any

from meltano_dagster.singer.exact_json import dump_json, parse_json

# Nearly every tap starts a record with its type and stream, as the SDK and singer-python do.
# Any other line is matched whole and parsed, so counts are exact whatever a tap writes.
_RECORD_PREFIX = rb'\{ ?"type": ?"RECORD", ?"stream": ?"[^"\\\n]*",'
_LINES = re.compile(rb"(?:(" + _RECORD_PREFIX + rb").*|(.*))\n")
_FIRST_PREFIX = re.compile(_RECORD_PREFIX)
# This finds what a line is. Its numbers are wrong, since `int` refuses thousands of digits.
_LENIENT = json.JSONDecoder(strict=False, parse_int=len, parse_float=len)
_MOST_PREFIXES = 6
_LOG_KEYS = frozenset({"event", "level", "levelname", "message", "msg", "severity"})


class Tally:
    """Counts the records of each stream, and keeps the newest schemas and state."""

    def __init__(self) -> None:
        self.rows: Counter[str] = Counter()
        self.schemas: dict[str, Any] = {}
        self.batched: set[str] = set()
        """Streams that were sent as files, whose rows cannot be counted here."""
        self._prefixes: list[bytes] = []
        """How the records of the last block began, if it held nothing else."""
        self._last_state: bytes | None = None
        self._state_keys: set[str] = set()

    @property
    def streams(self) -> dict[str, None]:
        """The streams seen so far, as an ordered set."""
        return dict.fromkeys([*self.schemas, *self.rows, *self.batched])

    def observe(self, block: bytes) -> None:
        """Take in whole lines, the last of which ends with a newline."""
        if self._is_counted_by_prefixes(block):
            return
        lines = _LINES.findall(block)
        counts = Counter(map(itemgetter(0), lines))
        has_others = counts.pop(b"", 0) > 0
        self._add(counts)
        self._prefixes = [] if has_others or len(counts) > _MOST_PREFIXES else list(counts)
        for other in filter(None, map(itemgetter(1), lines)):
            self._parse(other)

    def ends_with(self, state: dict[str, Any] | None) -> bool:
        """Whether no state was seen, or this is the last one, even if a loader rounded it."""
        try:
            rounded = json.loads(dump_json(state))
            return not self._last_state or json.loads(self._last_state)["value"] in ({}, rounded)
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

    def _is_counted_by_prefixes(self, block: bytes) -> bool:
        """Searching for each prefix is far quicker than splitting, if no line has any other."""
        if not (first := _FIRST_PREFIX.match(block)):
            return False
        prefixes = self._prefixes if first[0] in self._prefixes else [first[0]]
        counts = {prefix: block.count(b"\n" + prefix) + (prefix == first[0]) for prefix in prefixes}
        # For a single byte, this is three times as quick as `count`.
        if sum(counts.values()) != len(block) - len(block.replace(b"\n", b"")):
            return False
        self._prefixes = [prefix for prefix in prefixes if counts[prefix]]
        self._add({prefix: counts[prefix] for prefix in self._prefixes})
        return True

    def _add(self, counts: Mapping[bytes, int]) -> None:
        for prefix, records in counts.items():
            self.rows[prefix.split(b'"')[-2].decode(errors="replace")] += records

    def _parse(self, line: bytes) -> None:
        try:
            message = _LENIENT.decode(line.decode(errors="replace"))
        except (ValueError, RecursionError):
            return  # The loader decides what to make of it.
        if not isinstance(message, dict):
            return
        # The specification lets a type be written in any case, and a state be any JSON value.
        kind, stream = str(message.get("type")).upper(), message.get("stream")
        if kind == "STATE" and (value := message.get("value")) is not None:
            self._last_state = line
            self._state_keys.update(value if isinstance(value, dict) else ())
        elif not isinstance(stream, str):
            return
        elif kind == "RECORD":
            self.rows[stream] += 1
        elif kind == "SCHEMA":
            with suppress(ValueError):  # A loader could not read it either.
                message = parse_json(line.decode(errors="replace"))
            self.schemas[stream] = message.get("schema")
        elif kind == "BATCH":
            self.batched.add(stream)
