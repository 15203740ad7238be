"""Names of streams and columns that differ only in case, punctuation or a schema's prefix."""

from __future__ import annotations

import difflib
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import Generic, TypeVar

from meltano_dagster.singer.catalog import Stream

T = TypeVar("T")

_PUNCTUATION = re.compile(r"[^\w*?\[]|_")


@lru_cache(maxsize=65_536)
def letters(name: str) -> str:
    """A name less its case and punctuation. Wildcards stay, as does the `_` that begins `_id`."""
    mark = "_" if name.startswith("_") else ""
    return mark + _PUNCTUATION.sub("", name.casefold()) or name


class Twins(Generic[T]):
    """An index of things by a stream's name, in which `users` finds `Users` and `public-users`."""

    def __init__(self, named: Iterable[tuple[str, T]]) -> None:
        self._whole: dict[str, list[T]] = defaultdict(list)
        self._unprefixed: dict[str, list[T]] = defaultdict(list)
        for name, item in named:
            whole, *shorter = map(letters, _endings(name))
            self._whole[whole].append(item)
            for each in shorter:
                self._unprefixed[each].append(item)

    def of(self, name: str) -> list[T]:
        endings = list(map(letters, _endings(name)))
        found = [twin for each in endings for twin in self._whole.get(each, ())]
        return [*found, *self._unprefixed.get(endings[0], ())]


def nearest(name: str, others: Collection[str]) -> str | None:
    """The name that was most likely meant. It only words a hint, and never stops a run."""
    close = difflib.get_close_matches(name, others, n=1, cutoff=0.7)
    longer = (other for other in others if letters(name) in letters(other))
    return close[0] if close else next(longer, None)


class SentNames(Twins[str]):
    """An index of streams by the other names that they may be sent under.

    Database taps qualify a table in their catalog and in their messages to different depths, as
    `db-public-users` and `public_users`.
    """

    def __init__(self, streams: Iterable[Stream]) -> None:
        super().__init__((stream.id, stream.id) for stream in streams)

    def id_of(self, name: str) -> str | None:
        """The ID of the stream that a name fits, if it fits no other."""
        ids = set(self.of(name))
        return ids.pop() if len(ids) == 1 else None


def match_sent_names(silent: Iterable[Stream], unexpected: Iterable[str]) -> dict[str, str]:
    """By a silent stream's ID, the unexpected name that it was sent under, if only one fits."""
    index, fitting = SentNames(silent), defaultdict(list)
    for name in unexpected:
        if (id_ := index.id_of(name)) is not None:
            fitting[id_].append(name)
    return {id_: names[0] for id_, names in fitting.items() if len(names) == 1}


@lru_cache(maxsize=65_536)
def _endings(name: str) -> tuple[str, ...]:
    """The name, and then the name without each of its qualifiers in turn."""
    parts = re.split(r"[-.]", name.casefold())
    return tuple("_".join(parts[start:]) for start in range(len(parts)))
