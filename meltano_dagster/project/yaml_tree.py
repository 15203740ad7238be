"""A YAML text as a tree that knows where each value is written, aliases and merge keys included."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError, events
from ruamel.yaml.nodes import ScalarNode

from meltano_dagster.errors import ConfigurationError, Location

MAX_DEPTH = 100
MAX_VALUES = 2_000_000  # With every alias expanded.
MERGE_KEY = object()

_TAG = "tag:yaml.org,2002:"
_CONSTRUCTED_TAGS = {f"{_TAG}{name}" for name in ("null", "bool", "int", "float")}
GAP = re.compile(r"(?:\s|#[^\r\n]*(?![^\r\n]))*")
_PROPERTIES = re.compile(rf"(?:{GAP.pattern}[&!][^\s,\[\]{{}}]*)*")


@dataclass(eq=False)
class Node:
    """A value, written from `start`, where its anchor or tag begins, to `end`."""

    start: int
    end: int
    data: Any = None
    anchor: str | None = None
    style: str | None = None  # A scalar's quote or block indicator; None if it is plain.
    flow: bool = False
    entries: list[Entry] = field(default_factory=list)
    target: Node | None = None  # What an alias stands for.
    aliases: list[Node] = field(default_factory=list)
    place: Entry | None = None  # The entry of which it is the key or the value.
    size: int = 1
    height: int = 0

    @property
    def is_block(self) -> bool:
        return bool(self.entries) and not self.flow

    def walk(self) -> Iterator[Node]:
        yield self
        for entry in self.entries:
            yield from entry.walk()

    def entry(self, key: object) -> Entry | None:
        """The entry that is written in this very collection."""
        if isinstance(self.data, list):
            return self.entries[key] if isinstance(key, int) else None
        return next((entry for entry in self.entries if entry.name == key), None)

    def inherited(self) -> dict[Any, Entry]:
        """The entries that a mapping's merge key offers, whether or not it overrides them."""
        offered: dict[Any, Entry] = {}
        if isinstance(self.data, dict) and (merge := self.entry(MERGE_KEY)):
            value = merge.value.target or merge.value
            sources = [e.value for e in value.entries] if isinstance(value.data, list) else [value]
            for source in reversed([source.target or source for source in sources]):
                offered |= source.inherited() | {entry.name: entry for entry in source.entries}
        return {name: entry for name, entry in offered.items() if name is not MERGE_KEY}


@dataclass(eq=False)
class Entry:
    """An item of a sequence or a pair of a mapping. `lead` is just past its dash or colon."""

    parent: Node
    start: int
    lead: int | None
    key: Node | None
    value: Node

    @property
    def name(self) -> Any:
        return self.key.data if self.key else None

    def walk(self) -> Iterator[Node]:
        if self.key:
            yield from self.key.walk()
        yield from self.value.walk()


def skip(pattern: re.Pattern[str], text: str, position: int) -> int:
    match = pattern.match(text, position)
    return match.end() if match else position


def after_properties(text: str, node: Node) -> int:
    """Where the node's anchor and tag end, or its start if it has neither."""
    limit = node.entries[0].start if node.entries else node.end
    return min(skip(_PROPERTIES, text, node.start), limit)


def parse_tree(text: str, path: Path) -> Node:
    """Return the root mapping. That of an empty document has no width and lies at its end."""
    try:
        return _Builder(text, path).root()
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or getattr(error, "reason", "it cannot be read")
        raise ConfigurationError(
            f"The file is not valid YAML: {problem}.",
            "Correct it, then try again.",
            Location(path, mark.line + 1 if mark else None),
        ) from None


class _Builder:
    def __init__(self, text: str, path: Path) -> None:
        self._text = text
        self._path = path
        self._events = YAML(typ="safe", pure=True).parse(text)
        self._scalars = YAML(typ="safe", pure=True)
        self._anchors: dict[str, Node | None] = {}

    def root(self) -> Node:
        roots = [
            self._node(next(self._events), 0)
            for event in self._events
            if isinstance(event, events.DocumentStartEvent)
        ]
        if len(roots) > 1:
            raise self._error("The file holds more than one YAML document.", roots[1].start)
        if not roots or roots[0].start == roots[0].end:
            return Node(len(self._text), len(self._text), {})
        if not isinstance(roots[0].data, dict):
            raise self._error("The file does not hold a mapping of keys to values.", roots[0].start)
        return roots[0]

    def _node(self, event: Any, depth: int) -> Node:
        node = Node(event.start_mark.index, event.end_mark.index)
        if isinstance(event, events.AliasEvent):
            self._link(node, event.anchor)
        elif isinstance(event, events.ScalarEvent):
            self._read_scalar(node, event)
        elif depth < MAX_DEPTH:
            self._read_collection(node, event, depth)
        else:
            node.height = 1
        if depth + node.height > MAX_DEPTH:
            raise self._error(f"The file is nested more than {MAX_DEPTH} levels deep.", node.start)
        if node.size > MAX_VALUES:
            raise self._error(f"The file expands to more than {MAX_VALUES:,} values.", node.start)
        if event.anchor and not node.target:
            node.anchor = event.anchor
            if not node.entries or self._anchors[event.anchor] is None:
                self._anchors[event.anchor] = node
        return node

    def _link(self, alias: Node, name: str) -> None:
        target = self._anchors.get(name)
        if target is None:
            raise self._error(f"No whole value before *{name} has that anchor.", alias.start)
        alias.target, alias.data = target, target.data
        alias.size, alias.height = target.size, target.height
        target.aliases.append(alias)

    def _read_scalar(self, node: Node, event: Any) -> None:
        node.style = event.style or None
        tag = str(
            event.tag or self._scalars.resolver.resolve(ScalarNode, event.value, event.implicit)
        )
        node.data = event.value  # Dates too: YAML 1.2 has none.
        if tag in _CONSTRUCTED_TAGS:
            try:
                node.data = self._scalars.constructor.construct_object(ScalarNode(tag, event.value))
            except (ValueError, LookupError):
                raise self._error("A value does not fit its YAML type.", node.start) from None
        if node.style in ("|", ">"):  # Its marks take in the blank lines that follow it.
            source = self._text[node.start : node.end]
            keeps_them = re.search(r"[|>]\d?\+", source.partition("\n")[0])
            kept = re.sub(r"\r?\n *\Z", "", source) if keeps_them else source.rstrip()
            node.end = node.start + len(kept)

    def _read_collection(self, node: Node, event: Any, depth: int) -> None:
        if event.anchor:
            self._anchors[event.anchor] = None  # A value cannot contain itself.
        node.flow = bool(event.flow_style)
        is_mapping = isinstance(event, events.MappingStartEvent)
        position = skip(_PROPERTIES, self._text, node.start)
        while not isinstance(inner := next(self._events), events.CollectionEndEvent):
            key = self._node(inner, depth + 1) if is_mapping else None
            value = self._node(next(self._events) if is_mapping else inner, depth + 1)
            entry = self._entry(node, key, value, position)
            node.entries.append(entry)
            node.size += value.size
            node.height = max(node.height, value.height + 1)
            position = value.end
        has_bracket = node.flow and inner.end_mark.index > inner.start_mark.index
        node.end = inner.end_mark.index if has_bracket else position
        if is_mapping:
            self._fill_mapping(node)
        else:
            node.data = [entry.value.data for entry in node.entries]

    def _entry(self, parent: Node, key: Node | None, value: Node, position: int) -> Entry:
        if key:
            colon = skip(GAP, self._text, key.end)
            lead = colon + 1 if self._text.startswith(":", colon) else None
            entry = key.place = Entry(parent, key.start, lead, key, value)
            if self._text[key.start : key.end] == "<<":
                key.data = MERGE_KEY
            position = key.end
        elif parent.flow:
            entry = Entry(parent, value.start, None, None, value)
        else:
            dash = skip(GAP, self._text, position)
            entry = Entry(parent, dash, dash + 1, None, value)
        if value.start == value.end:  # The parser's marks for an empty value are not dependable.
            value.start = value.end = entry.lead or position
        value.place = entry
        return entry

    def _fill_mapping(self, node: Node) -> None:
        own: dict[Any, Any] = {}
        for entry in node.entries:
            if isinstance(entry.name, (dict, list)):
                raise self._error("A key is a list or a mapping.", entry.start)
            if entry.name in own:
                raise self._error("A key is repeated in one mapping.", entry.start)
            own[entry.name] = entry.value.data
        merged = own.pop(MERGE_KEY, [])
        node.data = {}
        for source in reversed(merged if isinstance(merged, list) else [merged]):
            if not isinstance(source, dict):
                raise self._error("Only mappings can be merged with <<.", node.start)
            node.data |= source
        node.data |= own

    def _error(self, message: str, position: int) -> ConfigurationError:
        line = self._text.count("\n", 0, position) + 1
        return ConfigurationError(
            message, "Correct it, then try again.", Location(self._path, line)
        )
