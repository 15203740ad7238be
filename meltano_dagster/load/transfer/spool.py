"""The spool: the stage that keeps each stream's messages in a file, in place of a loader."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from meltano_dagster.databases.inspector import StreamFile
from meltano_dagster.errors import MeltanoDagsterError
from meltano_dagster.load.transfer.stages import Stage
from meltano_dagster.singer.block import Block, Message
from meltano_dagster.singer.messages import key_of


class Spool(Stage):
    """The files of the streams that have passed, in a private folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.streams: dict[str, StreamFile] = {}

    def passed(self, block: Block) -> Iterable[Block]:
        kept = defaultdict(list)
        for line, message in zip(block.lines, block.messages, strict=True):
            if message.record is not None:
                self._stream(message.stream).rows += 1
                kept[message.stream].append(line)
            elif message.kind == "SCHEMA" and self._describe(message):
                kept[message.stream].append(line)
            elif message.kind == "BATCH":
                self._stream(message.stream).flaw = "it is sent as batch files"
        try:
            for name, lines in kept.items():
                with Path(self.streams[name].file).open("ab") as file:
                    file.writelines(lines)
        except OSError as error:
            raise MeltanoDagsterError(
                f"The records cannot be kept in the temporary folder: {error.strerror}.",
                "Free some space there, or name another in TMPDIR.",
                code="temporary-folder-full",
            ) from None
        return [block]

    def _stream(self, name: str) -> StreamFile:
        if name not in self.streams:
            self.streams[name] = StreamFile(name, f"{self.folder}/{len(self.streams)}.jsonl")
        return self.streams[name]

    def _describe(self, message: Message) -> bool:
        """Take in a SCHEMA message, and say whether it is news."""
        stream = self._stream(message.stream)
        schema = bytes(message.schema).decode(errors="replace")
        key = tuple(dict.fromkeys(key_of(message.key_properties)))
        if stream.rows and set(key) != set(stream.key_properties):
            stream.flaw = "its key changed while it was read"
        is_news = not stream.rows or schema != stream.schema
        stream.schema, stream.key_properties = schema, key
        return is_news
