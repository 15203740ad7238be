"""Taking secrets out of text that is about to be shown or stored."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import quote, quote_plus

from meltano_dagster.settings.secrets import HIDDEN, hide_url_secrets

# A shorter secret is masked only where it stands alone, or every log line would be garbled.
_DISTINCTIVE_LENGTH = 4
_DISTINCTIVE_LINE_LENGTH = 8


class Masker:
    """Masks the secrets that it is told of, in the spellings that programs print, and any URL's."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        self._spellings: tuple[str, ...] = ()
        self.add(secrets)

    def add(self, secrets: Iterable[str]) -> None:
        spellings = {*self._spellings, *(s for secret in secrets for s in _spellings(secret))}
        self._spellings = tuple(sorted(filter(None, spellings), key=len, reverse=True))

    def mask(self, text: str) -> str:
        # Looking for each is far quicker than one pattern for all, and most text holds none.
        spans = sorted(
            match.span(1)
            for spelling in self._spellings
            if spelling in text
            for match in re.finditer(_pattern(spelling), text)
        )
        pieces, position = [], 0
        for start, end in spans:  # Secrets may overlap.
            if start >= position:
                pieces += [text[position:start], HIDDEN]
            position = max(position, end)
        return hide_url_secrets("".join([*pieces, text[position:]]))

    def mask_values(self, value: Any) -> Any:
        """Mask the text at any depth of a JSON value."""
        if isinstance(value, Mapping):
            return {key: self.mask_values(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.mask_values(item) for item in value]
        return self.mask(value) if isinstance(value, str) else value

    def safe_length(self, text: str) -> int:
        """How much of an unfinished line can be shown without cutting a secret in two."""
        end = len(text)
        if url := re.search(r"://[^\s/]*\Z", text[-1024:]):
            end -= len(url[0])
        for spelling in self._spellings:
            start = text.find(spelling[0], max(0, len(text) - len(spelling)))
            while 0 <= start < end and not spelling.startswith(text[start:]):
                start = text.find(spelling[0], start + 1)
            end = min(end, start) if start >= 0 else end
        return end


def _pattern(spelling: str) -> str:
    if len(spelling) < _DISTINCTIVE_LENGTH:
        return rf"(?<![\w.:-])({re.escape(spelling)})(?![\w:-])"
    return f"(?=({re.escape(spelling)}))"


def _spellings(secret: str) -> Iterator[str]:
    secret = secret.strip()
    encoded = secret.encode(errors="replace")
    as_json = json.dumps(secret)[1:-1]
    yield from (secret, as_json, json.dumps(as_json)[1:-1])
    yield json.dumps(secret, ensure_ascii=False)[1:-1]
    yield from (repr(secret)[1:-1], repr(encoded)[2:-1], secret.replace("'", "\\'"))
    yield from (quote(encoded), quote(encoded, safe=""), quote_plus(encoded))
    if "'" in secret:
        yield shlex.quote(secret)
    if "\n" in secret:  # Output is masked a line at a time.
        lines = (line.strip() for line in secret.splitlines())
        yield from (line for line in lines if len(line) >= _DISTINCTIVE_LINE_LENGTH)
