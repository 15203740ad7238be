"""Matching the keys that a loader was sent with those that a table holds.

A loader turns a JSON value into a value of the column's type, and each does so in its own way. So
a key is looked for in its likeliest spelling, and then in the others that some loader would give.
"""

from __future__ import annotations

import datetime as dt
import itertools
import re
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from decimal import ROUND_FLOOR, ROUND_HALF_UP, Context, Decimal
from operator import itemgetter
from typing import Any

UTC = dt.timezone.utc

# The first pattern that a type's name matches gives its kind. The keys of any other are not read.
_KINDS = (
    ("other", r"\[\]|array|interval|point|json|binary"),
    ("boolean", "^bool|^bit$"),
    ("uuid", "uuid|uniqueidentifier"),
    ("instant", "timestamp.* with time zone|timestamp_?l?tz|datetimeoffset"),
    ("timestamp", "timestamp|datetime"),
    ("date", "date"),
    ("time", r"^time(\(\d\))?( without time zone)?$"),
    ("decimal", "int|numeric|decimal|number"),
    ("float", "double|float|real"),
    ("text", "char|text|string|clob"),
)
_CLOCK = r"(\d\d):(\d\d)(?::(\d\d)(?:[.,](\d+))?)?"
_TIME = re.compile(_CLOCK)
_TIMESTAMP = re.compile(rf"(\d{{4}})-(\d\d)-(\d\d)(?:[Tt ]{_CLOCK} ?([Zz]|[+-]\d\d(?::?\d\d)?)?)?")
_NUMBER = re.compile(r"\s*[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,3})?\s*")
UUID = re.compile(r"[0-9a-fA-F]{8}(-?[0-9a-fA-F]{4}){3}-?[0-9a-fA-F]{12}")
_ESCAPES = {8: r"\b", 9: r"\t", 10: r"\n", 12: r"\f", 13: r"\r"}
AS_IN_JSON = {code: _ESCAPES.get(code, f"\\u{code:04x}") for code in range(32)}
_ROUNDED = ("decimal", "float", "timestamp", "instant", "date")
_EXACT = Context(prec=1000)
_MOST_SPELLINGS = 64
_NO_TIME, _SECOND = dt.timedelta(0), dt.timedelta(seconds=1)


class CannotLookError(Exception):
    """A look that cannot be made. Its text completes "It is not verified, because ..."."""


@dataclass(frozen=True)
class Column:
    """A column of a table, with what its type does to a value."""

    name: str
    type: str
    kind: str
    digits: int | None
    """How many it keeps after the point, if the type says."""
    is_padded: bool

    @classmethod
    def of(cls, name: str, type_name: str) -> Column:
        lower = type_name.lower()
        kind = next((kind for kind, pattern in _KINDS if re.search(pattern, lower)), "other")
        scale = re.search(r"\(\d+, ?(\d+)\)" if kind == "decimal" else r"\((\d)\)", lower)
        digits = int(scale[1]) if scale else 0 if "int" in lower else None
        return cls(name, type_name, kind, digits, bool(re.match(r"n?char(acter)?\(", lower)))

    @property
    def is_document(self) -> bool:
        """Whether it holds JSON or arrays."""
        return bool(re.search(r"\[\]$|^(jsonb?|variant|object|array|super)$", self.type.lower()))

    @property
    def is_plain(self) -> bool:
        """Whether every driver returns its values as text, booleans, floats or integers."""
        is_integer = self.kind == "decimal" and "int" in self.type.lower()
        return is_integer or self.kind in ("text", "boolean", "float")

    def takes_as_they_are(self, values: Sequence[Any]) -> bool:
        """Whether every loader stores these values as it gets them, as it does most keys."""
        types = set(map(type, values))
        if types == {int}:
            return self.kind == "decimal" and max(map(abs, values)) < 2**63
        is_text = types == {str} and self.kind == "text" and not self.is_padded
        return is_text and "\0" not in "".join(values)

    def canonical(self, value: Any) -> str:
        """One text for a value, whether we spelt it or the database returned it."""
        if isinstance(value, str):
            if self.kind == "uuid":
                return value.lower().replace("-", "")
            return value.rstrip(" ") if self.is_padded else value
        if isinstance(value, int):
            return str(int(value))
        if isinstance(value, float):
            value = Decimal(value if value.is_integer() else repr(value))
        if isinstance(value, Decimal):
            return f"{value.normalize(_EXACT):f}" if value else "0"
        if isinstance(value, dt.datetime) and value.tzinfo:
            return str(value.astimezone(UTC))
        return value.hex if isinstance(value, uuid.UUID) else str(value)


_IN_SECONDS = Column.of("", "timestamp(0)")

Key = Sequence[Any]
Lookup = Callable[[Sequence[Key]], Iterable[Key]]
"""Takes keys in the types of the columns, and returns those of the table's rows that match."""


def canonical(columns: Sequence[Column], key: Key) -> str:
    return "\x1f".join(map(Column.canonical, columns, key))


def canonicals(columns: Sequence[Column], keys: Sequence[Key]) -> list[str]:
    """`canonical` for many keys, which is far quicker for the commonest ones."""
    texts = []
    for number, column in enumerate(columns):
        values = list(map(itemgetter(number), keys))
        texts.append(map(str if column.takes_as_they_are(values) else column.canonical, values))
    return list(map("\x1f".join, zip(*texts)))  # noqa: B905


class Speller:
    """The spelling in which a loader would store keys in some columns.

    `zone` is the one that it moves a time to before it drops the offset, or None if it moves none.
    SQLite, which `is_untyped`, keeps any text that is no number as it was given, in any column.
    If it is known how the database rounds, the speller `finds_merged` keys too.
    """

    def __init__(
        self,
        columns: Sequence[Column],
        zone: dt.tzinfo | None,
        is_untyped: bool,
        finds_merged: bool = False,
    ) -> None:
        self.columns = columns
        self.depends_on_zone = False
        self.unreadable = 0
        """How many keys were passed over: one with a null, or with a value of the wrong kind."""
        self.merged = 0
        """How many keys are missing because the columns cannot tell them from another."""
        self._zone = zone
        self._finds_merged = finds_merged and any(each.kind in _ROUNDED for each in columns)
        self._is_untyped = is_untyped

    def find(self, keys: Sequence[Key], lookup: Lookup) -> dict[int, list[Key]]:
        """The rows of each key that has any, in some spelling, by the key's place in `keys`."""
        if not self.columns:  # There is no such table.
            return {}
        likeliest = self.likeliest(keys)
        found = self._found(list(likeliest), list(likeliest.values()), lookup)
        others = [
            (place, spelling)
            for place in likeliest.keys() - found.keys()
            for spelling in self._other_spellings(keys[place])
        ]
        return found | self._found([p for p, _ in others], [s for _, s in others], lookup)

    def likeliest(self, keys: Sequence[Key]) -> dict[int, Key]:
        """The likeliest spelling of each key that can have a row of its own."""
        if all(map(Column.takes_as_they_are, self.columns, zip(*keys))):  # noqa: B905
            return dict(enumerate(keys))
        likeliest: dict[int, Key] = {}
        first_with: dict[Key, Key] = {}
        for place, key in enumerate(keys):
            try:
                spelling = tuple(map(next, map(self._spell, self.columns, key)))
                if self._finds_merged and self._merges(key, first_with.setdefault(spelling, key)):
                    self.merged += 1
                else:
                    likeliest[place] = spelling
            except (ValueError, TypeError, ArithmeticError):
                self.unreadable += 1
        return likeliest

    def _merges(self, key: Key, other: Key) -> bool:
        """Whether two keys with one likeliest spelling differ, and any loader stores them alike."""
        return (
            key is not other
            and list(map(_exact, self.columns, key)) != list(map(_exact, self.columns, other))
            and self._other_spellings(key) == self._other_spellings(other)
        )

    def _other_spellings(self, key: Key) -> list[Key]:
        each = (dict.fromkeys(values) for values in map(self._spell, self.columns, key))
        return list(itertools.islice(itertools.product(*each), 1, _MOST_SPELLINGS))

    def _found(
        self, places: Sequence[int], spellings: Sequence[Key], lookup: Lookup
    ) -> dict[int, list[Key]]:
        rows = list(lookup(spellings)) if spellings else []
        by_text = defaultdict(list)
        for text, row in zip(canonicals(self.columns, rows), rows):  # noqa: B905
            by_text[text].append(row)
        texts = canonicals(self.columns, spellings)
        # A row that nobody asked for shows a collation that takes two texts for the same.
        alike = {_folded(text): by_text[text] for text in by_text.keys() - texts}
        found: dict[int, list[Key]] = {}
        for place, text in zip(places, texts):  # noqa: B905
            if its := by_text.get(text) or (alike and alike.get(_folded(text))):
                found.setdefault(place, its)
        return found

    def _spell(self, column: Column, value: Any) -> Iterator[Any]:
        if value is None or isinstance(value, (dict, list)):
            raise TypeError("it is no key")
        is_text = self._is_untyped and isinstance(value, str) and not _NUMBER.fullmatch(value)
        if column.kind in ("decimal", "float") and not is_text:
            return self._as_number(column, value)
        if column.kind == "boolean":
            return iter([str(value).lower() in ("true", "t", "1")])
        if column.kind == "text" or self._is_untyped:
            return self._as_text(column, value)
        if column.kind == "uuid":
            return iter([str(uuid.UUID(str(value)))])
        if column.kind == "time":
            return iter([moment.time() for moment in _moments(f"2000-01-01T{value}", column)])
        if column.kind == "date":
            return iter([_moments(value, column)[0].date()])
        moments = _moments(value, column)
        # Some releases of the Singer SDK take a time with no offset for one in UTC.
        moments += [each.replace(tzinfo=UTC) for each in moments if not each.tzinfo]
        return iter([self._in_zone(moment, column) for moment in moments])

    def _as_number(self, column: Column, value: Any) -> Iterator[Any]:
        number = Decimal(value)
        whole = int(number)
        # A loader may read a number with a point or an exponent as a float, but never an integer.
        may_be_float = isinstance(value, Decimal)
        if column.kind == "float":
            yield float(number)
        elif self._is_untyped:
            yield whole if whole == number and abs(whole) < 2**63 else float(number)
            if may_be_float:
                yield float(number)
        elif whole == number:
            yield whole
            if may_be_float:
                yield int(Decimal(repr(float(number))))
        else:
            for each in (number, Decimal(repr(float(number)))):
                step = each if column.digits is None else Decimal(10) ** -column.digits
                yield each.quantize(step, ROUND_HALF_UP, _EXACT)

    def _as_text(self, column: Column, value: Any) -> Iterator[str]:
        text = str(value)
        yield text.replace("\0", "\ufffd")
        if isinstance(value, bool):
            yield from (text.lower(), str(int(value)))
        elif isinstance(value, Decimal):
            yield from (repr(float(value)), f"{value:f}")
        elif UUID.fullmatch(text) and self._is_untyped:
            yield from (uuid.UUID(text).hex, str(uuid.UUID(text)))
        elif _TIME.fullmatch(text) and self._is_untyped:
            yield from (f"{text}.000000", text.ljust(15, "0"))
        elif _TIMESTAMP.fullmatch(text):
            yield from self._times_as_text(column, text)
        else:  # PipelineWise writes each value as JSON, and then has it read as CSV.
            yield text.translate(AS_IN_JSON)

    def _times_as_text(self, column: Column, text: str) -> Iterator[str]:
        """The spellings of a time in a column of text. The Singer SDK parses it even for that."""
        try:
            moment = _moments(text, column)[0]
        except ValueError:
            return
        naive = self._in_zone(moment, column).replace(tzinfo=None)
        aware = moment if moment.tzinfo else moment.replace(tzinfo=UTC)
        yield naive.isoformat(" ", "microseconds")
        for each in (aware, naive):
            yield from (each.isoformat(" "), each.isoformat())
        yield re.sub(":00$", "", aware.isoformat(" "))
        if column.kind == "date":
            yield text[:10]

    def _in_zone(self, moment: dt.datetime, column: Column) -> dt.datetime:
        self.depends_on_zone = True
        if column.kind == "instant":
            return moment if moment.tzinfo else moment.replace(tzinfo=self._zone or UTC)
        moved = moment.astimezone(self._zone) if moment.tzinfo and self._zone else moment
        return moved.replace(tzinfo=None)


def is_older(stored: Any, sent: Any, zones: Sequence[dt.tzinfo | None]) -> bool:
    """Whether a row's replication key is null or before the one that was sent, however it is kept.

    Only whole numbers and whole seconds count, so that no rounding does.
    """
    old, new = str(stored), str(sent)
    if _NUMBER.fullmatch(new) and (stored is None or _NUMBER.fullmatch(old)):
        return stored is None or _whole(old) < _whole(new)
    try:
        moment = _moments(new, _IN_SECONDS)[0]
        if stored is None:
            return True
        was = _moments(old, _IN_SECONDS)[0]
        if ":" not in old + new:
            return was < moment
        ways = _as_stored(moment, was.tzinfo, zones)
    except (ValueError, OverflowError):
        return False
    if ":" not in old:
        ways = [each.replace(hour=0, minute=0, second=0) for each in ways]
    return was < max(ways) and not any(was - each in (_NO_TIME, _SECOND) for each in ways)


def _whole(number: str) -> float:
    return float(Decimal(number).to_integral_value(ROUND_FLOOR))


def _as_stored(
    moment: dt.datetime, shown_in: dt.tzinfo | None, zones: Sequence[dt.tzinfo | None]
) -> list[dt.datetime]:
    """Each time that a loader may make of one, in a column with an offset or without."""
    if shown_in:
        assumed = [moment.tzinfo] if moment.tzinfo else [shown_in, *filter(None, zones)]
        return [moment.replace(tzinfo=zone).astimezone(UTC) for zone in assumed]
    moment = moment.replace(tzinfo=moment.tzinfo or UTC)
    return [moment.astimezone(zone or moment.tzinfo).replace(tzinfo=None) for zone in zones]


def parse_moment(text: str) -> dt.datetime:
    """A time, cut to microseconds."""
    return _moments(text, Column.of("", "timestamp"))[0]


def _moments(text: str, column: Column) -> list[dt.datetime]:
    """A time, with the digits that the column lacks cut off, and then with them rounded."""
    if not (parts := _TIMESTAMP.fullmatch(text)):
        raise ValueError("it is no time")
    *fields, fraction, offset = parts.groups("")
    year, month, day, hour, minute, second = (int(field or 0) for field in fields)
    zone = None
    if offset:
        digits = offset[1:].replace(":", "").ljust(4, "0")
        ahead = dt.timedelta(hours=int(digits[:2]), minutes=int(digits[2:]))
        zone = dt.timezone(-ahead if offset[0] == "-" else ahead)
    whole = dt.datetime(year, month, day, hour, minute, second, tzinfo=zone)
    kept = 6 if column.digits is None or column.kind == "text" else min(column.digits, 6)
    step = dt.timedelta(microseconds=10 ** (6 - kept))
    cut = whole + step * int(fraction[:kept].ljust(kept, "0") or 0)
    return [cut, cut + step] if fraction[kept:] >= "5" else [cut]


def _exact(column: Column, value: Any) -> Any:
    """A number or a time with all of its digits, in whichever way it was written."""
    if column.kind in ("decimal", "float") and _NUMBER.fullmatch(str(value)):
        return Decimal(value)
    if column.kind in _ROUNDED and (parts := _TIMESTAMP.fullmatch(str(value))):
        moment = _moments(value, column)[0].replace(microsecond=0)
        return moment.replace(tzinfo=moment.tzinfo or UTC), (parts[7] or "").rstrip("0")
    return None


def _folded(text: str) -> str:
    return "\x1f".join(part.rstrip(" ") for part in text.casefold().split("\x1f"))
