"""What a mapping's `stream_maps` does to the names of streams, and the typos that defeat it.

A mapper passes on untouched whatever no key matches, so a typo loads personal data unmasked.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from difflib import SequenceMatcher
from fnmatch import fnmatchcase
from typing import Any

from meltano_dagster.singer.catalog import Column

_DROP = (None, "__NULL__")
_TEXT_METHODS = frozenset(
    {"lower", "upper", "title", "strip", "replace", "removeprefix", "removesuffix", "split"}
)


@dataclass(frozen=True)
class Mismatch:
    """A key that matches nothing, and the unmapped name that it was probably meant to be."""

    key: str
    meant: str | None


class StreamMaps:
    """The `stream_maps` setting, with the meaning that the Singer SDK gives it."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        setting = config.get("stream_maps")
        maps = dict(setting) if isinstance(setting, Mapping) else {}
        self._drops_the_rest = maps.pop("__else__", "keep") in _DROP
        self._maps = maps
        self.sources = [self._source(key) for key in maps]

    def outputs(self, stream: str) -> list[str]:
        """The names under which a stream leaves the mapper: its own first, then its copies."""
        own = [] if self._drops_the_rest else [stream]
        copies = []
        for key, definition in self._matching(stream):
            if definition in _DROP:
                own = []
            elif isinstance(definition, Mapping) and "__source__" in definition:
                copies.append(stream if key == definition["__source__"] else key)
            elif isinstance(definition, Mapping):
                own = [_alias(definition.get("__alias__"), stream)]
        return own + copies

    def columns(self, stream: str, columns: Iterable[Column]) -> tuple[Column, ...]:
        """A stream's columns after the mapper. Only a run can tell the type of an expression."""
        result = {column.name: column for column in columns}
        for _, definition in self._matching(stream):
            if isinstance(definition, Mapping) and "__source__" not in definition:
                kept = {} if definition.get("__else__", "keep") in _DROP else dict(result)
                for name, expression in definition.items():
                    if expression in _DROP:
                        kept.pop(name, None)
                    elif not name.startswith("__"):
                        source = result.get(str(expression))
                        kept[name] = Column(name, source.type if source else "computed")
                result = kept
        return tuple(result.values())

    def mismatches(self, streams: Collection[str]) -> list[Mismatch]:
        unmapped = [name for name in streams if not self.maps(name)]
        return [
            Mismatch(source, near_miss(source, unmapped))
            for source in self.sources
            if not any(_matches(name, source) for name in streams)
        ]

    def maps(self, stream: str) -> bool:
        return any(_matches(stream, source) for source in self.sources)

    def misspelt_columns(self, stream: str, columns: Collection[str]) -> Iterator[Mismatch]:
        """Keys that would drop or overwrite a column, were they spelt like it."""
        for key, definition in self._matching(stream):
            if key != stream or not isinstance(definition, Mapping) or "__else__" in definition:
                continue
            untouched = [name for name in columns if name not in definition]
            for name, expression in definition.items():
                if name.startswith("__") or name in columns:
                    continue
                # An expression may well make a new column, such as `email2`, from an old one.
                drops = expression in _DROP
                meant = near_miss(name, [c for c in untouched if drops or _is_scramble(name, c)])
                if meant:
                    yield Mismatch(name, meant)

    def _matching(self, stream: str) -> Iterator[tuple[str, Any]]:
        for source, (key, definition) in zip(self.sources, self._maps.items(), strict=True):
            if _matches(stream, source):
                yield key, definition

    def _source(self, key: str) -> str:
        definition = self._maps[key]
        return str(definition.get("__source__", key)) if isinstance(definition, Mapping) else key


def near_miss(key: str, names: Iterable[str]) -> str | None:
    """The name that differs from the key only by a slip, by case, or by a `schema-` before it."""
    wanted = _plain(key)

    def likeness(name: str) -> float:
        if fnmatchcase(name.lower(), key.lower()):
            return 1.0
        forms = {_plain(name), _plain(re.split("[-.]", name)[-1])}
        return max(
            1.0 if sorted(form) == sorted(wanted) else SequenceMatcher(None, wanted, form).ratio()
            for form in forms
        )

    score, best = max(((likeness(name), name) for name in names), default=(0.0, None))
    return best if score >= 0.8 else None


def _is_scramble(key: str, name: str) -> bool:
    return key.lower() != name.lower() and sorted(key.lower()) == sorted(name.lower())


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _matches(stream: str, source: str) -> bool:
    return stream == source or fnmatchcase(stream, source)


def _alias(alias: Any, stream: str) -> str:
    """An alias is a name, or an expression in `__stream_name__`. Only simple ones are followed."""
    if not isinstance(alias, str):
        return stream
    if "__stream_name__" not in alias:
        return alias
    try:
        return str(_evaluate(ast.parse(alias.strip(), mode="eval").body, stream))
    except (SyntaxError, ValueError, TypeError, LookupError, AttributeError, RecursionError):
        return stream


def _evaluate(node: ast.expr, stream: str) -> Any:
    match node:
        case ast.Name("__stream_name__"):
            return stream
        case ast.BinOp(left, ast.Add(), right):
            return _evaluate(left, stream) + _evaluate(right, stream)
        case ast.Subscript(value, index):
            return _evaluate(value, stream)[ast.literal_eval(index)]
        case ast.Call(ast.Attribute(value, method), arguments) if method in _TEXT_METHODS:
            return getattr(_evaluate(value, stream), method)(*map(ast.literal_eval, arguments))
    return ast.literal_eval(node)
