"""One value that a loader was sent, set against the one in its table, by what they mean.

They are *equal*, or the stored one is *altered* in a way that the loader is known for, or they are
*different*. Whatever cannot be read as a value of the column's type is *unknown*, and no alarm.
"""

from __future__ import annotations

import datetime as dt
import json
import re
import struct
import uuid
from collections.abc import Iterable, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import compress, count
from operator import ne
from typing import Any, NamedTuple

from .keys import AS_IN_JSON, UTC, UUID, Column, is_older, parse_moment

EQUAL, DIFFERENT, UNKNOWN = "equal", "different", "unknown"
# Any other verdict is a kind of alteration. Each completes "The column has ...".
ROUNDED = "values rounded to its type"
EMPTIED = "NULL for empty text"
NOT_FINITE = "NULL for numbers that are not finite"
MOVED = "times moved to the session's time zone"
OFFSET_DROPPED = "times without their offsets"
ESCAPED = "other text for control characters"

parse_json = json.JSONDecoder(parse_float=Decimal, strict=False).decode

_UNREADABLE = (ValueError, TypeError, LookupError, ArithmeticError, RecursionError)
_BOOLEANS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}
_BEYOND_MICROSECONDS = re.compile(r"[.,]\d{6}(\d*[1-9])")
_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:")
_EPOCH = dt.datetime(1970, 1, 1)  # noqa: DTZ001
_EPOCH_IN_UTC = _EPOCH.replace(tzinfo=UTC)
_NO_TIME, _DAY = dt.timedelta(0), dt.timedelta(days=1)


class Habits(NamedTuple):
    """What a loader and its database are known to do to values."""

    zone: dt.tzinfo | None = None
    """The session's zone, if times may be moved to it."""
    is_lossy: bool = False
    """Whether numbers pass through floats, and text through CSV."""
    is_untyped: bool = False
    """Whether a column keeps a value of any type, and any fraction as a float, as in SQLite."""
    is_tested: bool = True
    has_floats: bool = False
    """Whether fractions pass through floats, whatever becomes of text."""


class Judge:
    """The judge of one column's values. This one is for a column of booleans."""

    def __init__(self, column: Column, habits: Habits) -> None:
        self.column = column
        self._habits = habits

    def suspects(self, sent: Sequence[Any], stored: Sequence[Any]) -> Iterable[int]:
        """The places of the values that are not plainly equal. Only those need a `verdict`."""
        return _unequal(sent, stored)

    def verdict(self, sent: Any, stored: Any) -> str:
        try:
            if sent is None or stored is None:
                return self._with_null(sent, stored)
            if self._meaning(sent) == self._meaning(stored):
                return EQUAL
            return self._explained(sent, stored)
        except _UNREADABLE:
            return UNKNOWN

    def outline(self, value: Any, zone: dt.tzinfo | None) -> Any:
        """What is left of a value after any alteration, to match rows that have no key.

        `zone` is the one that a time is moved to. This raises `ValueError` if there is no telling.
        """
        try:
            return None if value in (None, "") else self._outline(value, zone)
        except _UNREADABLE as error:
            raise ValueError(self.column.name) from error

    def _meaning(self, value: Any) -> Any:
        return _BOOLEANS[str(value).lower()]

    def _outline(self, value: Any, zone: dt.tzinfo | None) -> Any:
        return self._meaning(value)

    def _explained(self, sent: Any, stored: Any) -> str:
        """The verdict on two values that do not plainly mean the same."""
        return DIFFERENT

    def _with_null(self, sent: Any, stored: Any) -> str:
        if sent is stored:
            return EQUAL
        if sent == "" and self._habits.is_lossy:
            return EMPTIED
        if isinstance(sent, float):  # Only NaN and the infinities are parsed as floats.
            return NOT_FINITE
        if sent is not None:
            self._meaning(sent)  # A loader may store NULL for what it cannot read.
        return DIFFERENT


class _Uuids(Judge):
    def _meaning(self, value: Any) -> Any:
        return uuid.UUID(str(value))


class _Numbers(Judge):
    def suspects(self, sent: Sequence[Any], stored: Sequence[Any]) -> Iterable[int]:
        if self.column.is_plain and self.column.kind == "decimal":
            return _unequal(sent, stored)
        return _unequal(map(str, sent), map(str, stored))

    def _meaning(self, value: Any) -> Any:
        return Decimal(repr(value) if isinstance(value, float) else value)

    def _outline(self, value: Any, zone: dt.tzinfo | None) -> Any:
        number, digits = self._meaning(value), self.column.digits
        if not number.is_finite():
            return None
        if self._is_single or (digits is not None and number != round(number, digits)):
            raise ValueError("it may be rounded either way")
        return float(number) + 0.0  # Without the sign of a zero.

    def _explained(self, sent: Any, stored: Any) -> str:
        mine, theirs = self._meaning(sent), self._meaning(stored)
        if not (mine.is_finite() and theirs.is_finite()):
            return EQUAL if mine.is_nan() and theirs.is_nan() else DIFFERENT
        if self._is_single and _single(mine) == _single(theirs):
            return EQUAL if mine == Decimal(f"{theirs:.7g}") else ROUNDED
        habits, digits = self._habits, self.column.digits
        has_point = not isinstance(sent, int)  # No loader reads an integer as a float.
        may_be_float = has_point and (habits.is_lossy or habits.is_untyped or habits.has_floats)
        if (self.column.kind == "float" or may_be_float) and float(mine) == float(theirs):
            return ROUNDED
        if digits is None and not habits.is_tested:
            digits = -theirs.as_tuple().exponent  # The type's name may lack them.
        is_rounded = digits is not None and abs(mine - theirs) < Decimal(10) ** -digits
        return ROUNDED if is_rounded else DIFFERENT

    @property
    def _is_single(self) -> bool:
        is_named_so = self.column.type.lower() in ("real", "float", "float4")
        return is_named_so and not self._habits.is_untyped


class _Times(Judge):
    """Timestamps, dates and times of day. One with no offset is in UTC."""

    def suspects(self, sent: Sequence[Any], stored: Sequence[Any]) -> Iterable[int]:
        parse = dt.datetime.fromisoformat
        with suppress(*_UNREADABLE):
            mine = [text and parse(text) for text in sent]
            has_offset = getattr(next(filter(None, mine), None), "tzinfo", None)
            utc = "+00:00" if has_offset and self.column.kind == "timestamp" else ""
            if not _BEYOND_MICROSECONDS.search(" ".join(filter(None, sent))):
                return _unequal(mine, [text and parse(text + utc) for text in stored])
        return _unequal(sent, stored)

    def _meaning(self, value: Any) -> Any:
        text = str(value)
        beyond = _BEYOND_MICROSECONDS.search(text)
        return _since_epoch(self._moment(text)), beyond and beyond[1]

    def _outline(self, value: Any, zone: dt.tzinfo | None) -> Any:
        since, beyond = self._meaning(value)
        moment = self._moment(str(value))
        loses_offset = self.column.kind in ("date", "time") and moment.utcoffset()
        if beyond or since % self._step or loses_offset or not self._habits.is_tested:
            raise ValueError("it may be rounded either way")
        return since + self._shift(moment, zone)

    def _explained(self, sent: Any, stored: Any) -> str:
        (mine, beyond), (theirs, _) = self._meaning(sent), self._meaning(stored)
        moment, step = self._moment(str(sent)), self._step
        for verdict, zone in ((ROUNDED, UTC), (MOVED, self._habits.zone), (OFFSET_DROPPED, None)):
            if verdict == MOVED and zone is None:
                continue
            exact = mine + self._shift(moment, zone)
            ways = [exact - exact % step]
            if (beyond or exact % step) and self.column.kind != "date":
                ways.append(ways[0] + step)
            if theirs in ways:
                return verdict
        return DIFFERENT if self._habits.is_tested else UNKNOWN

    def _shift(self, moment: dt.datetime, zone: dt.tzinfo | None) -> dt.timedelta:
        """How much later the column shows a time, if it is moved to a zone or left on its clock."""
        if self.column.kind == "instant":
            is_read_there = zone is not None and moment.tzinfo is None
            return -(moment.replace(tzinfo=zone).utcoffset() or _NO_TIME) * is_read_there
        if zone is None or (self.column.kind != "timestamp" and zone is not UTC):
            return moment.utcoffset() or _NO_TIME
        if zone is UTC:
            return _NO_TIME
        aware = moment if moment.tzinfo else moment.replace(tzinfo=UTC)
        return aware.astimezone(zone).utcoffset() or _NO_TIME

    def _moment(self, text: str) -> dt.datetime:
        if self.column.kind == "time":
            text = f"2000-01-01T{text}"
        try:
            return dt.datetime.fromisoformat(text)
        except ValueError:  # Before Python 3.11 it takes few forms.
            return parse_moment(text)

    @property
    def _step(self) -> dt.timedelta:
        if self.column.kind == "date":
            return _DAY
        digits = 6 if self.column.digits is None else min(self.column.digits, 6)
        return dt.timedelta(microseconds=10 ** (6 - digits))


class _Texts(Judge):
    """Text, in which a loader also keeps a value that it has no better type for."""

    def _meaning(self, value: Any) -> Any:
        return value.rstrip(" ") if self.column.is_padded and isinstance(value, str) else value

    def _outline(self, value: Any, zone: dt.tzinfo | None) -> Any:
        if not isinstance(value, str) or self._parsed_as(value):
            raise ValueError("it may be spelt in several ways")
        return self._meaning(value).replace("\ufffd", "\0").translate(AS_IN_JSON)

    def _explained(self, sent: Any, stored: Any) -> str:
        if isinstance(sent, (dict, list)):
            # Where that is no JSON, it may be as Python prints it.
            return _Documents(Column.of("", "json"), self._habits).verdict(sent, stored)
        if not isinstance(sent, str):
            return self._as("boolean" if isinstance(sent, bool) else "numeric", sent, stored)
        if stored == sent.replace("\0", "\ufffd"):
            return ESCAPED
        if self._habits.is_lossy and stored == sent.translate(AS_IN_JSON):
            return ESCAPED
        type_name = self._parsed_as(sent)
        return self._as(type_name, sent, stored) if type_name else DIFFERENT

    def _parsed_as(self, text: str) -> str | None:
        """The type as which the Singer SDK may read some text, even for a column of text."""
        if self._habits.is_untyped and UUID.fullmatch(text):
            return "uuid"
        is_parsed = not (self._habits.is_lossy and self._habits.is_tested)
        return "timestamp" if is_parsed and _TIMESTAMP.match(text) else None

    def _as(self, type_name: str, sent: Any, stored: Any) -> str:
        judge = judge_of(Column.of("", type_name), self._habits)
        verdict = judge.verdict(sent, stored) if judge else UNKNOWN
        return DIFFERENT if verdict == UNKNOWN else verdict


class _Documents(Judge):
    """JSON, whose objects have no order, and arrays. The table gives either as JSON text."""

    def verdict(self, sent: Any, stored: Any) -> str:
        try:
            theirs = parse_json(stored) if isinstance(stored, str) else stored
            verdict = self._nested(sent, theirs)
            if verdict == DIFFERENT and isinstance(sent, str) != isinstance(theirs, str):
                # A loader may take text for JSON, or write a document as text.
                both = (parse_json(v) if isinstance(v, str) else v for v in (sent, theirs))
                return self._nested(*both)
            return verdict
        except _UNREADABLE:
            return UNKNOWN if self._habits.is_untyped or not self._habits.is_tested else DIFFERENT

    def _outline(self, value: Any, zone: dt.tzinfo | None) -> Any:
        raise ValueError("it may be spelt in several ways")

    def _nested(self, sent: Any, stored: Any) -> str:
        if isinstance(sent, dict):
            if not isinstance(stored, dict) or sent.keys() != stored.keys():
                return DIFFERENT
            return _worst([self._nested(value, stored[name]) for name, value in sent.items()])
        if isinstance(sent, list):
            if not isinstance(stored, list) or len(sent) != len(stored):
                return DIFFERENT
            return _worst(list(map(self._nested, sent, stored)))
        if type(sent) is type(stored) and sent == stored:
            return EQUAL
        if sent is None or stored is None:
            return NOT_FINITE if isinstance(sent, float) else DIFFERENT
        return self._scalar(sent, stored)

    def _scalar(self, sent: Any, stored: Any) -> str:
        """The verdict on a value that is not plainly the same, by the type of an array's items."""
        item_type = self.column.type.rstrip("[]")
        if "json" in item_type.lower() or item_type == self.column.type:
            kinds = {type(sent), type(stored)}
            if not (kinds <= {int, float, Decimal} or kinds == {str}):
                return DIFFERENT
            item_type = "text" if kinds == {str} else "numeric"
        judge = judge_of(Column.of("", item_type), self._habits)
        return judge.verdict(sent, stored) if judge else UNKNOWN


class Recency(Judge):
    """A replication key, in which only a row that is older than its record is different."""

    def __init__(self, column: Column, zones: Sequence[dt.tzinfo | None]) -> None:
        super().__init__(column, Habits())
        self._zones = zones

    def suspects(self, sent: Sequence[Any], stored: Sequence[Any]) -> Iterable[int]:
        return _JUDGES[self.column.kind](self.column, self._habits).suspects(sent, stored)

    def verdict(self, sent: Any, stored: Any) -> str:
        return DIFFERENT if is_older(stored, sent, self._zones) else EQUAL


_JUDGES: dict[str, type[Judge]] = {
    "boolean": Judge,
    "uuid": _Uuids,
    "decimal": _Numbers,
    "float": _Numbers,
    "instant": _Times,
    "timestamp": _Times,
    "date": _Times,
    "time": _Times,
    "text": _Texts,
}


def judge_of(column: Column, habits: Habits) -> Judge | None:
    """None for a type whose values we cannot compare exactly."""
    kind = _Documents if column.is_document else _JUDGES.get(column.kind)
    return kind(column, habits) if kind else None


def is_after(value: Any, bookmark: Any) -> bool:
    """Whether a replication key's value is a number or a time beyond a bookmark."""
    with suppress(*_UNREADABLE):
        return Decimal(str(value)) > Decimal(str(bookmark))
    with suppress(*_UNREADABLE):
        return _since_epoch(parse_moment(value)) > _since_epoch(parse_moment(bookmark))
    return False


def _unequal(these: Iterable[Any], those: Iterable[Any]) -> Iterable[int]:
    return compress(count(), map(ne, these, those))


def _worst(verdicts: list[str]) -> str:
    others = set(verdicts) - {EQUAL}
    return DIFFERENT if DIFFERENT in others else min(others, default=EQUAL)


def _since_epoch(moment: dt.datetime) -> dt.timedelta:
    return moment - (_EPOCH_IN_UTC if moment.tzinfo else _EPOCH)


def _single(number: Decimal) -> bytes:
    return struct.pack("f", number)
