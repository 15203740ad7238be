"""The names of settings: dotted ones and the mappings that they stand for, and slips in them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

from meltano_dagster.confidential import Confidential
from meltano_dagster.errors import ConfigurationError, Location
from meltano_dagster.project.yaml.read import MAX_DEPTH, where_in

_UNESCAPED_DOT = re.compile(r"(?<!\\)\.")
_SHORTEST_NAME = 4
_SHORTEST_WORD = 5


class Written(Confidential, frozen=True):
    """A value as it stands in a file."""

    value: Any  # It may be a secret.
    location: Location | None


def unlocated(values: Mapping[str, Any]) -> dict[str, Written]:
    """Values that stand in no file, such as the shell's."""
    return {name: Written(value, None) for name, value in values.items()}


def values_of(written: Mapping[str, Written]) -> dict[str, Any]:
    return {name: each.value for name, each in written.items()}


def is_within(name: str, others: Iterable[str]) -> bool:
    """Whether a dotted name is one of the others, or a key inside one."""
    return any(name == other or name.startswith(f"{other}.") for other in others)


def split_name(name: str, maxsplit: int = 0) -> list[str]:
    """Split at dots. An escaped one (`\\.`) stays in its part, still escaped."""
    return _UNESCAPED_DOT.split(name, maxsplit=maxsplit)


def unescape(part: str) -> str:
    return part.replace("\\.", ".")


def is_too_deep(name: str, value: Any) -> bool:
    """Whether a config that holds this would pass the limit, once dotted keys are nested too."""

    def passes(node: Any, depth: int) -> bool:
        if depth > MAX_DEPTH:
            return True
        if isinstance(node, Mapping):
            return any(passes(v, depth + 1 + str(k).count(".")) for k, v in node.items())
        return isinstance(node, list) and any(passes(item, depth + 1) for item in node)

    return passes({name: value}, 1)


def flatten(mapping: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Written]]:
    """Yield each leaf under its dotted name. Lists and empty mappings are leaves."""
    for key, value in mapping.items():
        name = f"{prefix}{key}"
        location = where_in(mapping, key)
        is_branch = isinstance(value, Mapping) and value
        if is_too_deep(name, None if is_branch else value):
            raise ConfigurationError(
                f"With its dots, this key nests deeper than the limit of {MAX_DEPTH}.",
                location=location,
            )
        if is_branch:
            yield from flatten(value, f"{name}.")
        else:
            yield name, Written(value, location)


def fill(tree: dict[str, Any], path: Sequence[str], value: Any) -> None:
    """Add a copy of the value to the tree, key by key, wherever the tree has nothing yet."""
    key, *rest = path
    if not rest and not isinstance(value, Mapping):
        tree.setdefault(key, value)
    elif isinstance(branch := tree.setdefault(key, {}), dict):
        if rest:
            fill(branch, rest, value)
        else:
            for child, item in value.items():
                fill(branch, [unescape(str(child))], item)


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Turn dotted names into nested mappings. A whole object beats the names inside it."""
    tree: dict[str, Any] = {}
    paths = {name: [unescape(part) for part in split_name(name)] for name in flat}
    for name in sorted(flat, key=lambda name: len(paths[name])):
        fill(tree, paths[name], flat[name])
    return tree


@cache  # Each setting is looked for under a few names, many times.
def variable_name(*parts: str) -> str:
    return "_".join(re.sub("[^A-Za-z0-9]", "_", part).upper() for part in parts if part)


def is_slip(written: str, meant: str) -> bool:
    """Whether names differ only in case, punctuation and a letter, or one in each long word."""
    words, meant_words = (re.findall(r"[^\W_]+", name.lower()) for name in (written, meant))
    letters, meant_letters = "".join(words), "".join(meant_words)
    if letters == meant_letters:
        return True
    if re.sub(r"\d", "", letters) == re.sub(r"\d", "", meant_letters):  # As `host` and `host2`.
        return False
    if len(meant_letters) >= _SHORTEST_NAME and _is_one_edit(letters, meant_letters):
        return True
    return len(words) == len(meant_words) and all(
        word == other or (len(other) >= _SHORTEST_WORD and _is_one_edit(word, other))
        for word, other in zip(words, meant_words, strict=True)
    )


def _is_one_edit(a: str, b: str) -> bool:
    """Whether a letter that is added, dropped, changed or swapped with the next makes b of a."""
    same = next((i for i, pair in enumerate(zip(a, b, strict=False)) if pair[0] != pair[1]), None)
    if same is None:
        return abs(len(a) - len(b)) <= 1
    a, b = a[same:], b[same:]
    return a[1:] in (b, b[1:]) or a == b[1:] or a == b[1::-1] + b[2:]
