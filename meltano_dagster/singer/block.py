"""A block: whole lines of Singer messages, which are decoded only if someone asks, and once."""

from __future__ import annotations

from contextlib import suppress
from functools import cached_property
from io import BytesIO
from typing import Any

import msgspec
from msgspec import Struct

from meltano_dagster.singer.exact_json import dump_json, parse_json

Record = dict[str, msgspec.Raw]


class Message(msgspec.Struct, gc=False):
    """A Singer message, of whose values only the names are decoded."""

    type: str
    stream: str = ""
    record: Record | None = None
    version: Any = None
    key_properties: list[str] | str | None = None
    bookmark_properties: Any = None
    schema: msgspec.Raw = msgspec.Raw(b"{}")
    value: msgspec.Raw = msgspec.Raw(b"null")

    @property
    def kind(self) -> str:
        """Its type, which the specification lets a tap write in any case."""
        return self.type.upper()


_DECODER = msgspec.json.Decoder(Message)
_NO_MESSAGE = Message("")


class Block(Struct, frozen=True, dict=True):
    """Some lines on their way. Those that nothing changes go on as the bytes that they were."""

    data: bytes

    @cached_property
    def lines(self) -> list[bytes]:
        return list(BytesIO(self.data))

    @cached_property
    def messages(self) -> list[Message]:
        """One for each line. That of a line which is no message has the type ""."""
        with suppress(ValueError, RecursionError):
            messages = _DECODER.decode_lines(self.data)
            if len(messages) == self.data.count(b"\n"):
                return messages
        return list(map(_leniently, self.lines))

    def without(self, kind: str) -> Block:
        """The block less its messages of one type."""
        pairs = zip(self.lines, self.messages, strict=True)
        kept = [line for line, message in pairs if message.kind != kind]
        return self if len(kept) == len(self.lines) else Block(b"".join(kept))


def _leniently(line: bytes) -> Message:
    """A line's message as a loader would read it, with NaN and half a surrogate pair."""
    with suppress(ValueError, RecursionError):
        return _DECODER.decode(line)
    with suppress(ValueError, TypeError, AttributeError, RecursionError):
        message = parse_json(line.decode(errors="replace"))
        record = message.pop("record", None)
        raw = {name: _raw(message.pop(name)) for name in ("schema", "value") if name in message}
        values = None if record is None else {name: _raw(value) for name, value in record.items()}
        return msgspec.structs.replace(msgspec.convert(message, Message), record=values, **raw)
    return _NO_MESSAGE  # The loader decides what to make of it.


def _raw(value: Any) -> msgspec.Raw:
    return msgspec.Raw(dump_json(value).encode())
