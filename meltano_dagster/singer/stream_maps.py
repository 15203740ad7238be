"""A plugin's maps, read from the Singer SDK's `stream_maps` or transform-field's `transformations`.

The config says which key is in force for a stream, and which columns its rules name. What it does
not say, the names that an expression or flattening gives, is asked of the plugin's own code.
"""

from __future__ import annotations

import ast
import glob
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from fnmatch import translate
from functools import cached_property
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from meltano_dagster.singer.catalog import Column, Json, properties_of

DROP = (None, "__NULL__")
DIRECTIVES = ("__alias__", "__else__", "__filter__", "__key_properties__", "__source__")

Ask = Callable[[str, Json], "Sequence[tuple[str, Json]] | None"]
"""The names and schemas that a plugin makes of a stream's, or None if it cannot be asked."""

_WILDCARD = re.compile(r"[*?]|\[!?\]?[^\]]*\]")
_RECORD = ("_", "record")
_HASHES = ("md5", "sha256")  # All that the SDK has.
# What an expression can name besides the record's columns.
_BUILT_IN = frozenset(
    {*_RECORD, "self", "config", "fake", "Faker", "datetime", "json"}
    | {"__stream_name__", "__original_stream_name__"}
)


class Shape(Struct, frozen=True):
    """A stream as it reaches a plugin that maps it: its name, and the schema of each column."""

    name: str
    origin: str
    """The ID of the source's stream that it comes from."""
    properties: Mapping[str, Json]
    is_open: bool = False
    """Whether its records may hold columns that the schema does not list."""
    removed: frozenset[str] = frozenset()
    """Columns of the source that were left out on the way."""
    is_selected: bool = True
    is_new: bool = False
    """Whether it has appeared at the source since the last load."""
    new_columns: frozenset[str] = frozenset()
    """Those that have appeared since then, or that hold a property which has."""
    keys: Collection[str] = ()

    def lists(self, path: Sequence[str]) -> bool:
        """Whether its schema lists a column, or a property inside one."""
        schema: Json | None = self.properties.get(path[0])
        for name in path[1:]:
            schema = dict(properties_of(schema)).get(name)
        return schema is not None or path[0] in self.removed


class Rule(Struct, frozen=True, dict=True):
    """One column's line in a stream's map: an expression that gives its value, or a null."""

    column: str
    expression: Any
    paths: tuple[tuple[str, ...], ...] = ()
    """What else it does nothing without: transform-field's `field_paths`, and those of `when`."""

    @property
    def drops(self) -> bool:
        return self.expression in DROP

    @property
    def hides(self) -> bool:
        """Whether the values of a column of its name would not pass as they are."""
        return self.copies != self.column

    @cached_property
    def copies(self) -> str | None:
        """The column whose value it gives unchanged, if that is all that it does."""
        tree = next(iter(self._nodes), None)
        return self.column if _is_name(tree, "self") else _column_in(tree)

    @cached_property
    def needs(self) -> frozenset[str]:
        """The columns without which it cannot be worked out."""
        nodes = self._nodes
        called = {id(node.func) for node in nodes if isinstance(node, ast.Call)}
        bound = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
        names = {_column_in(node) for node in nodes if id(node) not in called}
        return frozenset(name for name in names if name and name not in bound)

    @cached_property
    def reads(self) -> frozenset[str]:
        """The columns that its expression names, if only as in `record.get('email')`."""
        return self.needs.union(filter(None, map(_column_if_there, self._nodes)))

    @cached_property
    def hashes(self) -> str | None:
        """The column of which it gives a hash, if it reads only that one."""
        calls = (node.func for node in self._nodes if isinstance(node, ast.Call))
        is_hash = any(_is_name(function, *_HASHES) for function in calls)
        return next(iter(self.reads)) if is_hash and len(self.reads) == 1 else None

    @cached_property
    def reads_all(self) -> bool:
        """Whether it takes the record as a whole, as `json.dumps(record)` does."""
        return not self.reads and any(_is_name(node, *_RECORD) for node in self._nodes)

    @cached_property
    def _nodes(self) -> list[ast.AST]:
        tree = None if self.drops else _parsed(self.expression)
        return list(ast.walk(tree)) if tree else []


class StreamMap(Struct, frozen=True, eq=False, dict=True):
    """One key of the maps. With `__source__` it adds a copy, and leaves the original be."""

    key: str
    source: str
    """The glob of the streams that it is for."""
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

    @property
    def is_empty(self) -> bool:
        return not (self.drops_stream or self.directives or self.rules)

    @cached_property
    def is_glob(self) -> bool:
        return _WILDCARD.search(self.source) is not None

    @cached_property
    def is_allow_list(self) -> bool:
        """Whether it lets through only the columns that it names."""
        return self.directives.get("__else__", "keep") in DROP

    @property
    def filters(self) -> bool:
        return self.directives.get("__filter__") is not None

    @property
    def changes_rows(self) -> bool:
        """Whether it does more than rename the stream or choose its key."""
        is_changing = self.drops_stream or self.is_allow_list or self.filters
        return is_changing or any(rule.hides for rule in self.rules.values())

    @property
    def computes_name(self) -> bool:
        return "__stream_name__" in str(self.directives.get("__alias__"))

    def passes(self, column: str) -> bool:
        """Whether a column goes through unchanged without being named."""
        return not (self.drops_stream or self.is_allow_list or column in self.rules)

    def hides(self, column: str) -> bool:
        if rule := self.rules.get(column):
            return rule.hides
        return self.drops_stream or self.is_allow_list

    def name_for(self, stream: str) -> str:
        """The name that a stream comes out under, unless it `computes_name`."""
        alias = self.directives.get("__alias__")
        if self.is_copy and self.key != self.source:
            return self.key
        if alias is None or self.computes_name:
            return stream
        tree = _parsed(alias)
        return str(tree.value if isinstance(tree, ast.Constant) else alias)

    def origins(self, columns: Iterable[str]) -> dict[str, str | None]:
        """Each column that comes out, with the one that it is a copy of. None if it is computed."""
        given = dict.fromkeys(columns)
        kept: dict[str, str | None] = {
            c: c for c in given if self.passes(c) or c in self.expressions
        }
        for name, rule in self.expressions.items():
            kept[name] = rule.copies if rule.copies in given else None
        return kept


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
    """The maps in a plugin's config. `ask` reaches the plugin's own code, where a run can."""

    def __init__(self, config: Mapping[str, Any], ask: Ask = lambda _name, _schema: None) -> None:
        self.config = config
        setting = config.get("stream_maps")
        maps = dict(setting) if isinstance(setting, Mapping) else {}
        self.default = StreamMap("*", "*", drops_stream=maps.pop("__else__", "keep") in DROP)
        self.entries = [StreamMap.read(str(key), definition) for key, definition in maps.items()]
        self.is_readable = "stream_maps" in config
        """Whether the config is of a kind that we know."""
        if not self.is_readable and (fields := _transform_field(config.get("transformations"))):
            self.entries, self.is_readable = fields, True
        self.is_given = bool(self.entries) or self.default.drops_stream
        self.flattens = bool(
            config.get("flattening_enabled") and config.get("flattening_max_depth")
        )
        self._ask = ask
        self._globs = Globs([entry.source for entry in self.entries])
        self._matching: dict[str, list[StreamMap]] = {}
        self._outputs: dict[str, list[str]] = {}

    @property
    def changes_rows(self) -> bool:
        return any(entry.changes_rows for entry in (self.default, *self.entries))

    @property
    def computes(self) -> bool:
        """Whether it works out an expression on each record's values, which may raise."""
        return any(entry.expressions or entry.filters for entry in self.entries)

    @cached_property
    def knows_names(self) -> bool:
        """Whether `outputs` are the names that the plugin gives."""
        is_written = not any(entry.computes_name for entry in self.entries)
        return self.is_readable and (is_written or self._names_asked("stream") is not None)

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
        """The name of each of those forms."""
        if not self.entries:  # As for most plugins, and this is asked many times for each stream.
            return [] if self.default.drops_stream else [stream]
        if stream not in self._outputs:
            applied = self.applied(stream)
            is_computed = any(entry.computes_name for entry in applied)
            asked = self._names_asked(stream) if is_computed else None
            self._outputs[stream] = asked or [entry.name_for(stream) for entry in applied]
        return self._outputs[stream]

    def columns(self, stream: str, columns: Iterable[Column]) -> tuple[Column, ...]:
        """The columns of the first of its outputs. Only a run can tell an expression's type."""
        given = {column.name: column for column in columns}
        for entry in self.applied(stream):
            return tuple(
                given[name] if origin == name else Column(name, _type_of(given.get(origin or "")))
                for name, origin in entry.origins(given).items()
            )
        return ()

    def shapes(self, shape: Shape) -> tuple[list[Shape], bool]:
        """The streams that one becomes, and whether that is known or only assumed."""
        if not (self.is_given or self.flattens):
            return [shape], True
        applied = self.applied(shape.name)
        needs_asking = self.flattens or any(entry.computes_name for entry in applied)
        schema = {"type": "object", "properties": dict(shape.properties)}
        answer = self._ask(shape.name, schema) if needs_asking else None
        shapes = [_mapped(shape, entry) for entry in applied]
        if answer is None:
            return shapes, not needs_asking
        return [_as_answered(s, *each) for s, each in zip(shapes, answer, strict=True)], True

    def _names_asked(self, stream: str) -> list[str] | None:
        # The SDK refuses a schema that lacks the key which the maps choose.
        keys = (each.directives.get("__key_properties__") or () for each in self.matching(stream))
        properties = {name: {"type": "string"} for key in keys for name in key}
        answer = self._ask(stream, {"type": "object", "properties": properties})
        return None if answer is None else [name for name, _ in answer]


def _mapped(shape: Shape, entry: StreamMap) -> Shape:
    """A stream after the rules of one key."""
    origins = entry.origins(shape.properties)
    is_whole_record = any(rule.reads_all for rule in entry.expressions.values())
    return replace(
        shape,
        name=entry.name_for(shape.name),
        properties={c: shape.properties[origin] if origin else {} for c, origin in origins.items()},
        is_open=shape.is_open and (is_whole_record or not entry.is_allow_list),
        removed=shape.removed | (shape.properties.keys() - {*origins, *origins.values()}),
        new_columns=frozenset(c for c, origin in origins.items() if origin in shape.new_columns),
    )


def _as_answered(shape: Shape, name: str, schema: Json) -> Shape:
    """The same with the plugin's word on it. What flattening makes of a new column is new too."""
    properties = dict(properties_of(schema))
    taken_apart = tuple(shape.new_columns - properties.keys())
    new = shape.new_columns | {column for column in properties if column.startswith(taken_apart)}
    return replace(shape, name=name, properties=properties, new_columns=new)


def _transform_field(transformations: Any) -> list[StreamMap]:
    """The keys that transform-field's config amounts to. It has no globs, and adds no column."""
    rules: dict[str, dict[str, Rule]] = defaultdict(dict)
    try:
        for each in transformations:
            own, column = rules[str(each["tap_stream_name"])], str(each["field_id"])
            inside = [f"{column}/{path}" for path in each.get("field_paths") or ()]
            tested = [f"{c['column']}/{c.get('field_path', '')}" for c in each.get("when") or ()]
            paths = [tuple(filter(None, path.split("/"))) for path in (*inside, *tested)]
            earlier = own[column].paths if column in own else ()
            own[column] = Rule(column, "masked(self)", (*earlier, *paths))
    except (TypeError, KeyError, AttributeError):  # It is some other plugin's setting.
        return []
    return [StreamMap(key, glob.escape(key), rules=each) for key, each in rules.items()]


def _type_of(column: Column | None) -> str:
    return column.type if column else "computed"


def _parsed(expression: Any) -> ast.expr | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python warns of an escape such as '\d'.
            return ast.parse(str(expression).strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _is_name(node: ast.AST | None, *names: str) -> bool:
    return isinstance(node, ast.Name) and node.id in names


def _column_in(node: ast.AST | None) -> str | None:
    match node:
        case ast.Name(name) if name not in _BUILT_IN:
            return name
        case ast.Subscript(ast.Name("_" | "record"), ast.Constant(str(name))):
            return name
        case ast.Attribute(ast.Name("_" | "record"), name):
            return name
    return None


def _column_if_there(node: ast.AST) -> str | None:
    match node:
        case ast.Call(ast.Attribute(ast.Name("_" | "record"), "get"), [ast.Constant(name), *_]):
            return str(name)
    return None
