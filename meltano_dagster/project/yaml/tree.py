"""A YAML text as a tree that knows where each value is written, aliases and merge keys included."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct, field
from ruamel.yaml import YAML, events

MERGE_KEY = object()
GAP = re.compile(r"(?:\s|#[^\r\n]*(?![^\r\n]))*")
_PROPERTIES = re.compile(rf"(?:{GAP.pattern}[&!][^\s,\[\]{{}}]*)*")


class YamlNode(Struct, eq=False):
    """A value, written from `start`, where its anchor or tag begins, to `end`."""

    start: int
    end: int
    kind: Literal["mapping", "sequence"] | None = None
    text: str = ""  # A scalar's, without its quotes and escapes.
    anchor: str | None = None
    style: str | None = None  # A scalar's quote or block indicator; None if it is plain.
    flow: bool = False
    entries: list[YamlItem] = field(default_factory=list)
    target: YamlNode | None = None  # What an alias stands for.
    aliases: list[YamlNode] = field(default_factory=list)
    place: YamlItem | None = None  # The entry of which it is the key or the value.

    @property
    def is_block(self) -> bool:
        return bool(self.entries) and not self.flow

    def walk(self) -> Iterator[YamlNode]:
        yield self
        for entry in self.entries:
            yield from entry.walk()

    def entry(self, key: object) -> YamlItem | None:
        """The entry that is written in this very collection."""
        if self.kind == "sequence":
            return self.entries[key] if isinstance(key, int) else None
        return next((entry for entry in self.entries if entry.name == key), None)

    def inherited(self) -> dict[Any, YamlItem]:
        """The entries that a mapping's merge key offers, whether or not it overrides them."""
        offered: dict[Any, YamlItem] = {}
        if merge := self.entry(MERGE_KEY):
            value = merge.value.target or merge.value
            sources = [e.value for e in value.entries] if value.kind == "sequence" else [value]
            for source in reversed([source.target or source for source in sources]):
                offered |= source.inherited() | {entry.name: entry for entry in source.entries}
        return {name: entry for name, entry in offered.items() if name is not MERGE_KEY}


class YamlItem(Struct, eq=False):
    """An item of a sequence or a pair of a mapping. `lead` is just past its dash or colon."""

    parent: YamlNode
    start: int
    lead: int | None
    key: YamlNode | None
    value: YamlNode

    @property
    def name(self) -> object:
        if self.key is None:
            return None
        key = self.key.target or self.key
        return MERGE_KEY if (key.text, key.style) == ("<<", None) else key.text

    def walk(self) -> Iterator[YamlNode]:
        if self.key:
            yield from self.key.walk()
        yield from self.value.walk()


def skip(pattern: re.Pattern[str], text: str, position: int) -> int:
    match = pattern.match(text, position)
    return match.end() if match else position


def after_properties(text: str, node: YamlNode) -> int:
    """Where the node's anchor and tag end, or its start if it has neither."""
    limit = node.entries[0].start if node.entries else node.end
    return min(skip(_PROPERTIES, text, node.start), limit)


def parse_tree(text: str) -> YamlNode:
    """Return the root of a valid text. That of an empty one has no width and lies at its end."""
    return _Builder(text).root()


class _Builder:
    """The maker of a tree from the parser's events."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._events = YAML(typ="safe", pure=True).parse(text)
        self._anchors: dict[str, YamlNode] = {}

    def root(self) -> YamlNode:
        for event in self._events:
            if isinstance(event, events.MappingStartEvent):
                return self._node(event)
        return YamlNode(len(self._text), len(self._text), "mapping")

    def _node(self, event: Any) -> YamlNode:
        node = YamlNode(event.start_mark.index, event.end_mark.index)
        if isinstance(event, events.AliasEvent):
            node.target = self._anchors[event.anchor]
            node.target.aliases.append(node)
            return node
        if isinstance(event, events.ScalarEvent):
            self._read_scalar(node, event)
        else:
            self._read_collection(node, event)
        if event.anchor:
            node.anchor = event.anchor
            self._anchors[event.anchor] = node
        return node

    def _read_scalar(self, node: YamlNode, event: Any) -> None:
        node.text, node.style = event.value, event.style or None
        if node.style in ("|", ">"):  # Its marks take in the blank lines that follow it.
            source = self._text[node.start : node.end]
            keeps_them = re.search(r"[|>]\d?\+", source.partition("\n")[0])
            kept = re.sub(r"\r?\n *\Z", "", source) if keeps_them else source.rstrip()
            node.end = node.start + len(kept)

    def _read_collection(self, node: YamlNode, event: Any) -> None:
        node.kind = "mapping" if isinstance(event, events.MappingStartEvent) else "sequence"
        node.flow = bool(event.flow_style)
        position = skip(_PROPERTIES, self._text, node.start)
        while not isinstance(inner := next(self._events), events.CollectionEndEvent):
            key = self._node(inner) if node.kind == "mapping" else None
            value = self._node(next(self._events) if key else inner)
            node.entries.append(self._entry(node, key, value, position))
            position = value.end
        has_bracket = node.flow and inner.end_mark.index > inner.start_mark.index
        node.end = inner.end_mark.index if has_bracket else position

    def _entry(
        self, parent: YamlNode, key: YamlNode | None, value: YamlNode, position: int
    ) -> YamlItem:
        if key:
            colon = skip(GAP, self._text, key.end)
            lead = colon + 1 if self._text.startswith(":", colon) else None
            entry = key.place = YamlItem(parent, key.start, lead, key, value)
            position = key.end
        elif parent.flow:
            entry = YamlItem(parent, value.start, None, None, value)
        else:
            dash = skip(GAP, self._text, position)
            entry = YamlItem(parent, dash, dash + 1, None, value)
        if value.start == value.end:  # The parser's marks for an empty value are not dependable.
            value.start = value.end = entry.lead or position
        value.place = entry
        return entry
