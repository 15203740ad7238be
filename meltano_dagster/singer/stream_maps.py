"""The `stream_maps` setting, and what the Singer SDK makes of a stream's name and columns by it."""

from __future__ import annotations

import ast
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import translate
from functools import cached_property
from typing import Any

from meltano_dagster.singer.catalog import Column, Json, properties_of, takes_more

DROP = (None, "__NULL__")
DIRECTIVES = ("__alias__", "__else__", "__filter__", "__key_properties__", "__source__")

_WILDCARD = re.compile(r"[*?]|\[!?\]?[^\]]*\]")
_TEXT_METHODS = frozenset(
    {"lower", "upper", "title", "capitalize", "strip", "lstrip", "rstrip", "replace"}
    | {"removeprefix", "removesuffix", "split", "rsplit", "partition", "rpartition"}
)
# What an expression can name besides the record's columns.
_BUILT_IN = frozenset(
    {"_", "record", "self", "config", "fake", "Faker", "datetime", "json"}
    | {"__stream_name__", "__original_stream_name__"}
)
_HASHES = ("md5", "sha256")
# The expressions from whose text the SDK takes a column's type.
_TYPED = re.compile(r"(?:str|int|float|bool|json\.dumps)\(|datetime\.date|.*\.date\(\)$|'.*'$")
_MASK = re.compile(r"\*\*|xxx|redacted|masked", re.IGNORECASE)
_BLANK = re.compile(
    r"[x0\W]*|.*@example\.\w+|\W*(?:|xx+|n/?a|none|null|redacted|masked|hidden|removed|deleted|"
    r"secret|private|pii|anon\w*|obfuscated|scrubbed)(?:@.*|\W*)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Shape:
    """A stream as it reaches a plugin that maps it: its name, and the schema of each column."""

    name: str
    properties: Mapping[str, Json]
    is_open: bool = False
    """Whether its records may hold columns that the schema does not list."""
    removed: frozenset[str] = frozenset()
    """Columns of the source that were left out on the way."""
    other_name: str | None = None
    """A catalog gives a stream an ID and a name, and only a message tells which the tap uses."""
    is_sent: bool = False
    """Whether `name` comes from a message."""
    is_unlisted: bool = False
    """Whether the tap's catalog lacks it, so that it may be any of the catalog's streams."""
    is_selected: bool = True
    is_new: bool = False
    """Whether the stream has appeared at the source since the last load."""
    new_columns: frozenset[str] = frozenset()

    @classmethod
    def of(cls, name: str, schema: Any, **more: Any) -> Shape:
        properties = dict(properties_of(schema))
        return cls(name, properties, not properties or takes_more(schema), **more)


@dataclass(frozen=True)
class Rule:
    """One column's line in a stream's map: an expression that gives its value, or a null."""

    column: str
    expression: Any

    @property
    def drops(self) -> bool:
        return self.expression in DROP

    @cached_property
    def copies(self) -> str | None:
        """The column whose value it gives unchanged, if that is all that it does."""
        if isinstance(self._tree, ast.Name) and self._tree.id == "self":
            return self.column
        return _column_in(self._tree)

    @cached_property
    def reads(self) -> frozenset[str]:
        """The columns without which it cannot be worked out."""
        nodes = self._nodes
        called = {id(node.func) for node in nodes if isinstance(node, ast.Call)}
        bound = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
        names = {_column_in(node) for node in nodes if id(node) not in called}
        return frozenset(name for name in names if name and name not in bound)

    @property
    def hides(self) -> bool:
        """Whether the values of a column of its name would not pass as they are."""
        return self.copies != self.column

    @cached_property
    def blanks(self) -> bool:
        """Whether it gives a made-up value or a placeholder, as only masking does."""
        if isinstance(tree := self._tree, ast.Constant):
            is_text = isinstance(tree.value, str)
            return bool(_BLANK.fullmatch(str(tree.value))) if is_text else tree.value is None
        return "fake" in self._names

    @cached_property
    def disguises(self) -> bool:
        """Whether it hashes a value, or puts a mask such as `***` on it."""
        texts = (str(node.value) for node in self._nodes[1:] if isinstance(node, ast.Constant))
        is_masked = any(map(_MASK.search, texts))
        return is_masked or not self._names.isdisjoint(_HASHES)

    @cached_property
    def is_scalar(self) -> bool:
        """Whether its value is sure to be no object, whatever type the SDK declares."""
        if isinstance(tree := self._tree, ast.Call):
            return ast.unparse(tree.func) in _HASHES
        return isinstance(tree, ast.Constant | ast.JoinedStr)

    @cached_property
    def needs_its_column(self) -> bool:
        """Whether it can only be there to hide a column of its own name."""
        used = {*self.reads, *map(_column_if_there, self._nodes)}
        is_own = self.column in used or "self" in self._names
        return self.drops or (is_own and (self.disguises or self.blanks))

    @cached_property
    def _nodes(self) -> list[ast.AST]:
        return list(ast.walk(self._tree)) if self._tree else []

    @cached_property
    def _names(self) -> frozenset[str]:
        return frozenset(node.id for node in self._nodes if isinstance(node, ast.Name))

    @cached_property
    def _tree(self) -> ast.expr | None:
        return None if self.drops else _parsed(self.expression)


@dataclass(frozen=True, eq=False)
class StreamMap:
    """One key of `stream_maps`. With `__source__` it adds a copy, and leaves the original be."""

    key: str
    source: str
    drops_stream: bool = False
    directives: Mapping[str, Any] = field(default_factory=dict)
    rules: Mapping[str, Rule] = field(default_factory=dict)

    @classmethod
    def read(cls, key: str, definition: Any) -> StreamMap:
        if not isinstance(definition, Mapping):
            return cls(key, key, drops_stream=definition in DROP)
        return cls(
            key,
            str(definition.get("__source__", key)),
            directives={k: v for k, v in definition.items() if k in DIRECTIVES},
            rules={str(k): Rule(str(k), v) for k, v in definition.items() if k not in DIRECTIVES},
        )

    @cached_property
    def expressions(self) -> Mapping[str, Rule]:
        """The rules that give a column a value."""
        return {name: rule for name, rule in self.rules.items() if not rule.drops}

    @property
    def is_copy(self) -> bool:
        return "__source__" in self.directives

    @cached_property
    def is_glob(self) -> bool:
        return _WILDCARD.search(self.source) is not None

    @cached_property
    def drops_other_columns(self) -> bool:
        return self.directives.get("__else__", "keep") in DROP

    @property
    def filters(self) -> bool:
        return self.directives.get("__filter__") is not None

    @property
    def changes_rows(self) -> bool:
        """Whether it does more than rename the stream or choose its key."""
        is_changing = self.drops_stream or self.drops_other_columns or self.filters
        return is_changing or any(rule.hides for rule in self.rules.values())

    def passes(self, column: str) -> bool:
        """Whether a column goes through unchanged without being named."""
        return not (self.drops_stream or self.drops_other_columns or column in self.rules)

    def hides(self, column: str) -> bool:
        if rule := self.rules.get(column):
            return rule.hides
        return self.drops_stream or self.drops_other_columns

    def name_for(self, stream: str) -> str | None:
        """The name that a stream comes out under, or None if only the mapper can tell."""
        alias = self.directives.get("__alias__")
        name = self.key if self.is_copy or alias is None else _alias(alias, stream)
        return stream if name == self.source else name

    def origins(self, columns: Iterable[str]) -> dict[str, str | None]:
        """Each column that comes out, with the one that it is a copy of. None if it is computed."""
        given = dict.fromkeys(columns)
        kept: dict[str, str | None] = {
            c: c for c in given if self.passes(c) or c in self.expressions
        }
        for name, rule in self.expressions.items():
            kept[name] = rule.copies if rule.copies in given else None
        return kept

    def to_flatten(self, properties: Mapping[str, Json]) -> dict[str, Json]:
        """Each column that comes out, with the schema by which the SDK would flatten it.

        A rule's value is flattened only if the SDK declares it an object. It takes the type from
        the column that the rule replaces, or else from one that the expression names bare.
        """
        declared = {} if self.drops_other_columns else dict(properties)
        named = properties if self.drops_other_columns else declared
        for column, rule in self.rules.items():
            if rule.drops:
                declared.pop(column, None)
            elif _TYPED.match(str(rule.expression)):
                declared[column] = {}
            elif rule.expression == "record":
                declared[column] = {"type": "object", "properties": properties}
            else:
                declared[column] = declared.get(column) or named.get(str(rule.expression), {})
        for column, rule in self.expressions.items():
            if rule.is_scalar or not _object_in(declared[column]):
                declared[column] = {}
            elif rule.copies is not None:
                declared[column] = properties.get(rule.copies, {})
        return declared


class Globs:
    """Many patterns, of which those that match a name are found without trying each."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns = patterns
        self._exact: dict[str, list[int]] = defaultdict(list)
        self._by_piece: dict[str, list[int]] = defaultdict(list)
        self._compiled: dict[int, re.Pattern[str]] = {}
        pieces = {}
        for number, pattern in enumerate(patterns):
            self._exact[pattern].append(number)
            if _WILDCARD.search(pattern):
                pieces[number] = set(filter(None, _WILDCARD.split(pattern)))
        uses = Counter(piece for each in pieces.values() for piece in each)
        for number, each in pieces.items():  # A name that matches holds each of its plain pieces.
            self._by_piece[min(each, key=lambda p: (uses[p], -len(p)), default="")].append(number)
        self._lengths = set(map(len, self._by_piece))

    def matching(self, name: str) -> list[int]:
        """The places of the patterns that match, in order."""
        inside = {name[i : i + n] for n in self._lengths for i in range(len(name) - n + 1)}
        candidates = (n for piece in inside for n in self._by_piece.get(piece, ()))
        return sorted({*self._exact.get(name, ()), *(n for n in candidates if self._is(n, name))})

    def _is(self, number: int, name: str) -> bool:
        if number not in self._compiled:
            self._compiled[number] = re.compile(translate(self._patterns[number]))
        return self._compiled[number].match(name) is not None


class StreamMaps:
    """The `stream_maps` in a plugin's config, with the meaning that the Singer SDK gives them."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config = config
        setting = config.get("stream_maps")
        maps = dict(setting) if isinstance(setting, Mapping) else {}
        self.is_given = bool(maps)
        self.default = StreamMap("*", "*", drops_stream=maps.pop("__else__", "keep") in DROP)
        self.entries = [StreamMap.read(str(key), definition) for key, definition in maps.items()]
        depth = config.get("flattening_max_depth") if config.get("flattening_enabled") else 0
        self.flattening_depth = depth if isinstance(depth, int) else 0
        self._separator = str(config.get("flattening_separator") or "__")
        self._globs = Globs([entry.source for entry in self.entries])
        self._matching: dict[str, list[StreamMap]] = {}

    @property
    def changes_rows(self) -> bool:
        return any(entry.changes_rows for entry in (self.default, *self.entries))

    def matching(self, stream: str) -> list[StreamMap]:
        if stream not in self._matching:
            self._matching[stream] = [self.entries[n] for n in self._globs.matching(stream)]
        return self._matching[stream]

    def primary(self, stream: str) -> StreamMap:
        """The key in force for a stream. Keys do not add up: only the last that matches counts."""
        return next((e for e in reversed(self.matching(stream)) if not e.is_copy), self.default)

    def applied(self, stream: str) -> list[StreamMap]:
        """An entry for each form in which a stream leaves the mapper: its own, then its copies."""
        copies = [entry for entry in self.matching(stream) if entry.is_copy]
        return [entry for entry in (self.primary(stream), *copies) if not entry.drops_stream]

    def outputs(self, stream: str) -> list[str]:
        if not self.entries:  # As for most plugins, and this is asked many times for each stream.
            return [] if self.default.drops_stream else [stream]
        return [entry.name_for(stream) or stream for entry in self.applied(stream)]

    def columns(self, stream: str, columns: Iterable[Column]) -> tuple[Column, ...]:
        """The columns of the first of its outputs. Only a run can tell an expression's type."""
        given = {column.name: column for column in columns}
        for entry in self.applied(stream):
            return tuple(
                given[name] if origin == name else Column(name, _type_of(given.get(origin or "")))
                for name, origin in entry.origins(given).items()
            )
        return ()

    def shapes(self, shape: Shape) -> Iterator[Shape]:
        """The streams that one becomes, of those whose names we can work out."""
        for entry in self.applied(shape.name):
            if (name := entry.name_for(shape.name)) is None:
                continue
            origins = entry.origins(shape.properties)
            properties = {c: shape.properties[o] if o else {} for c, o in origins.items()}
            mapped = replace(
                shape,
                name=name,
                other_name=shape.other_name if name == shape.name else None,
                properties=properties,
                is_open=shape.is_open and not entry.drops_other_columns,
                removed=shape.removed | (shape.properties.keys() - {*origins, *origins.values()}),
            )
            if self.flattening_depth > 0:
                nested = entry.to_flatten(shape.properties)
                mapped = self._flattened(replace(mapped, properties=nested))
            yield mapped

    def _flattened(self, shape: Shape) -> Shape:
        """A stream once flattened. The SDK does that last, so only later plugins see it."""
        properties: dict[str, Json] = {}
        is_open, waiting = shape.is_open, [(n, s, 0) for n, s in shape.properties.items()]
        while waiting:
            name, schema, level = waiting.pop()
            if (nested := _object_in(schema)) and level < self.flattening_depth:
                is_open = is_open or takes_more(nested)
                inner = properties_of(nested)
                waiting += [(f"{name}{self._separator}{n}", s, level + 1) for n, s in inner]
            else:
                properties[name] = {}  # What is still nested becomes JSON text.
        paths = {name.replace(".", self._separator) for name in shape.new_columns}
        inside = tuple(f"{path}{self._separator}" for path in paths)
        new = {name for name in properties if name in paths or name.startswith(inside)}
        return replace(
            shape, properties=properties, is_open=is_open, new_columns=shape.new_columns | new
        )


def _object_in(schema: Json) -> Json | None:
    """The schema of the object that the SDK's flattening takes apart, if it does."""
    if "type" in schema:
        return schema if "object" in str(schema["type"]) and "properties" in schema else None
    # Of `anyOf` it keeps the column whole only if the first choice has one of these types alone.
    choices = next(iter(schema.values()), None)
    choices = [c for c in choices if isinstance(c, dict)] if isinstance(choices, list) else []
    if not choices or choices[0].get("type") in ("string", "array", "object"):
        return None
    return next((c for c in choices if "object" in str(c.get("type"))), None)


def _type_of(column: Column | None) -> str:
    return column.type if column else "computed"


def _parsed(expression: Any) -> ast.expr | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python warns of an escape such as '\d'.
            return ast.parse(str(expression).strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _column_in(node: ast.AST | None) -> str | None:
    match node:
        case ast.Name(name) if name not in _BUILT_IN:
            return name
        case ast.Subscript(ast.Name("_" | "record"), ast.Constant(str(name))):
            return name
    return None


def _column_if_there(node: ast.AST) -> str | None:
    match node:
        case ast.Call(ast.Attribute(ast.Name("_" | "record"), "get"), [ast.Constant(name), *_]):
            return str(name)
    return None


def _alias(alias: Any, stream: str) -> str | None:
    """The name that an alias gives: it is an expression in `__stream_name__`, or else a name."""
    try:
        if (tree := _parsed(alias)) is not None:
            return str(_evaluate(tree, stream))
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        pass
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
