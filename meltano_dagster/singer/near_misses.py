"""Whether one name is a slip for another."""

from __future__ import annotations

import re
from collections.abc import Iterable
from difflib import SequenceMatcher
from fnmatch import fnmatchcase

_LEAST_LIKENESS = 0.8
_SHORTEST_WITH_A_SLIP = 4


def near_miss(key: str, names: Iterable[str]) -> str | None:
    """The name that differs from the key only by a slip, by case, or by a `schema-` before it."""
    score, best = max(((_likeness(key, name), name) for name in names), default=(0.0, None))
    return best if score >= _LEAST_LIKENESS else None


def _likeness(key: str, name: str) -> float:
    if fnmatchcase(name.lower(), key.lower()):
        return 2.0
    forms = [(key, name), (key, _without_schema(name)), (_without_schema(key), name)]
    return max(_word_likeness(_words(one), _words(other)) for one, other in forms)


def _word_likeness(ones: list[str], others: list[str]) -> float:
    one, other = "".join(ones), "".join(others)
    if one == other or sorted(ones) == sorted(others):
        return 2.0
    is_slip = _is_one_slip(one, other) or sorted(one) == sorted(other)
    if is_slip and max(len(one), len(other)) >= _SHORTEST_WITH_A_SLIP:
        return 1.0
    # A long word that many names share, such as their schema, does not make two of them alike.
    own = "".join(word for word in ones if word not in others)
    theirs = "".join(word for word in others if word not in ones)
    if own and theirs:
        one, other = own, theirs
    return SequenceMatcher(None, re.sub("ies$", "y", one), re.sub("ies$", "y", other)).ratio()


def _is_one_slip(one: str, other: str) -> bool:
    """A letter missing, added or wrong, or two in the wrong order."""
    a, b = _from_first_difference(one, other)
    return a[1:] in (b, b[1:]) or a == b[1:] or is_swap(one, other)


def is_swap(one: str, other: str) -> bool:
    """Two letters in the wrong order."""
    a, b = _from_first_difference(one, other)
    return len(a) > 1 and a[:2] == b[1::-1] and a[2:] == b[2:] and a[:2].isalpha()


def _from_first_difference(one: str, other: str) -> tuple[str, str]:
    while one and one[:1] == other[:1]:
        one, other = one[1:], other[1:]
    return one, other


def _without_schema(name: str) -> str:
    return re.split("[-.]", name)[-1]


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())
