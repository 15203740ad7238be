"""Edits of a YAML file that change one value and leave every other byte as it was.

A value that is shared is first made its own, in steps that change no data: an alias or a merged
entry is written out where the edit goes, and an anchor moves, with a copy of its value, to its
first alias. The result is read back, and kept only if it holds exactly the data that was meant.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Any

from meltano_dagster.errors import ConfigurationError, Location
from meltano_dagster.project.text_edit import Draft, edit_text
from meltano_dagster.project.yaml.read import MAX_DEPTH, parse_yaml
from meltano_dagster.project.yaml.render import Verbatim, inline
from meltano_dagster.project.yaml.splice import YamlText
from meltano_dagster.project.yaml.tree import MERGE_KEY, YamlItem, YamlNode

KeyPath = Sequence[str | int]
_ABSENT: Any = object()


@contextmanager
def edit_yaml(path: Path) -> Iterator[YamlDocument]:
    """Edit a file, which may be missing, under a lock. It is saved only on a clean exit.

    with edit_yaml(root / "meltano.yml") as document:
        document.set(["plugins", "extractors", 0, "config", "host"], "db.example")
    """
    with edit_text(path) as draft:
        yield YamlDocument(path, draft)


class YamlDocument:
    """A YAML document that is being edited. An edit that raises has changed nothing."""

    _source: YamlText

    def __init__(self, path: Path, draft: Draft) -> None:
        self._path = path
        self._draft = draft
        self._load(draft.text)

    @property
    def data(self) -> dict[str, Any]:
        """A copy of the content, with aliases and merge keys resolved. Keys and dates are text."""
        return dict(_plain(self._source.data))

    def set(self, path: KeyPath, value: Any) -> None:
        """Set the value at `path`, creating the mappings above it that are missing or null."""
        self._edit(path, value, lambda: self._set(path, _plain(value, keep_spelling=True)))

    def append(self, path: KeyPath, value: Any) -> None:
        """Add an item to the list at `path`, creating the list if it is missing or null."""
        items = self._get(path)
        if items is _ABSENT or items is None:
            self.set(path, [value])
        elif isinstance(items, list):
            self._edit(
                path, [*items, value], lambda: self._append(path, _plain(value, keep_spelling=True))
            )
        else:
            raise self._refusal(path, "it is not a list")

    def remove(self, path: KeyPath) -> None:
        """Remove the entry at `path`, if there is one. A collection that it empties stays."""
        if self._get(path) is not _ABSENT:
            self._edit(path, _ABSENT, lambda: self._remove(path))

    def _edit(self, path: KeyPath, value: Any, change: Callable[[], None]) -> None:
        before = self._source
        try:
            intended = _with(before.data, path, value if value is _ABSENT else _plain(value))
        except ValueError as error:
            raise self._refusal(path, str(error)) from None
        if _same(intended, before.data):
            return
        try:
            change()
            succeeded = _same(intended, self._source.data)
        except ConfigurationError:
            succeeded = False
        if not succeeded:
            self._source = before
            raise self._refusal(path, "the way it is written would make other values change too")
        self._draft.text = self._source.text

    def _set(self, path: KeyPath, value: Any) -> None:
        *above, key = path
        if self._get(above) in (_ABSENT, None):
            self._set(above, {key: value})
        elif self._own(above).entry(key) is None:
            self._load(self._source.extend(self._own(above), {key: value}))
        else:
            node = self._release(above, key).value
            self._load(self._source.replace(node, value, anchor=node.anchor))

    def _append(self, path: KeyPath, value: Any) -> None:
        sequence = self._own(path)  # First, since it may change the text.
        self._load(self._source.extend(sequence, [value]))

    def _remove(self, path: KeyPath) -> None:
        *above, key = path
        parent = self._own(above)
        inherited = parent.inherited()
        if key in inherited:  # A merge cannot leave a key out.
            wanted = [e for name, e in inherited.items() if not parent.entry(name)]
            if pairs := self._copy_pairs(wanted):
                self._rewrite(self._source.extend(parent, pairs))
            merge = self._release(above, MERGE_KEY)
            self._rewrite(self._source.delete(merge))
        entry = self._release(above, key)
        self._load(self._source.delete(entry))

    def _own(self, path: KeyPath) -> YamlNode:
        """Return the collection at `path`, written out there and shared with no other place."""
        while True:
            node = self._source.root
            for key in path:
                if node.target or node.aliases or not (entry := node.entry(key)):
                    break
                node = entry.value
            else:
                if not node.target and not node.aliases:
                    return node
            if node.aliases:
                self._move_anchor(node)
            elif node.target:
                self._write_out(node, node.target)
            else:
                self._rewrite(self._source.extend(node, self._copy_pairs([node.inherited()[key]])))

    def _release(self, above: KeyPath, key: object) -> YamlItem:
        """Return an entry, once nothing outside it refers to an anchor within it."""
        while True:
            entry = self._own(above).entry(key)
            assert entry is not None
            end = entry.value.end
            needed = (node for node in entry.walk() if node.aliases and node.aliases[-1].end > end)
            if (node := next(needed, None)) is None:
                return entry
            self._move_anchor(node)

    def _move_anchor(self, owner: YamlNode) -> None:
        source = self._source
        index = list(source.root.walk()).index(owner)
        self._rewrite(source.replace(owner.aliases[0], self._copy(owner), anchor=owner.anchor))
        # The owner comes before its aliases, so its place in the tree is as it was.
        self._rewrite(self._source.drop_anchor(list(self._source.root.walk())[index]))

    def _write_out(self, alias: YamlNode, target: YamlNode) -> None:
        if target.kind == "mapping":
            value = {Verbatim("<<"): Verbatim(f"*{target.anchor}")}
        else:
            value = self._copy(target)
        self._rewrite(self._source.replace(alias, value))

    def _copy(self, node: YamlNode) -> Any:
        """The node as a value to write further down. It keeps its aliases and loses its anchors."""
        if node.target:
            is_unique = self._source.anchor_counts[node.target.anchor] == 1
            return Verbatim(f"*{node.target.anchor}") if is_unique else self._copy(node.target)
        if node.kind == "mapping":
            return self._copy_pairs(node.entries)
        if node.kind == "sequence":
            return [self._copy(entry.value) for entry in node.entries]
        # It keeps its spelling: to YAML 1.1, `yes` and `010` are not what they are to 1.2.
        written = self._source.text[node.start : node.end]
        if node.anchor:
            written = written.replace(f"&{node.anchor}", "", 1).strip()
        if node.style in ("|", ">") or "\n" in written:
            return node.text
        fits_flow = node.style or not any(mark in written for mark in ",[]{}?")
        return Verbatim(written or "null", None if fits_flow else inline(node.text, in_flow=True))

    def _copy_pairs(self, entries: list[YamlItem]) -> dict[Any, Any]:
        return {
            self._copy(entry.key.target or entry.key): self._copy(entry.value)
            for entry in entries
            if entry.key
        }

    def _rewrite(self, text: str) -> None:
        """Take a step that must leave the data as it is."""
        data = self._source.data
        self._load(text)
        if not _same(data, self._source.data):
            raise ConfigurationError("A step of the edit changed the data.")

    def _load(self, text: str) -> None:
        data = parse_yaml(text, self._path)
        if not isinstance(data, dict | None):
            raise ConfigurationError(
                "The file does not hold a mapping of keys to values.", location=Location(self._path)
            )
        self._source = YamlText(text, data or {}, self._draft.newline)

    def _get(self, path: KeyPath) -> Any:
        value: Any = self._source.data
        for key in path:
            if not _has(value, key):
                return _ABSENT
            value = value[key]
        return value

    def _refusal(self, path: KeyPath, cause: str) -> ConfigurationError:
        node, position = self._source.root, 0
        for depth, key in enumerate(path, start=1):
            if self._get(path[:depth]) is _ABSENT or not (entry := node.entry(key)):
                break
            node, position = entry.value, entry.start
        return ConfigurationError(
            f"'{'.'.join(map(str, path))}' cannot be edited: {cause}.",
            "Nothing was written. Make the change in an editor.",
            Location(self._path, self._source.text.count("\n", 0, position) + 1),
        )


def _has(collection: Any, key: str | int) -> bool:
    if isinstance(collection, list):
        return isinstance(key, int) and -len(collection) <= key < len(collection)
    return isinstance(collection, dict) and key in collection


def _with(data: Any, path: KeyPath, value: Any) -> Any:
    """The data as an edit should leave it."""
    key, *below = path
    if data is None and isinstance(key, str):
        data = {}
    if not ((isinstance(data, dict) and isinstance(key, str)) or _has(data, key)):
        kind = f"a list with an item {key}" if isinstance(key, int) else "a mapping"
        raise ValueError(f"what should hold '{key}' is not {kind}")
    result = data.copy()
    if below:
        result[key] = _with(data[key] if _has(data, key) else None, below, value)
    elif value is _ABSENT:
        del result[key]
    else:
        result[key] = value
    return result


def _plain(value: Any, *, keep_spelling: bool = False, depth: int = 0) -> Any:
    """A copy in built-in types. With `keep_spelling`, dates and decimals are ready to write."""
    if depth > MAX_DEPTH:
        raise ValueError(f"the value is nested more than {MAX_DEPTH} levels deep")
    if isinstance(value, (Mapping, list, tuple)):
        pairs = value.items() if isinstance(value, Mapping) else enumerate(value)
        copy = {str(k): _plain(v, keep_spelling=keep_spelling, depth=depth + 1) for k, v in pairs}
        return copy if isinstance(value, Mapping) else list(copy.values())
    if isinstance(value, date):
        return Verbatim(value.isoformat()) if keep_spelling else value.isoformat()
    if isinstance(value, Decimal) and value.is_finite():
        digits = f"{value:f}"
        number = float if "." in digits else int
        return Verbatim(digits) if keep_spelling else number(digits)
    if value is None or isinstance(value, (str, int, float)):
        return value
    raise ValueError(f"YAML cannot hold a value of type {type(value).__name__}")


def _same(first: Any, second: Any) -> bool:
    """Whether two values are equal, where 1, 1.0 and true differ, and NaN is itself."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_same(first[k], second[k]) for k in first)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_same, first, second))
    return first == second if isinstance(first, str) else repr(first) == repr(second)
