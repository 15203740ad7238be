"""Whether two names of streams or columns are so alike that one was meant for the other."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher
from functools import lru_cache
from typing import Generic, TypeVar

from meltano_dagster.singer.catalog import Stream

T = TypeVar("T")

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+|\d+")
_SHORTEST_WITH_A_SLIP = 4
# Short words are often one letter apart by chance: `date` and `rate`, `code` and `mode`.
_SHORTEST_WITH_A_WRONG_LETTER = 6
_LEAST_RATIO = 0.85
_FILLERS = frozenset({"address", "addr", "number", "num", "nbr", "no", "nr"})


@lru_cache(maxsize=65_536)
def words(name: str) -> tuple[str, ...]:
    """The words of a name. `emailAddress`, `email_address` and `Email Address` have the same."""
    return tuple(word.lower() for word in _WORD.findall(name))


def letters(name: str) -> str:
    return "".join(words(name)) or name


def is_typo(one: str, other: str) -> bool:
    """Whether two names differ only by case, by punctuation or by one letter.

    A number or a plural is on purpose.
    """
    a, b = letters(one), letters(other)
    if a == b:
        return True
    if abs(len(a) - len(b)) > 1 or max(len(a), len(b)) < _SHORTEST_WITH_A_SLIP:
        return False
    if a.removesuffix("s") == b.removesuffix("s") or _without_digits(a) == _without_digits(b):
        return False
    at = next((i for i, pair in enumerate(zip(a, b, strict=False)) if len(set(pair)) > 1), None)
    if at is None:
        return True
    x, y = a[at:], b[at:]
    is_swap = x[:2] == y[1::-1] and x[2:] == y[2:]
    is_wrong = x[1:] == y[1:] and len(a) >= _SHORTEST_WITH_A_WRONG_LETTER
    return is_swap or is_wrong or x[1:] == y or x == y[1:]


def is_synonym(one: str, other: str) -> bool:
    """Whether they are a typo apart but for empty words: `email_address` is an `email`."""
    a, b = _without_fillers(one), _without_fillers(other)
    return is_typo(one, other) or bool(a and b and is_typo(a, b))


def is_variant(one: str, other: str) -> bool:
    """Whether they are synonyms, or differ by a plural or the order of words."""
    return _stems(one) == _stems(other) or is_synonym(one, other)


def is_alike(one: str, other: str) -> bool:
    """Whether they are variants, or differ by a few slips."""
    if is_variant(one, other):
        return True
    ones, others = _stems(one), _stems(other)
    if ones < others or others < ones:
        return False
    # The words that they share, such as `customer`, do not make the rest alike.
    a = "".join(word for word in words(one) if word not in words(other))
    b = "".join(word for word in words(other) if word not in words(one))
    matcher = SequenceMatcher(None, a, b)
    is_wrong = len(a) == len(b) >= _SHORTEST_WITH_A_SLIP and sum(map(str.__ne__, a, b)) == 1
    if is_wrong or is_typo(a, b):
        return True
    return matcher.real_quick_ratio() >= _LEAST_RATIO and matcher.ratio() >= _LEAST_RATIO


def is_part(one: str, other: str) -> bool:
    """Whether the other has all of its words, as `email_address` has those of `email`."""
    return bool(_stems(one)) and _stems(one) <= _stems(other)


class SimilarNames(Generic[T]):
    """An index of streams' names, which finds those like another without comparing each.

    Two are alike if they differ by a slip, by case, by a plural, by the order of their words or
    letters, or by a `schema-` before one of them.
    """

    def __init__(self, named: Iterable[tuple[str, T]]) -> None:
        self._whole: dict[str, list[T]] = defaultdict(list)
        self._tails: dict[str, list[T]] = defaultdict(list)
        self._exact: dict[str, list[T]] = defaultdict(list)
        self._ends: dict[str, list[T]] = defaultdict(list)
        for name, item in named:
            self._exact[letters(name)].append(item)
            for index, signs in (
                (self._whole, _signs(name)),
                (self._tails, {sign for tail in _tails(name) for sign in _signs(tail)}),
                (self._ends, _ends(name)),
            ):
                for sign in signs:
                    index[sign].append(item)

    def like(self, name: str) -> list[T]:
        own = sorted(_signs(name))
        tails = sorted(sign for tail in _tails(name) for sign in _signs(tail))
        return [*_found(self._whole, own + tails), *_found(self._tails, own)]

    def overlapping(self, name: str) -> list[T]:
        """The names that it begins or ends with, or that do so with it: `users` and `users_v2`."""
        return [*_found(self._exact, _ends(name)), *self._ends.get(letters(name), ())]


class SentNames:
    """An index of streams by the other names that they may be sent under.

    Database taps qualify a table in their catalog and in their messages to different depths, as
    `db-public-users` and `public_users`. So one name must be the end of the other.
    """

    def __init__(self, streams: Iterable[Stream]) -> None:
        self._whole: dict[str, set[str]] = defaultdict(set)
        self._ending: dict[str, set[str]] = defaultdict(set)
        for stream in streams:
            endings = _endings(stream.id)
            self._whole[endings[0]].add(stream.id)
            for each in endings:
                self._ending[each].add(stream.id)

    def id_of(self, name: str) -> str | None:
        """The ID of the stream that a name fits, if it fits no other."""
        own, *shorter = _endings(name)
        ids = self._ending.get(own) or {i for each in shorter for i in self._whole.get(each, ())}
        return min(ids) if len(ids) == 1 else None


def match_sent_names(silent: Iterable[Stream], unexpected: Iterable[str]) -> dict[str, str]:
    """By a silent stream's ID, the unexpected name that it was sent under, if only one fits."""
    index, fitting = SentNames(silent), defaultdict(list)
    for name in unexpected:
        if (id_ := index.id_of(name)) is not None:
            fitting[id_].append(name)
    return {id_: names[0] for id_, names in fitting.items() if len(names) == 1}


def _endings(name: str) -> list[str]:
    """The name, and then the name without each of its qualifiers in turn."""
    parts = re.split(r"[-.]", name.casefold())
    return ["_".join(parts[start:]) for start in range(len(parts))]


def _found(index: dict[str, list[T]], signs: Iterable[str]) -> Iterator[T]:
    return (item for sign in signs for item in index.get(sign, ()))


def _signs(name: str) -> set[str]:
    """The marks under which a name is indexed.

    Names that are alike share one: two that are a slip apart agree once a letter is left out.
    """
    whole = letters(name)
    signs = {whole, " ".join(sorted(_stems(name))) or whole}
    if len(whole) >= _SHORTEST_WITH_A_SLIP:
        signs.add("".join(sorted(_without_digits(whole))) + "/" + re.sub(r"\D", "", whole))
        signs.update(whole[:i] + whole[i + 1 :] for i, c in enumerate(whole) if not c.isdigit())
    return signs


def _tails(name: str) -> list[str]:
    return [name[match.end() :] for match in re.finditer(r"[-.](?=.)", name)]


def _ends(name: str) -> list[str]:
    parts = words(name)
    return ["".join(end) for i in range(1, len(parts)) for end in (parts[:i], parts[i:])]


@lru_cache(maxsize=65_536)
def _stems(name: str) -> frozenset[str]:
    return frozenset(re.sub(r"ies$|[esy]+$", "", word) or word for word in words(name))


@lru_cache(maxsize=65_536)
def _without_fillers(name: str) -> str:
    return "".join(word for word in words(name) if word not in _FILLERS)


def _without_digits(text: str) -> str:
    return re.sub(r"\d", "", text)
