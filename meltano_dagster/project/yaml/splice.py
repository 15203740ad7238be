"""The smallest change of a YAML text that replaces, adds or deletes one entry."""

from __future__ import annotations

import re
from collections import Counter
from functools import cached_property
from typing import Any

from meltano_dagster.project.yaml import render
from meltano_dagster.project.yaml.tree import (
    GAP,
    YamlItem,
    YamlNode,
    after_properties,
    parse_tree,
    skip,
)

_REST_OF_LINE = re.compile(r"[^\r\n]*")
_LINE_BREAK = re.compile(r"\r\n?|\n")
_COMMENT = re.compile(r"[ \t]+#[^\r\n]*")
_COMMA = re.compile(rf"{GAP.pattern},")

Splice = tuple[int, int, str]


class YamlText:
    """A text with its data. Each method returns a new text, and takes no heed of aliases."""

    def __init__(self, text: str, data: dict[str, Any], newline: str) -> None:
        self.text = text
        self.data = data
        self._newline = newline

    @cached_property
    def root(self) -> YamlNode:
        return parse_tree(self.text)

    @cached_property
    def anchor_counts(self) -> Counter[str | None]:
        """How often each anchor's name is given. YAML lets a later anchor take one over."""
        return Counter(node.anchor for node in self.root.walk())

    def replace(self, node: YamlNode, value: Any, *, anchor: str | None = None) -> str:
        """Write `value` in the place of `node`, in its style and with its comment."""
        entry = node.place
        assert entry is not None
        stays_inline = (
            entry.parent.flow
            or node is entry.key
            or (node.flow and node.entries)
            or not (render.is_filled_collection(value) or _spans_lines(node))
        )
        if stays_inline or entry.lead is None:
            text = render.inline(value, in_flow=entry.parent.flow, quote=node.style)
            lead = ""
            if node.start == node.end:  # There was no value, and perhaps no colon.
                lead = ": " if entry.lead is None else " "
            return self._apply((node.start, node.end, lead + render.with_anchor(anchor, text)))
        lines = render.after_lead(
            value,
            self._column(entry.start),
            self._indentation,
            is_item=not entry.key,
            anchor=anchor,
        )
        lines[0] += self._comment_of(entry, entry.lead)
        return self._apply((entry.lead, self._line_end(node.end), self._newline.join(lines)))

    def extend(self, collection: YamlNode, more: Any) -> str:
        """Add the pairs of a dict to a mapping, or the items of a list to a sequence."""
        if collection.is_block:
            return self._extend_block(collection, more)
        if collection.entries:
            return self._extend_flow(collection, more)
        if collection.place:
            return self.replace(collection, more, anchor=collection.anchor)
        lines = self._newline.join(render.block(more, 0, self._indentation))
        if collection.flow:
            return self._apply((collection.start, collection.end, lines))
        lead = self._newline if self._column(len(self.text)) else ""
        return self.text + lead + lines + self._newline

    def delete(self, entry: YamlItem) -> str:
        """Delete an entry with the comment on its line. Comments on lines of their own stay."""
        parent = entry.parent
        if parent.flow:
            return self._delete_from_flow(entry)
        end = self._line_end(entry.value.end)
        if self._follows_block_scalar(entry):  # Which would take its comments in as text.
            end = self._end_with_comments(entry)
        is_only = len(parent.entries) == 1
        empty = "[]" if parent.kind == "sequence" else "{}"
        if self._starts_line(entry.start):
            lines = self._whole_lines(entry.start, end)
            if not (is_only and parent.place and parent.place.lead):
                return self._apply(lines)
            has_properties = parent.start < entry.start
            head = after_properties(self.text, parent) if has_properties else parent.place.lead
            return self._apply((head, head, f" {empty}"), lines)
        # It shares its line with the dash of the item that it is in.
        if is_only:
            return self._apply((entry.start, end, empty))
        following = parent.entries[1].start
        if self.text[end:following].isspace():
            return self._apply((entry.start, following, ""))
        return self._apply((len(self.text[: entry.start].rstrip(" ")), end, ""))

    def drop_anchor(self, node: YamlNode) -> str:
        start = self.text.index(f"&{node.anchor}", node.start)
        end = start + len(f"&{node.anchor}")
        if node.is_block and node.place and not node.place.key:
            first = node.entries[0].start
            if self.text[end:first].isspace() and self._column(first) == self._column(start):
                return self._apply((start, first, ""))  # The first key moves up beside the dash.
        if end == node.end and node.place and node.place.parent.flow:
            return self._apply((start, end, "null"))
        if self.text[end : self._line_end(end)].strip()[:1] not in ("", "#"):
            return self._apply((start, end + 1, ""))
        return self._apply((len(self.text[:start].rstrip(" ")), end, ""))

    def _extend_block(self, collection: YamlNode, more: Any) -> str:
        column = self._column(collection.entries[0].start)
        end = self._end_with_comments(collection.entries[-1])
        lines = render.block(more, column, self._indentation)
        addition = (end, end, "".join(self._newline + line for line in lines))
        *_, last = collection.walk()
        if last.style in ("|", ">") and end == len(self.text) and not last.text.endswith("\n"):
            # The text ends with the file, and must not gain the line break that now follows it.
            header = re.compile(r"([|>]\d?)[-+]?").search(self.text, last.start)
            assert header is not None
            return self._apply((*header.span(), f"{header[1]}-"), addition)
        return self._apply(addition)

    def _extend_flow(self, collection: YamlNode, more: Any) -> str:
        last = collection.entries[-1]
        items = render.inline(more)[1:-1]
        end = last.value.end
        if collection.start == last.start:  # The `a: b` of `[a: b]` has no braces yet.
            return self._apply((last.start, last.start, "{"), (end, end, f", {items}}}"))
        comma = " ," if end == last.lead else ","
        if not self._starts_line(last.start):
            return self._apply((end, end, f"{comma} {items}"))
        line = self._newline + " " * self._column(last.start) + items
        after_comma = skip(_COMMA, self.text, end)
        line_end = self._line_end(after_comma)
        if collection.end <= line_end:
            return self._apply((end, end, comma + line))
        if after_comma > end:
            return self._apply((line_end, line_end, f"{line},"))
        return self._apply((end, end, comma), (line_end, line_end, line))

    def _delete_from_flow(self, entry: YamlItem) -> str:
        entries = entry.parent.entries
        index = entries.index(entry)
        start, end = entry.start, entry.value.end
        if entry.parent.start == start:
            return self._apply((start, end, "{}"))
        after_comma = skip(_COMMA, self.text, end)
        previous = entries[index - 1].value.end if index else start
        is_last = entry is entries[-1]
        rest = self.text[after_comma : self._line_end(after_comma)].strip()
        if self._starts_line(start) and rest[:1] in ("", "#"):
            lines = self._whole_lines(start, after_comma)
            if index and after_comma == end and self.text.startswith(",", previous):
                return self._apply((previous, previous + 1, ""), lines)
            return self._apply(lines)
        if is_last and index and "#" not in self.text[previous:start]:
            space = " " if previous == entries[index - 1].lead else ""  # `a:}` would be a key.
            return self._apply((previous, end, space))
        if rest.startswith("#"):
            return self._apply((start, after_comma, ""))
        return self._apply((start, skip(re.compile(" *"), self.text, after_comma), ""))

    def _end_with_comments(self, entry: YamlItem) -> int:
        """Where an entry ends, with the comments that follow it and are indented further."""
        deeper = re.compile(rf"(?:[\r\n]+ {{{self._column(entry.start) + 1},}}#[^\r\n]*)*")
        return skip(deeper, self.text, self._line_end(entry.value.end))

    def _follows_block_scalar(self, entry: YamlItem) -> bool:
        before = [n for n in self.root.walk() if not n.entries and n.end <= entry.start]
        return bool(before) and before[-1].style in ("|", ">")

    def _comment_of(self, entry: YamlItem, lead: int) -> str:
        """The comment that ends the entry's first line, unless it is about a part of the value."""
        node = entry.value
        if not node.is_block and not _spans_lines(node):
            match = _COMMENT.match(self.text, node.end) or _COMMENT.match(self.text, lead)
        else:
            limit = node.entries[0].start if node.entries else node.end
            match = _COMMENT.search(self.text, lead, min(limit, self._line_end(lead)))
        return match[0] if match else ""

    @cached_property
    def _indentation(self) -> render.Indentation:
        """The most common indentation of each kind in the file."""
        seen: dict[str, Counter[int]] = {
            kind: Counter() for kind in ("mapping", "sequence", "item")
        }
        for node in self.root.walk():
            if node.is_block and node.place:
                width = self._column(node.entries[0].start) - self._column(node.place.start)
                seen[str(node.kind) if node.place.key else "item"][width] += 1
        found = {kind: widths.most_common(1)[0][0] for kind, widths in seen.items() if widths}
        return render.Indentation(**found | {"item": max(found.get("item", 2), 2)})

    def _column(self, position: int) -> int:
        return position - self.text.rfind("\n", 0, position) - 1

    def _starts_line(self, position: int) -> bool:
        return not self.text[position - self._column(position) : position].strip()

    def _line_end(self, position: int) -> int:
        return skip(_REST_OF_LINE, self.text, position)

    def _whole_lines(self, start: int, end: int) -> Splice:
        return start - self._column(start), skip(_LINE_BREAK, self.text, self._line_end(end)), ""

    def _apply(self, *splices: Splice) -> str:
        """The text with these splices made. They must be in the order of the text."""
        text = self.text
        for start, end, replacement in reversed(splices):
            text = text[:start] + replacement + text[end:]
        return text


def _spans_lines(node: YamlNode) -> bool:
    return node.is_block or node.style in ("|", ">")
