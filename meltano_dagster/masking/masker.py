"""The masker, which takes secrets out of text that is about to be shown or stored."""

from __future__ import annotations

import base64
import json
import re
import threading
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, cached_property
from typing import Any
from urllib.parse import quote, quote_plus

from meltano_dagster.masking.escapes import plain
from meltano_dagster.masking.secrets import HIDDEN, Span, evident_spans, hide, inner_secrets
from meltano_dagster.project.project import MeltanoProject

# A shorter piece of a secret is as likely to be ordinary text.
_DISTINCTIVE_PIECE_LENGTH = 8
_XML = {"&": "&amp;", "<": "&lt;", ">": "&gt;"}
_SUBSTITUTIONS = [
    str.maketrans(table)
    for table in (
        {"'": "''"},  # SQL and YAML
        {'"': '""'},  # CSV
        {"'": "'\"'\"'"},  # Shells
        {"'": "'\\''"},
        {"'": "\\'", "\\": "\\\\"},
        _XML,
        {**_XML, '"': "&quot;", "'": "&#x27;"},
        {**_XML, '"': "&#34;", "'": "&#39;"},
    )
]
# PHP and Go escape more in JSON than they have to.
_JSON_DIALECTS = [str.maketrans({"/": "\\/"}), {ord(c): f"\\u{ord(c):04x}" for c in "&<>"}]
# What Python, SQLAlchemy, JavaScript and requests leave unescaped in a URL.
_URL_SAFE = ("", "/", " +", "!*'()", "!#$%&'()*+,/:;=?@[]~")
_NEVER_ESCAPED = str.maketrans("_.~-", "aaaa")


def spellings(secret: str) -> set[str]:
    """The forms in which a program may print a secret: quoted, escaped, encoded or in lines."""
    found: set[str] = set()
    # A plugin takes a service account's key or a connection string apart, and may print a part.
    for piece in {p for each in (secret, *inner_secrets(secret)) for p in _pieces(each.strip())}:
        found.update([piece], _in_base64(piece.encode(errors="replace")))
        if not (piece.isascii() and piece.translate(_NEVER_ESCAPED).isalnum()):
            once = {*_quoted(piece), *_escaped(piece)}
            # A log line often quotes a request or a message, which has quoted the secret before.
            found.update(once, *map(_quoted, once))
    return found - {""}


def _pieces(secret: str) -> Iterator[str]:
    yield secret
    if "\n" in secret:  # Output is masked a line at a time.
        lines = (line.strip() for line in secret.splitlines())
        yield from (line for line in lines if len(line) >= _DISTINCTIVE_PIECE_LENGTH)
    if "\\n" in secret:  # A key that is written on one line, and that the plugin unfolds.
        yield from _pieces(secret.replace("\\n", "\n"))


def _quoted(text: str) -> list[str]:
    return [
        json.dumps(text)[1:-1],
        json.dumps(text, ensure_ascii=False)[1:-1],
        # Whether `repr` escapes an apostrophe depends on the text around it.
        repr(text)[1:-1],
        repr(f'{text}"')[1:-2],
        repr(text.encode(errors="replace"))[2:-1],
        repr(text.encode(errors="replace") + b'"')[2:-2],
    ]


def _escaped(text: str) -> Iterator[str]:
    yield from map(text.translate, _SUBSTITUTIONS)
    for as_json in _quoted(text)[:2]:
        yield from map(as_json.translate, _JSON_DIALECTS)
    encoded = text.encode(errors="replace")
    for in_url in {quote_plus(encoded), *(quote(encoded, safe) for safe in _URL_SAFE)}:
        yield in_url
        yield re.sub("%..", lambda escape: escape[0].lower(), in_url)


def _in_base64(secret: bytes) -> Iterator[str]:
    """The secret as it shows inside Base64, at each of the three places where it may start."""
    for before in range(3):
        encoded = base64.b64encode(bytes(before) + secret).decode()
        # The characters at each end also hold bits of the text around the secret.
        own = encoded[(before * 4 + 2) // 3 : (before + len(secret)) * 4 // 3]
        if len(own) >= _DISTINCTIVE_PIECE_LENGTH:
            yield from (own, own.replace("+", "-").replace("/", "_"))


# A shorter secret is masked only where it stands alone, or every log line would be garbled.
_DISTINCTIVE_LENGTH = 4
_JOINED_BEFORE = re.compile(r"(?<=[\w.:-])")
_JOINED_AFTER = re.compile(r"[\w:-]")
_UNFINISHED_URL = re.compile(r"(?:https?)?:/(?:/[^\s/]*)?\Z")
_LONGEST_URL_AUTHORITY = 1024
# Up to here, searching a text for each spelling is quicker than looking up each of its places.
_FEW_SPELLINGS = 1000
_PROBE_LENGTH = 32


class _Finder:
    """The search for a fixed set of spellings, whose cost does not grow with their number."""

    def __init__(self, spellings: frozenset[str], public: frozenset[str]) -> None:
        self.spellings = spellings
        self._public = public

    def spans(self, text: str) -> set[Span]:
        """Where the text has a spelling, other than as a part of a public name."""
        spans = {
            (start, end)
            for start, end in self._occurrences(text)
            if end - start >= _DISTINCTIVE_LENGTH
            or not (_JOINED_BEFORE.match(text, start) or _JOINED_AFTER.match(text, end))
        }
        for name, inner in self._spared.items() if spans else ():
            for at in _places(name, text):
                spans -= {(at + start, at + end) for start, end in inner}
        return spans

    def unfinished_start(self, text: str) -> int:
        """Where the end of the text could be the beginning of a spelling, or else its length."""

        def begins_one(tail: str) -> bool:
            index = bisect_left(self._sorted, tail)
            return index < len(self._sorted) and self._sorted[index].startswith(tail)

        for start in range(max(0, len(text) - self._longest), len(text)):
            if begins_one(text[start : start + _PROBE_LENGTH]) and begins_one(text[start:]):
                return start
        return len(text)

    def _occurrences(self, text: str) -> Iterator[Span]:
        if len(self.spellings) <= _FEW_SPELLINGS:
            for spelling in filter(text.__contains__, self.spellings):
                yield from ((at, at + len(spelling)) for at in _places(spelling, text))
            return
        short, by_beginning = self._lengths.get("", ()), self._lengths
        for start in range(len(text)):
            for length in (
                *short,
                *by_beginning.get(text[start : start + _DISTINCTIVE_LENGTH], ()),
            ):
                if start + length <= len(text) and text[start : start + length] in self.spellings:
                    yield start, start + length

    @cached_property
    def _lengths(self) -> Mapping[str, set[int]]:
        """The lengths of the spellings by their first letters, and of the short ones by none."""
        lengths: dict[str, set[int]] = {}
        for each in self.spellings:
            beginning = each[:_DISTINCTIVE_LENGTH] if len(each) >= _DISTINCTIVE_LENGTH else ""
            lengths.setdefault(beginning, set()).add(len(each))
        return lengths

    @cached_property
    def _spared(self) -> Mapping[str, set[Span]]:
        """The public names that hold a spelling, each with where it does."""
        inner = {name: set(self._occurrences(name)) - {(0, len(name))} for name in self._public}
        return {name: spans for name, spans in inner.items() if spans}

    @cached_property
    def _sorted(self) -> list[str]:
        return sorted([*self.spellings, *self._spared])

    @cached_property
    def _longest(self) -> int:
        return max(map(len, self._sorted), default=0)


def _places(part: str, text: str) -> Iterator[int]:
    at = -1
    while (at := text.find(part, at + 1)) >= 0:
        yield at


class Masker:
    """The hider of given secrets, in the spellings that programs print, and of evident ones.

    A secret stays where it is only a part of one of the `public` names: `target-*****` would garble
    a remedy, and tell every reader that the password is `postgres`.
    """

    def __init__(self, secrets: Iterable[str] = (), *, public: Iterable[str] = ()) -> None:
        self._secrets: frozenset[str] = frozenset()
        self._public = frozenset(public)
        self._finder = _Finder(frozenset(), self._public)
        self._sources: list[Callable[[], Iterable[str]]] = []
        self._lock = threading.Lock()
        self.add(secrets)

    def add(self, secrets: Iterable[str]) -> None:
        if not (new := set(secrets) - self._secrets):
            return
        added = {spelling for secret in new for spelling in spellings(secret)}
        with self._lock:
            self._finder = _Finder(self._finder.spellings | added, self._public)
            self._secrets |= new

    def follow(self, source: Callable[[], Iterable[str]]) -> None:
        """Ask `source` for further secrets before each text is masked."""
        self._sources.append(source)

    def mask(self, text: str) -> str:
        self._catch_up()
        masked = self._mask(text)
        # A highlighter may put colours inside a secret, which a reader then sees whole.
        if (bare := plain(masked)) != masked and (masked_bare := self._mask(bare)) != bare:
            return masked_bare
        return masked

    def mask_values(self, value: Any) -> Any:
        """Mask a JSON value at any depth: its text, its keys and its whole numbers."""
        self._catch_up()
        mask = cache(self.mask)  # Its objects mostly have the same keys.

        def masked(part: Any) -> Any:
            if isinstance(part, str):
                return mask(part)
            if type(part) is int:
                return HIDDEN if str(part) in self._secrets else part
            if isinstance(part, Mapping):
                return {masked(key): masked(item) for key, item in part.items()}
            return [masked(item) for item in part] if isinstance(part, list) else part

        return masked(value)

    def safe_length(self, text: str) -> int:
        """How much of an unfinished line can be shown without cutting a secret in two."""
        self._catch_up()
        url = _UNFINISHED_URL.search(text, max(0, len(text) - _LONGEST_URL_AUTHORITY))
        end = min(url.start() if url else len(text), self._finder.unfinished_start(text))
        cut = (start for start, stop in self._finder.spans(text) if start < end < stop)
        return min(cut, default=end)

    def _catch_up(self) -> None:
        for source in self._sources:
            self.add(source())

    def _mask(self, text: str) -> str:
        return hide(text, [*self._finder.spans(text), *evident_spans(text)])


def public_names(project: MeltanoProject) -> set[str]:
    """The names that a project's files give to things, and that our messages and remedies use."""
    return {
        *(name for plugin in project.plugins for name in (plugin.name, plugin.namespace)),
        *(mapping.name for mapping in project.mappings),
        *(*project.environments, *project.jobs, *project.schedules),
    }
