"""YAML 1.2 as plain data in which every key knows its line.

It is built from the parser's events, so that a file past a limit is refused at the point where it
passes it, before the rest is read or any alias is expanded.
"""

from __future__ import annotations

import datetime as dt
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Struct
from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import ScalarNode

from meltano_dagster.errors import ConfigurationError, Location
from meltano_dagster.files import read_text

MAX_BYTES = 4 * 1024 * 1024
MAX_DEPTH = 100
MAX_VALUES = 1_000_000
MAX_CHARACTERS = 16 * MAX_BYTES

_TYPED_TAGS = {f"tag:yaml.org,2002:{t}" for t in ("null", "bool", "int", "float", "timestamp")}
_TEXT_TAG = "tag:yaml.org,2002:str"
_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_LONG_TEXT = 50_000
# A directive, or an anchor with punctuation in its name.
_READ_OTHERWISE_BY_LIBYAML = re.compile(r"^%|(?<![^\s\[{,])[&*][\w-]+[:?%@`]", re.MULTILINE)
# Text that is pasted from a web page often has these, and to YAML they are letters.
_NO_BREAK_SPACE = "\u00a0"
_NO_BREAK_HINT = "Replace each with an ordinary space."


class YamlMap(dict[str, Any]):
    """A mapping with text for keys. Aliases share one, so nothing may change it."""

    def __init__(self, location: Location | None = None) -> None:
        super().__init__()
        self.location = location
        self._key_locations: dict[str, Location | None] = {}

    def put(self, key: str, value: Any, location: Location | None) -> None:
        self[key] = value
        self._key_locations[key] = location

    def where(self, key: str) -> Location | None:
        return self._key_locations.get(key, self.location)


def where_in(mapping: Mapping[str, Any], key: str) -> Location | None:
    """Where a key is written, or None in a mapping that was not read from YAML."""
    return mapping.where(key) if isinstance(mapping, YamlMap) else None


class _ParsedValue(Struct, frozen=True):
    """A value, and how large it is once its aliases are written out."""

    value: Any
    values: int = 1
    characters: int = 0
    depth: int = 0


def read_yaml(path: Path) -> Any:
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise ConfigurationError(
            f"The file is larger than the limit of {MAX_BYTES // 2**20} MiB.",
            "Split it with include_paths.",
            Location(path),
        )
    return parse_yaml(read_text(path), path)


def parse_yaml(text: str, path: Path) -> Any:
    """Parse one document. Dates and timestamps become ISO 8601 text."""
    if len(text) > _LONG_TEXT and not _READ_OTHERWISE_BY_LIBYAML.search(text):
        import yaml  # Slow to import.

        # libyaml is ten times as fast. It refuses a few forms of YAML 1.2, which ruamel then reads.
        with suppress(yaml.YAMLError):
            return _Builder(text, path, _events_from_libyaml(text)).document()
    try:
        return _Builder(text, path).document()
    except MarkedYAMLError as error:
        # Not str(error): that quotes the line, which may hold a secret.
        line = error.problem_mark.line + 1 if error.problem_mark else None
        hint = "Check its indentation and quotes."
        if "'\\t'" in str(error.problem):
            hint = "Indent with spaces, not tabs."
        elif line and _NO_BREAK_SPACE in "".join(text.split("\n")[max(line - 2, 0) : line]):
            hint = f"This line or the one before has a no-break space. {_NO_BREAK_HINT}"
        cause = ", ".join(filter(None, [error.context, error.problem]))
        message = f"The file is not valid YAML: {cause}."
        raise ConfigurationError(message, hint, Location(path, line)) from None
    except YAMLError:
        raise ConfigurationError(
            "The file holds a control character, which YAML does not allow.",
            "Save it as UTF-8 text.",
            Location(path),
        ) from None


def _events_from_libyaml(text: str) -> Iterator[Any]:
    import yaml

    for event in yaml.parse(text, yaml.CSafeLoader):
        marks = {"start_mark": event.start_mark}
        if isinstance(event, yaml.ScalarEvent):
            parts = (event.anchor, None, event.implicit, event.value)
            ours: Any = events.ScalarEvent(*parts, style=event.style or None, **marks)
            ours.ctag = event.tag
            yield ours
        elif isinstance(event, yaml.AliasEvent):
            yield events.AliasEvent(event.anchor, **marks)
        elif isinstance(event, yaml.CollectionStartEvent):
            yield getattr(events, type(event).__name__)(event.anchor, None, True, **marks)
        elif isinstance(event, yaml.CollectionEndEvent):
            yield events.CollectionEndEvent(**marks)


class _Builder:
    """The maker of plain data from the parser's events, within the limits above."""

    def __init__(self, text: str, path: Path, parsed: Iterator[Any] | None = None) -> None:
        self._path = path
        self._yaml = YAML(typ="safe", pure=True)
        self._events: Iterator[Any] = parsed or self._yaml.parse(text)
        self._anchors: dict[str, _ParsedValue] = {}

    def document(self) -> Any:
        documents = []
        for event in self._events:
            if isinstance(event, events.NodeEvent):
                value = self._node(event, 0).value
                if value is not None:  # A closing `---` starts an empty document.
                    documents.append(value)
                if len(documents) > 1:
                    raise self._error(event, "A second document starts here.", "Remove the `---`.")
        return documents[0] if documents else None

    def _node(self, event: Any, depth: int) -> _ParsedValue:
        if depth > MAX_DEPTH:
            raise self._error(event, f"The file nests deeper than the limit of {MAX_DEPTH}.")
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._error(
                    event,
                    "A leading * makes this an alias, but no anchor of that name ends before it.",
                    "If it is text, put it in quotes.",
                )
            return self._anchors[event.anchor]
        if isinstance(event, events.ScalarEvent):
            node = _ParsedValue(self._scalar(event), characters=len(event.value))
        elif isinstance(event, events.SequenceStartEvent):
            items = [self._node(child, depth + 1) for child in self._children()]
            node = self._container(event, [item.value for item in items], items)
        else:
            node = self._mapping(event, depth)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _children(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), events.CollectionEndEvent):
            yield event

    def _mapping(self, start: Any, depth: int) -> _ParsedValue:
        mapping = YamlMap(self._location(start))
        children, merged = [], []
        for key_event in self._children():
            key = self._key(key_event, depth)
            child = self._node(next(self._events), depth + 1)
            children.append(child)
            if key == "<<" and getattr(key_event, "style", None) is None:
                merged += child.value if isinstance(child.value, list) else [child.value]
            elif key in mapping:
                raise self._error(
                    key_event,
                    f"The key '{key}' appears twice; the first is at {mapping.where(key)}.",
                    "Keep one of them.",
                )
            else:
                mapping.put(key, child.value, self._location(key_event))
        node = self._container(start, mapping, children)
        for source in merged:
            if not isinstance(source, YamlMap):
                raise self._error(start, "The merge key `<<` takes mappings only.")
            for key, value in source.items():
                if key not in mapping:
                    mapping.put(key, value, source.where(key))
        return node

    def _key(self, event: Any, depth: int) -> str:
        value = self._node(event, depth + 1).value
        if isinstance(value, dict | list):
            raise self._error(
                event, "A key must be text.", "Put a value that starts with { or [ in quotes."
            )
        key = str(getattr(event, "value", value))
        if key.startswith(_NO_BREAK_SPACE) and not getattr(event, "style", None):
            raise self._error(event, "This line is indented with no-break spaces.", _NO_BREAK_HINT)
        return key

    def _container(self, event: Any, value: Any, children: list[_ParsedValue]) -> _ParsedValue:
        node = _ParsedValue(
            value,
            values=1 + sum(child.values for child in children),
            characters=sum(child.characters for child in children),
            depth=1 + max((child.depth for child in children), default=0),
        )
        if node.values > MAX_VALUES or node.characters > MAX_CHARACTERS or node.depth > MAX_DEPTH:
            raise self._error(
                event,
                f"With its aliases written out, this passes the limit of {MAX_VALUES:,} values, "
                f"{MAX_CHARACTERS:,} characters or {MAX_DEPTH} levels.",
            )
        return node

    def _scalar(self, event: Any) -> Any:
        if event.tag in ("!", _TEXT_TAG):
            return event.value
        if event.tag and event.tag not in _TYPED_TAGS:
            # `!users.*` is the commonest slip in a `select` list.
            raise self._error(
                event, "YAML takes a leading ! for a tag.", "If it is text, put it in quotes."
            )
        if not event.tag and event.implicit[0] and _PLAIN_INTEGER.fullmatch(event.value):
            return int(event.value)  # The commonest, in long lists.
        tag = event.tag or str(self._yaml.resolver.resolve(ScalarNode, event.value, event.implicit))
        if tag not in _TYPED_TAGS:
            return event.value
        try:
            value = self._yaml.constructor.construct_document(ScalarNode(tag, event.value))
        except (ValueError, KeyError):
            raise self._error(
                event,
                f"This looks like a YAML {tag.rpartition(':')[2]}, but is not a valid one.",
                "Correct it or, if it is text, put it in quotes.",
            ) from None
        return value.isoformat() if isinstance(value, dt.date) else value

    def _location(self, event: Any) -> Location:
        return Location(self._path, event.start_mark.line + 1)

    def _error(self, event: Any, message: str, hint: str | None = None) -> ConfigurationError:
        return ConfigurationError(message, hint, self._location(event))
