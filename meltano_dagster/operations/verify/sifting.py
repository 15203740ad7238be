"""Reading a large stream as a direct copy does, and leaving only its suspect rows to compare.

The destination sets the source's rows beside its own. Those that are just the same need no more
thought. The others are read again as records, for the one comparison that judges and repairs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

from msgspec import Struct

from meltano_dagster.databases.bulk import SourceStream, read_batches
from meltano_dagster.databases.inspector import Inspector, Suspects
from meltano_dagster.databases.process import CannotLookError
from meltano_dagster.databases.source import SourceConnection
from meltano_dagster.load.direct.paths import choose_paths, patience, reason_of
from meltano_dagster.load.plan.plan import LoadPlan, Part
from meltano_dagster.load.transfer.ends import extractor_source
from meltano_dagster.load.transfer.spool import Spool
from meltano_dagster.load.transfer.stages import Observing, rest_of, through
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.singer.block import Block

_MOST_SUSPECTS = 50_000
_BLOCK_BYTES = 2**20


class Sifter(Struct, frozen=True):
    """The reader of the streams that need no tap."""

    context: RunContext
    plan: LoadPlan
    inspector: Inspector
    at_destination: Callable[[], AbstractContextManager[None]]

    def sift(self, part: Part, spool: Spool) -> set[str]:
        """Spool the suspect rows of each stream that can be read so, and return their IDs."""
        context, plan, sifted = self.context, self.plan, set[str]()
        if plan.source is None:
            return sifted
        with plan.source as source:
            paths = choose_paths(context, plan, part, {}, source)
            if paths.direct and paths.reasons and paths.are_the_others_few:
                paths = choose_paths(context, plan, part, {}, source, fewest_rows=0)
            for stream in paths.direct.values():
                path = context.guard.private_directory() / "messages"
                try:
                    suspects = self._suspects(source, stream)
                    request = ("write_messages", stream, suspects.keys, str(path))
                    source.ask(*request, seconds=patience(plan))
                except CannotLookError as error:
                    context.inform(f"{stream.id} is read by the extractor: {reason_of(error)}.")
                    continue
                self._spool(part, path, spool)
                spool.streams[stream.id].suspects = suspects
                sifted.add(stream.id)
        return sifted

    def _suspects(self, source: SourceConnection, stream: SourceStream) -> Suspects:
        if not stream.layout.has_plain_key:
            raise CannotLookError("its key is not made of integers, text or UUIDs")
        self.context.inform(f"Reading {stream.id} directly.")
        ask, folder = partial(self.inspector.bulk, math.inf), self.context.guard.private_directory()

        def gather(path: str) -> None:
            self.context.cancellation.raise_if_requested()
            ask("gather", path)

        with self.at_destination():
            style = self.inspector.begin_bulk(math.inf, stream.id, stream.layout, only_reads=True)
            request = ("read_all", folder, stream, style, _MOST_SUSPECTS)
            read = read_batches(source, *request, take=gather, seconds=patience(self.plan))
            found, unusual = ask("sift", _MOST_SUSPECTS), read["keys"]

        if max(len(found), len(unusual)) >= _MOST_SUSPECTS:
            raise CannotLookError(f"{_MOST_SUSPECTS:,} of its rows or more may differ")
        keys = {tuple(key) for key in unusual} | {tuple(key) for _, *key in found}
        if any(None in key for key in keys):
            raise CannotLookError("one of its keys is null or empty")
        gathered = {tuple(key) for was_gathered, *key in found if was_gathered}
        return Suspects(sorted(keys), equal_rows=read["rows"] - len(gathered))

    def _spool(self, part: Part, path: Path, spool: Spool) -> None:
        """The messages pass the guards that the extractor's would, since a repair loads them."""
        source = extractor_source(self.context, self.plan, part, {})
        stages = [Observing(source.tally.observe), *source.stages, spool]
        for _ in through(stages, _blocks(path)):
            pass
        for _ in rest_of(stages):
            pass
        path.unlink()


def _blocks(path: Path) -> Iterator[Block]:
    with path.open("rb") as file:
        while lines := file.readlines(_BLOCK_BYTES):
            yield Block(b"".join(lines))
