"""The tally of the Singer messages that pass, taken without decoding the records."""

from __future__ import annotations

import json
import re
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from io import BytesIO
from typing import Any

from msgspec import Struct

from meltano_dagster.singer.exact_json import dump_json, parse_json
from meltano_dagster.singer.state import AIRBYTE, CURRENTLY_SYNCING, State, bookmark_of

# Nearly every tap starts a record with its type and stream, as the SDK and singer-python do.
# Any other line is parsed, so counts are exact whatever a tap writes.
RECORD_PREFIX = re.compile(rb'\{ ?"type": ?"RECORD", ?"stream": ?"([^"\\\n]*)",')
_STATE_PREFIX = re.compile(rb'\{ ?"type": ?"STATE",')
# This finds what a line is. Its numbers are wrong, since `int` refuses thousands of digits.
_LENIENT = json.JSONDecoder(strict=False, parse_int=len, parse_float=len)
_LOG_KEYS = frozenset({"event", "level", "levelname", "message", "msg", "severity"})


class Flow(Struct, eq=False):
    """The records of one stream that have passed."""

    name: str
    rows: int = 0
    bytes: int = 0
    seconds: float = 0.0
    """Its share of the time between blocks."""
    began_at: float = 0.0
    moved_at: float = 0.0
    is_interleaved: bool = False
    """Whether its records went on after those of another stream."""
    rows_when_left: int | None = None
    """Its rows when another stream last began."""
    rows_at_state: int = 0
    """Its rows when the last state was sent."""
    earlier_bookmark: Any = None
    """Its bookmark as it stood before the last of those rows."""


class Tally:
    """The count of each stream's records, with the newest schemas and state."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.rows: Counter[str] = Counter()
        """With the stream that moved last at the end."""
        self.flows: dict[str, Flow] = {}
        self.schemas: dict[str, Any] = {}
        self.new_schemas: list[dict[str, Any]] = []
        """Each SCHEMA message of the last block that differed from the last of its stream."""
        self.batched: set[str] = set()
        """Streams that were sent as files, whose rows cannot be counted here."""
        self._clock = clock
        self._observed_at: float | None = None
        self._width = 0
        """The length of the longest prefix of a record."""
        self._order: list[Flow] = []
        """By their first records."""
        self._current: Flow | None = None
        """That of the last record."""
        self._named: Flow | None = None
        """That of the last record or schema."""
        self._begun_before_state = 0
        self._last_schemas: dict[str, dict[str, Any]] = {}
        self._last_state: Any = None
        self._state_keys: set[str] = set()

    @property
    def streams(self) -> dict[str, None]:
        """The streams seen so far, as an ordered set."""
        return dict.fromkeys([*self.flows, *self.batched])

    def observe(self, block: bytes) -> None:
        """Take in whole lines, the last of which ends with a newline."""
        now = self._clock()
        waited = 0.0 if self._observed_at is None else now - self._observed_at
        self._observed_at, self.new_schemas = now, []
        if self._continues(block, waited, now):
            return
        lines = BytesIO(block)
        rows_before: dict[Flow, int] = {}
        # The wait belongs to what the first line is about, or else to the stream under way.
        self._take([lines.readline()], rows_before)
        waited_for = None if rows_before else self._named
        self._take(lines, rows_before)
        total = sum(flow.rows - before for flow, before in rows_before.items())
        for flow, before in rows_before.items():
            self._note_move(flow, now)
            if not before:
                flow.began_at = now - waited
            if not waited_for:
                flow.seconds += waited * (flow.rows - before) / total
        if waited_for:
            waited_for.seconds += waited

    @property
    def last_state(self) -> State | None:
        return self._last_state if isinstance(self._last_state, dict) else None

    def ends_with(self, state: State | None) -> bool:
        """Whether no state was seen, or this is the last one, even if a loader rounded it."""
        return self._last_state in (None, {}) or _is_same(self._last_state, state)

    def confirmed_state(self, line: bytes) -> State | None:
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

    def landed(self, confirmed: State | None, *, has_flushed: bool) -> list[str]:
        """The streams that a tap which then failed had finished, and that the loader confirmed.

        No message ends a stream. It counts as finished if its records came in one piece and then
        another stream began. Once streams take turns, as a parent does with its children, that
        shows nothing. `has_flushed` says that the loader read all of its input and ended well.
        """
        last, names = self._last_state, []
        # Airbyte's wrapper sends a state while records before it still wait in its queues.
        if confirmed is None or not isinstance(last, dict) or AIRBYTE in last:
            return []
        has_all = has_flushed and self.ends_with(confirmed)
        for flow in self._order:
            if flow.is_interleaved or flow.name == last.get(CURRENTLY_SYNCING):
                break
            ours, theirs = bookmark_of(last, flow.name), bookmark_of(confirmed, flow.name)
            has_its_own = ours != flow.earlier_bookmark and _is_same(ours, theirs)
            if flow.rows == flow.rows_when_left == flow.rows_at_state and (has_all or has_its_own):
                names.append(flow.name)
        return names

    def _continues(self, block: bytes, waited: float, now: float) -> bool:
        """Take in a block at once if it is all records of the stream under way, as most are."""
        first, flow = RECORD_PREFIX.match(block), self._current
        if not (first and flow and first[1].decode(errors="replace") == flow.name):
            return False
        rows = block.count(b"\n" + first[0]) + 1
        # For a single byte, this is three times as quick as `count`.
        if rows != len(block) - len(block.replace(b"\n", b"")):
            return False
        flow.rows += rows
        flow.bytes += len(block)
        flow.seconds += waited
        self._named = flow
        self._note_move(flow, now)
        return True

    def _note_move(self, flow: Flow, now: float) -> None:
        flow.moved_at = now
        self.rows.pop(flow.name, None)
        self.rows[flow.name] = flow.rows

    def _take(self, lines: Iterable[bytes], rows_before: dict[Flow, int]) -> None:
        known: dict[bytes, Flow] = {}
        width, current = self._width, self._current
        for line in lines:
            flow = known.get(line[:width])
            if flow is None:
                self._current = current
                if match := RECORD_PREFIX.match(line):
                    flow = self._flow(match[1].decode(errors="replace"))
                    width = self._width = max(width, match.end())
                    known[line[:width]] = flow
                else:
                    flow = self._parse(line)
                if flow is None:
                    known.clear()  # So that the next record names its stream again.
                    continue
                if not flow.rows:
                    self._order.append(flow)
                    self._leave_current()
                rows_before.setdefault(flow, flow.rows)
                self._named = flow
            if flow is not current:
                flow.is_interleaved, current = flow.rows > 0, flow
            flow.rows += 1
            flow.bytes += len(line)
        self._current = current

    def _flow(self, name: str) -> Flow:
        return self.flows.get(name) or self.flows.setdefault(name, Flow(name))

    def _leave_current(self) -> None:
        if self._current:
            self._current.rows_when_left = self._current.rows

    def _parse(self, line: bytes) -> Flow | None:
        """Take in a line that does not start as records do. If it is one, return its flow."""
        kind, message = parse_message(line)
        stream = message.get("stream")
        if kind == "STATE":
            self._take_state(message.get("value"))
        elif not isinstance(stream, str):
            return None
        elif kind == "RECORD":
            return self._flow(stream)
        elif kind == "SCHEMA":
            if stream not in self.flows:
                self._leave_current()
            self._named, self.schemas[stream] = self._flow(stream), message.get("schema")
            if message != self._last_schemas.get(stream):
                self._last_schemas[stream] = message
                self.new_schemas.append(message)
        elif kind == "BATCH":
            self._named = self._flow(stream)
            self.batched.add(stream)
        return None

    def _take_state(self, value: Any) -> None:
        if value is None:
            return
        earlier = self.last_state or {}
        # The one that was under way at the last state, and those that have begun since.
        for flow in self._order[max(self._begun_before_state - 1, 0) :]:
            if flow.rows != flow.rows_at_state:
                flow.rows_at_state = flow.rows
                flow.earlier_bookmark = bookmark_of(earlier, flow.name)
        self._begun_before_state, self._last_state = len(self._order), value
        self._state_keys.update(value if isinstance(value, dict) else ())


def parse_message(line: bytes) -> tuple[str, dict[str, Any]]:
    """A line's type and content, or nothing if it is no message. A record's numbers are wrong."""
    text = line.decode(errors="replace")
    try:
        message = {"type": "STATE"} if _STATE_PREFIX.match(line) else _LENIENT.decode(text)
    except (ValueError, RecursionError):
        return "", {}  # The loader decides what to make of it.
    if not isinstance(message, dict):
        return "", {}
    # The specification lets a type be written in any case.
    kind = str(message.get("type")).upper()
    if kind in ("STATE", "SCHEMA"):
        with suppress(ValueError):  # A loader could not read it either.
            message = parse_json(text)
    return kind, message


def key_of(properties: Any) -> tuple[str, ...]:
    """The columns that a SCHEMA message's `key_properties` or `bookmark_properties` name."""
    given = [properties] if isinstance(properties, str) else properties
    return tuple(map(str, given)) if isinstance(given, list) else ()


def _is_same(sent: Any, confirmed: Any) -> bool:
    try:
        return bool(
            sent == confirmed or json.loads(dump_json(sent)) == json.loads(dump_json(confirmed))
        )
    except ValueError:
        return False


# Metrics are logged as JSON, as JSON inside a JSON log, or by early SDKs as a Python dict.
_METRIC_FIELD = re.compile(
    r"""["'](metric|value|stream|endpoint)\\?["']: ?(?:(\d{1,12})|\\?["']([^"'\\]*))"""
)


class RequestCount:
    """The HTTP requests that a tap reports in its log, as Singer metrics."""

    def __init__(self) -> None:
        # A tap may time each request, or count them, or do both.
        self._timed: Counter[str] = Counter()
        self._counted: Counter[str] = Counter()

    def observe(self, text: str) -> None:
        if "http_request_" not in text:
            return
        for line in text.split("\n"):
            found = reversed(_METRIC_FIELD.findall(line))  # Tags may repeat a name further on.
            fields = {name: number or word for name, number, word in found}
            stream = fields.get("stream") or fields.get("endpoint", "").strip("/")
            if fields.get("metric") == "http_request_duration":
                self._timed[stream] += 1
            elif fields.get("metric") == "http_request_count":
                value = fields.get("value", "")
                self._counted[stream] += int(value) if value.isdecimal() else 0

    def of(self, names: Collection[str] | None) -> int | None:
        """The requests for a stream with these names, or for all. None if none was logged."""
        reported = self._timed.keys() | self._counted.keys() if names is None else names
        counts = [max(self._timed[name], self._counted[name]) for name in reported]
        return sum(counts) or None
