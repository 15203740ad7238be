"""The forms that a secret takes when a program prints it."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from urllib.parse import quote, quote_plus

from meltano_dagster.settings.secrets import secrets_in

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
    for piece in _pieces(secret.strip()):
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
    if secret.startswith("{"):  # Such as a service account's key, which the plugin takes apart.
        with suppress(ValueError, RecursionError):
            for inner in secrets_in(json.loads(secret), whole=False):
                yield from _pieces(inner.strip())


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
