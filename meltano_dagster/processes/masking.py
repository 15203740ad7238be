"""Taking secrets out of text that is about to be shown or stored."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

from meltano_dagster.processes.escapes import plain
from meltano_dagster.processes.spellings import spellings
from meltano_dagster.settings.secrets import HIDDEN, hide_url_secrets

# A shorter secret is masked only where it stands alone, or every log line would be garbled.
_DISTINCTIVE_LENGTH = 4
_UNFINISHED_URL = re.compile(r"(?:https?)?:/(?:/[^\s/]*)?\Z")
_LONGEST_URL_AUTHORITY = 1024


class Masker:
    """Masks the secrets that it is told of, in the spellings that programs print, and any URL's."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        self._secrets: set[str] = set()
        self._spellings: frozenset[str] = frozenset()
        self.add(secrets)

    def add(self, secrets: Iterable[str]) -> None:
        new = set(secrets) - self._secrets
        self._spellings = self._spellings.union(*map(spellings, new))
        self._secrets |= new

    def mask(self, text: str) -> str:
        masked = self._mask(text)
        # A highlighter may put colours inside a secret, which a reader then sees whole.
        if (bare := plain(masked)) != masked and (masked_bare := self._mask(bare)) != bare:
            return masked_bare
        return masked

    def mask_values(self, value: Any) -> Any:
        """Mask a JSON value at any depth: its text, its keys and its whole numbers."""
        if isinstance(value, Mapping):
            return {self.mask_values(key): self.mask_values(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.mask_values(item) for item in value]
        if type(value) is int and str(value) in self._secrets:
            return HIDDEN
        return self.mask(value) if isinstance(value, str) else value

    def safe_length(self, text: str) -> int:
        """How much of an unfinished line can be shown without cutting a secret in two."""
        url = _UNFINISHED_URL.search(text, max(0, len(text) - _LONGEST_URL_AUTHORITY))
        end = url.start() if url else len(text)
        for spelling in self._spellings:
            start = text.find(spelling[0], max(0, len(text) - len(spelling)))
            while 0 <= start < end and not spelling.startswith(text[start:]):
                start = text.find(spelling[0], start + 1)
            end = min(end, start) if start >= 0 else end
        return min((start for start, stop in self._spans(text) if start < end < stop), default=end)

    def _mask(self, text: str) -> str:
        pieces, position = [], 0
        for start, end in self._spans(text):  # Secrets may overlap.
            if start >= position:
                pieces += [text[position:start], HIDDEN]
            position = max(position, end)
        return hide_url_secrets("".join([*pieces, text[position:]]))

    def _spans(self, text: str) -> list[tuple[int, int]]:
        # Looking for each is far quicker than one pattern for all, and most text holds none.
        return sorted(
            match.span(1)
            for spelling in self._spellings
            if spelling in text
            for match in re.finditer(_pattern(spelling), text)
        )


def _pattern(spelling: str) -> str:
    if len(spelling) < _DISTINCTIVE_LENGTH:
        return rf"(?<![\w.:-])({re.escape(spelling)})(?![\w:-])"
    return f"(?=({re.escape(spelling)}))"
