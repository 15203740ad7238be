"""The masker, which takes secrets out of text that is about to be shown or stored."""

from __future__ import annotations

import base64
import json
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from typing import Any
from urllib.parse import quote, quote_plus

from meltano_dagster.masking.escapes import plain
from meltano_dagster.masking.secrets import HIDDEN, evident_spans, hide, inner_secrets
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


def spellings(secret: str) -> set[str]:
    found: set[str] = set()
    # A plugin takes a service account's key or a connection string apart, and may print a part.
    for piece in {p for each in (secret, *inner_secrets(secret)) for p in _pieces(each.strip())}:
        found.update([piece], _in_base64(piece.encode(errors="replace")))
        if not (piece.isascii() and piece.isalnum()):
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
    """As in `Authorization: Basic`, where it may start at any of three places in a group."""
    for before in range(3):
        encoded = base64.b64encode(bytes(before) + secret).decode()
        # The characters at each end also hold bits of the text around the secret.
        own = encoded[(before * 4 + 2) // 3 : (before + len(secret)) * 4 // 3]
        if len(own) >= _DISTINCTIVE_PIECE_LENGTH:
            yield from (own, own.replace("+", "-").replace("/", "_"))


# A shorter secret is masked only where it stands alone, or every log line would be garbled.
_DISTINCTIVE_LENGTH = 4
_UNFINISHED_URL = re.compile(r"(?:https?)?:/(?:/[^\s/]*)?\Z")
_LONGEST_URL_AUTHORITY = 1024


class Masker:
    """Masks the secrets that it is given, in the spellings that programs print, and evident ones.

    A secret stays where it is only a part of one of the `public` names: `target-*****` would garble
    a remedy, and tell every reader that the password is `postgres`.
    """

    def __init__(self, secrets: Iterable[str] = (), *, public: Iterable[str] = ()) -> None:
        self._secrets: frozenset[str] = frozenset()
        self._spellings: frozenset[str] = frozenset()
        self._public = frozenset(public)
        self._spared: frozenset[str] = frozenset()
        """The public names that hold a secret."""
        self._sources: list[Callable[[], Iterable[str]]] = []
        self._lock = threading.Lock()
        self.add(secrets)

    def add(self, secrets: Iterable[str]) -> None:
        if not (new := set(secrets) - self._secrets):
            return
        added = set().union(*map(spellings, new))
        with self._lock:
            self._spared |= {name for name in self._public if any(each in name for each in added)}
            self._spellings |= added
            self._secrets |= new

    def follow(self, source: Callable[[], Iterable[str]]) -> None:
        """`source` is asked for further secrets before each text is masked."""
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
        end = url.start() if url else len(text)
        for spelling in self._spellings | self._spared:
            start = text.find(spelling[0], max(0, len(text) - len(spelling)))
            while 0 <= start < end and not spelling.startswith(text[start:]):
                start = text.find(spelling[0], start + 1)
            end = min(end, start) if start >= 0 else end
        return min((start for start, stop in self._spans(text) if start < end < stop), default=end)

    def _catch_up(self) -> None:
        for source in self._sources:
            self.add(source())

    def _mask(self, text: str) -> str:
        return hide(text, [*self._spans(text), *evident_spans(text)])

    def _spans(self, text: str) -> list[tuple[int, int]]:
        # Looking for each is far quicker than one pattern for all, and most text holds none.
        spans = {
            match.span(1)
            for spelling in self._spellings
            if spelling in text
            for match in re.finditer(_pattern(spelling), text)
        }
        for name in self._spared if spans else ():
            inner = [
                match.span(1)
                for spelling in self._spellings
                if spelling != name and spelling in name
                for match in re.finditer(f"(?=({re.escape(spelling)}))", name)
            ]
            for found in re.finditer(re.escape(name), text):
                spans -= {(found.start() + start, found.start() + end) for start, end in inner}
        return sorted(spans)


def public_names(project: MeltanoProject) -> set[str]:
    """The names that a project's files give to things, and that our messages and remedies use."""
    return {
        *(name for plugin in project.plugins for name in (plugin.name, plugin.namespace)),
        *(mapping.name for mapping in project.mappings),
        *(*project.environments, *project.jobs, *project.schedules),
    }


def _pattern(spelling: str) -> str:
    if len(spelling) < _DISTINCTIVE_LENGTH:
        return rf"(?<![\w.:-])({re.escape(spelling)})(?![\w:-])"
    return f"(?=({re.escape(spelling)}))"
