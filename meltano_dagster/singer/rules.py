"""The rules that shape a catalog: the `select`, `select_filter`, `metadata` and `schema` extras."""

from __future__ import annotations

import copy
import fnmatch
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple, cast

from meltano_dagster.errors import ConfigurationError
from meltano_dagster.project.keys import split_name, unescape
from meltano_dagster.singer.catalog import (
    Catalog,
    CatalogEntry,
    Json,
    MetadataEntry,
    own_metadata,
    properties_of,
    takes_more,
)

_GLOB_CHARACTERS = re.compile(r"[*?\[]")


class Pattern(NamedTuple):
    """One entry of `select`: `[!]stream[.property[.nested]]`, where each part is a glob."""

    stream: str
    path: tuple[str, ...]
    excludes: bool

    @classmethod
    def parse(cls, text: Any) -> Pattern:
        if not isinstance(text, str):
            raise ConfigurationError(
                f"{text!r} is not a selection pattern.", "Write each as text: stream.property."
            )
        stream, *path = map(unescape, split_name(text.removeprefix("!")))
        return cls(stream, tuple(path) if any(path) else ("*",), text.startswith("!"))


class Rule(NamedTuple):
    """A value for one key of the metadata: of the properties at `path`, or else of the stream."""

    stream: str
    path: tuple[str, ...]
    key: str
    value: Any


def select_rules(patterns: Iterable[Any]) -> list[Rule]:
    """The rules of a `select`.

    Nothing is selected unless a pattern says so, and an exclusion wins wherever it stands.
    """
    rules = []
    parsed = sorted(map(Pattern.parse, patterns), key=lambda pattern: pattern.excludes)
    for stream, path, excludes in [Pattern("*", ("*",), True), *parsed]:
        if excludes:
            paths = [(), path] if path == ("*",) else [path]
        else:
            paths = [path[:end] for end in range(len(path) + 1)]
        rules += [Rule(stream, each, "selected", not excludes) for each in paths]
    return rules


def metadata_rules(metadata: Mapping[str, Any]) -> list[Rule]:
    def leaves(node: Mapping[str, Any], path: tuple[str, ...]) -> Iterator[tuple[Any, ...]]:
        for key, value in node.items():
            if isinstance(value, Mapping) and value:
                yield from leaves(value, (*path, key))
            else:
                yield path, key, value

    return [
        Rule(stream, *leaf)
        for stream, node in _by_stream(metadata, "metadata").items()
        for leaf in leaves(node, ())
    ]


def apply_rules(catalog: Catalog, rules: Sequence[Rule]) -> None:
    """Set the catalog's metadata by the rules, of which later ones win.

    Streams that match the same rules share the work for a property's name.
    """
    numbers_for = _index([rule.stream for rule in rules])
    numbers_at = _index([_joined(rule.path) for rule in rules])

    @cache
    def numbers_of(*breadcrumb: Any) -> frozenset[int]:
        return frozenset(numbers_at(".".join(map(str, breadcrumb))))

    @cache
    def rules_by_breadcrumb(numbers: tuple[int, ...]) -> Callable[..., list[Rule]]:
        @cache
        def matching(*breadcrumb: Any) -> list[Rule]:
            return [rules[n] for n in filter(numbers_of(*breadcrumb).__contains__, numbers)]

        return matching

    for stream in catalog["streams"]:
        matching = rules_by_breadcrumb(numbers_for(stream["tap_stream_id"]))
        for rule in matching():  # Older taps read these from the stream, not from its metadata.
            cast(Json, stream)[rule.key.replace("-", "_")] = rule.value
        for entry in _complete_metadata(stream):
            metadata = entry["metadata"]
            for _, _, key, value in matching(*entry["breadcrumb"]):
                if not (
                    value is True
                    and key == "selected"
                    and metadata.get("inclusion") == "unsupported"
                ):
                    metadata[key] = value


def apply_schema(catalog: Catalog, schemas: Mapping[str, Any]) -> None:
    """Replace the schema of each property that is named, adding one that was not discovered."""
    for pattern, properties in _by_stream(schemas, "schema").items():
        if wrong := [name for name, each in properties.items() if not isinstance(each, Mapping)]:
            raise ConfigurationError(
                f"An extractor's `schema` must hold a JSON schema for '{pattern}.{wrong[0]}'.",
                "Write it as {type: [string, 'null']}, for example.",
            )
        matches = _glob(pattern)
        for stream in catalog["streams"]:
            if matches(stream["tap_stream_id"]):
                schema = stream.setdefault("schema", {"type": "object"})
                for name, replacement in properties.items():
                    if not _GLOB_CHARACTERS.search(name):
                        schema.setdefault("properties", {}).setdefault(name, {})
                    _replace_schemas(schema, (), _glob(_joined((name,))), replacement)


def filtered(names: Iterable[str], select_filter: Iterable[Any]) -> set[str]:
    """The streams that a `select_filter` lets through."""
    patterns = [Pattern.parse(text) for text in select_filter]
    wanted = [_glob(pattern.stream) for pattern in patterns if not pattern.excludes]
    unwanted = [_glob(pattern.stream) for pattern in patterns if pattern.excludes]
    return {
        name
        for name in names
        if (not wanted or any(matches(name) for matches in wanted))
        and not any(matches(name) for matches in unwanted)
    }


def narrowed(catalog: Catalog, keep: Collection[str]) -> Catalog:
    """A catalog in which no stream but these is selected. The one given stays as it was."""
    streams = [
        stream if stream["tap_stream_id"] in keep else _deselected(stream)
        for stream in catalog["streams"]
    ]
    return {**catalog, "streams": streams}


def unmatched_patterns(catalog: Catalog, patterns: Iterable[Any]) -> list[str]:
    """The `select` patterns that name no stream, or no property of the streams that they name."""
    texts = [text for text in patterns if text != "*.*"]
    parsed = [Pattern.parse(text) for text in texts]
    index, unmatched = PatternIndex(parsed), set(range(len(parsed)))
    whole = {number for number in unmatched if parsed[number].path == ("*",)}
    for stream in catalog["streams"]:
        if not unmatched:
            break
        numbers = index.numbers_for(stream["tap_stream_id"]) & unmatched
        unmatched -= numbers & whole
        for each in index.within(stream.get("schema"), numbers - whole):
            # A tap chooses among properties alone. Only an exclusion is carried out further in.
            if each.kind is ColumnKind.PROPERTY or (
                parsed[each.number].excludes and each.kind is not ColumnKind.UNLISTED
            ):
                unmatched.discard(each.number)
    return [texts[number] for number in sorted(unmatched)]


class ColumnKind(Enum):
    """How a schema has a column that a pattern names."""

    PROPERTY = auto()
    IN_A_LIST = auto()
    UNDESCRIBED = auto()
    """Inside an object of whose properties the schema says nothing, such as a JSON column."""
    UNLISTED = auto()
    """Beside the listed properties, where the schema allows more."""


class ColumnMatch(NamedTuple):
    """A column that the pattern with this number names."""

    number: int
    column: str
    kind: ColumnKind


class PatternIndex:
    """An index of `select` patterns, which finds the columns that each names, by its number."""

    def __init__(self, patterns: Sequence[Pattern]) -> None:
        self._patterns = patterns
        self._for_stream = cache(_index([each.stream for each in patterns]))
        numbers_at = _index([_joined(each.path) for each in patterns])
        self._at = cache(lambda path: numbers_at(_joined(path)))
        self._globs = {n for n, each in enumerate(patterns) if is_glob("".join(each.path))}
        self._below: dict[tuple[str, ...], list[int]] = {}
        for number, each in enumerate(patterns):
            for end in range(len(each.path)):
                self._below.setdefault(each.path[:end], []).append(number)

    def numbers_for(self, stream: str) -> set[int]:
        return set(self._for_stream(stream))

    def within(
        self,
        schema: Any,
        numbers: Set[int],
        path: tuple[str, ...] = (),
        kind: ColumnKind = ColumnKind.PROPERTY,
    ) -> Iterator[ColumnMatch]:
        if not numbers:
            return
        if isinstance(schema, dict) and "items" in schema and "properties" not in schema:
            yield from self.within(schema["items"], numbers, path, ColumnKind.IN_A_LIST)
            return
        properties = dict(properties_of(schema))
        names: Iterable[str] = properties
        if not path and self._globs.isdisjoint(numbers):  # No other column can match.
            names = filter({self._patterns[n].path[0] for n in numbers}.__contains__, properties)
        for name in names:
            inner, child = (*path, name), properties[name]
            for number in filter(numbers.__contains__, self._at(inner)):
                yield ColumnMatch(number, ".".join(inner), kind)
            if inner in self._below or "properties" in child or "items" in child:
                yield from self.within(child, numbers, inner, kind)
        if path in self._below and takes_more(schema):
            kind = ColumnKind.UNDESCRIBED if path and not properties else ColumnKind.UNLISTED
            for number in filter(numbers.__contains__, self._below[path]):
                rest = self._patterns[number].path[len(path) :]
                if path and rest == ("*",):
                    yield ColumnMatch(number, ".".join(path), kind)
                elif rest[0] not in properties and not is_glob("".join(rest)):
                    yield ColumnMatch(number, ".".join((*path, *rest)), kind)


def is_glob(pattern: str) -> bool:
    return _GLOB_CHARACTERS.search(pattern) is not None


def _index(patterns: Sequence[str]) -> Callable[[str], tuple[int, ...]]:
    """For a name, the numbers of the patterns that match. Most are no globs, and are looked up."""
    by_pattern: dict[str, list[int]] = {}
    for number, pattern in enumerate(patterns):
        by_pattern.setdefault(pattern, []).append(number)
    globs = [(_glob(p), by_pattern.pop(p)) for p in list(by_pattern) if _GLOB_CHARACTERS.search(p)]

    def numbers_for(name: str) -> tuple[int, ...]:
        globbed = (number for matches, numbers in globs if matches(name) for number in numbers)
        return tuple(sorted([*by_pattern.get(name, ()), *globbed]))

    return numbers_for


def _deselected(stream: CatalogEntry) -> CatalogEntry:
    entries = stream.get("metadata") or []
    own = own_metadata(stream)
    metadata: list[MetadataEntry] = [
        {"breadcrumb": [], "metadata": {**own, "selected": False}},
        *(entry for entry in entries if entry["breadcrumb"]),
    ]
    changed: CatalogEntry = {**stream, "selected": False, "metadata": metadata}
    if "selected" in stream.get("schema", {}):
        changed["schema"] = {**stream["schema"], "selected": False}
    return changed


def _complete_metadata(stream: CatalogEntry) -> list[MetadataEntry]:
    """Give every property an entry. One that the tap did not describe is always sent."""
    entries = stream.get("metadata") or []
    stream["metadata"] = entries
    properties = stream.get("schema", {}).get("properties")
    # Most taps describe each column, and most columns have no properties of their own.
    if isinstance(properties, dict) and _are_all_described(properties, entries):
        return entries
    described = {tuple(entry["breadcrumb"][1::2]) for entry in entries}
    for path in [(), *_paths(stream.get("schema"))]:
        if path not in described:
            inclusion = "automatic" if len(path) <= 1 else "available"
            breadcrumb = [word for name in path for word in ("properties", name)]
            entries.append({"breadcrumb": breadcrumb, "metadata": {"inclusion": inclusion}})
    return entries


def _are_all_described(properties: Json, entries: Sequence[MetadataEntry]) -> bool:
    breadcrumbs = [entry["breadcrumb"] for entry in entries]
    return (
        [] in breadcrumbs
        and properties.keys() <= {each[1] for each in breadcrumbs if len(each) == 2}
        and not [c for c in properties.values() if type(c) is dict and "properties" in c]
    )


def _paths(schema: Any, parent: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    for name, child in properties_of(schema):
        yield (*parent, name)
        if "properties" in child:
            yield from _paths(child, (*parent, name))


def _replace_schemas(
    schema: Json, parent: tuple[str, ...], matches: Callable[[str], Any], replacement: Any
) -> None:
    for name, child in list(properties_of(schema)):
        if matches(_joined((*parent, name))):
            schema["properties"][name] = copy.deepcopy(replacement)
        else:
            _replace_schemas(child, (*parent, name), matches, replacement)


def _by_stream(extra: Any, name: str) -> Mapping[str, Mapping[str, Any]]:
    if not isinstance(extra, Mapping) or not all(
        isinstance(node, Mapping | None) for node in extra.values()
    ):
        raise ConfigurationError(
            f"An extractor's `{name}` must hold a mapping for each stream.",
            f"Write it as {name}: {{STREAM: {{KEY: VALUE}}}}, with '*' for every stream.",
        )
    return {stream: node for stream, node in extra.items() if node}


def _joined(path: Sequence[str]) -> str:
    """A path as globs match it: joined, so that `*` takes in nested properties too."""
    return ".".join(f"properties.{name}" for name in path)


def _glob(pattern: str) -> Callable[[str], Any]:
    if _GLOB_CHARACTERS.search(pattern):
        return re.compile(fnmatch.translate(pattern)).match
    return pattern.__eq__
