"""What a mapping's `stream_maps` does to the names and columns of streams."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from meltano_dagster.singer.catalog import Column

DROP = (None, "__NULL__")
_TEXT_METHODS = frozenset(
    {"lower", "upper", "title", "capitalize", "strip", "lstrip", "rstrip", "replace"}
    | {"removeprefix", "removesuffix", "split", "rsplit", "partition", "rpartition"}
)


@dataclass(frozen=True)
class StreamMap:
    """One key of `stream_maps`. With `__source__` it adds a copy, and leaves the original be."""

    key: str
    source: str
    is_copy: bool = False
    drops_stream: bool = False
    drops_other_columns: bool = False
    alias: Any = None
    expressions: tuple[tuple[str, Any], ...] = ()

    @classmethod
    def read(cls, key: str, definition: Any) -> StreamMap:
        if not isinstance(definition, Mapping):
            return cls(key, key, drops_stream=definition in DROP)
        return cls(
            key,
            str(definition.get("__source__", key)),
            is_copy="__source__" in definition,
            drops_other_columns=definition.get("__else__", "keep") in DROP,
            alias=definition.get("__alias__"),
            expressions=tuple((str(k), v) for k, v in definition.items() if not _is_option(k)),
        )

    def matches(self, stream: str) -> bool:
        return stream == self.source or fnmatchcase(stream, self.source)

    def name_for(self, stream: str) -> str | None:
        """None for an alias that only the mapper can work out."""
        name = self.key if self.is_copy or self.alias is None else _alias(self.alias, stream)
        return stream if name == self.source else name

    def columns(self, columns: Iterable[Column]) -> tuple[Column, ...]:
        """Only a run can tell the type of an expression."""
        given = {column.name: column for column in columns}
        kept = {} if self.drops_other_columns else dict(given)
        for name, expression in self.expressions:
            if expression in DROP:
                kept.pop(name, None)
            else:
                source = given.get(str(expression))
                kept[name] = Column(name, source.type if source else "computed")
        return tuple(kept.values())


class StreamMaps:
    """The `stream_maps` setting, with the meaning that the Singer SDK gives it."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        setting = config.get("stream_maps")
        maps = dict(setting) if isinstance(setting, Mapping) else {}
        self.is_given = bool(maps)
        self._default = StreamMap("*", "*", drops_stream=maps.pop("__else__", "keep") in DROP)
        self.entries = [StreamMap.read(str(key), definition) for key, definition in maps.items()]

    def maps(self, stream: str) -> bool:
        return any(entry.matches(stream) for entry in self.entries)

    def primary(self, stream: str) -> StreamMap:
        """Keys do not add up: the last one that matches a stream is the only one that counts."""
        matching = (e for e in reversed(self.entries) if not e.is_copy and e.matches(stream))
        return next(matching, self._default)

    def applied(self, stream: str) -> list[StreamMap]:
        """An entry for each form in which a stream leaves the mapper: its own, then its copies."""
        copies = [entry for entry in self.entries if entry.is_copy and entry.matches(stream)]
        return [entry for entry in (self.primary(stream), *copies) if not entry.drops_stream]

    def outputs(self, stream: str) -> list[str]:
        return [entry.name_for(stream) or stream for entry in self.applied(stream)]

    def columns(self, stream: str, columns: Iterable[Column]) -> tuple[Column, ...]:
        """The columns of the first of its outputs."""
        return next((entry.columns(columns) for entry in self.applied(stream)), ())


def _is_option(key: Any) -> bool:
    return key in ("__alias__", "__else__", "__filter__", "__key_properties__", "__source__")


def _alias(alias: Any, stream: str) -> str | None:
    """An alias is an expression in `__stream_name__`, or else a name."""
    try:
        return str(_evaluate(ast.parse(str(alias).strip(), mode="eval").body, stream))
    except (SyntaxError, ValueError, TypeError, LookupError, AttributeError, RecursionError):
        return None if "__stream_name__" in str(alias) else str(alias)


def _evaluate(node: ast.expr | None, stream: str) -> Any:
    match node:
        case None:
            return None
        case ast.Name("__stream_name__"):
            return stream
        case ast.BinOp(left, ast.Add(), right):
            return _evaluate(left, stream) + _evaluate(right, stream)
        case ast.Subscript(value, index):
            return _evaluate(value, stream)[_evaluate(index, stream)]
        case ast.Slice(lower, upper, step):
            return slice(*(_evaluate(bound, stream) for bound in (lower, upper, step)))
        case ast.JoinedStr(parts):
            return "".join(str(_evaluate(part, stream)) for part in parts)
        case ast.FormattedValue(value, -1, None):
            return _evaluate(value, stream)
        case ast.Call(ast.Attribute(value, method), arguments, []) if method in _TEXT_METHODS:
            return getattr(_evaluate(value, stream), method)(*map(ast.literal_eval, arguments))
    return ast.literal_eval(node)
