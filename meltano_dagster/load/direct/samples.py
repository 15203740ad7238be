"""The samples of the streams that are copied, on their way through the plugins."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from msgspec.structs import replace

from meltano_dagster.databases.bulk import Sample
from meltano_dagster.databases.process import CannotLookError
from meltano_dagster.load.capture.completion import is_change
from meltano_dagster.load.capture.slot_reading import state_message
from meltano_dagster.load.plan.plan import LoadPlan
from meltano_dagster.load.transfer.stages import Stage
from meltano_dagster.singer.block import Block
from meltano_dagster.singer.exact_json import parse_json
from meltano_dagster.singer.state import BOOKMARKS, State

_MOST_CHANGES = 20_000


def narrowed_to(samples: Mapping[str, Sample], plan: LoadPlan) -> LoadPlan:
    """The plan in which the tap sends only the sample of each of these streams."""
    extractor = plan.pipeline.extractor
    options = dict(extractor.config().get("stream_options") or {})
    for name, sample in samples.items():
        own = options.get(name) or {}
        clauses = [*(own.get("custom_where_clauses") or ()), sample.clause_for_tap]
        options[name] = {**own, "custom_where_clauses": clauses}
    extractor = replace(extractor, mapping={**extractor.mapping, "stream_options": options})
    return replace(plan, pipeline=replace(plan.pipeline, extractor=extractor))


def with_bookmarks(state: State, other: State, streams: Iterable[str]) -> State:
    """A state in which these streams have the bookmarks that they have in another, or none."""
    names, theirs = set(streams), other.get(BOOKMARKS) or {}
    kept = {name: mark for name, mark in (state.get(BOOKMARKS) or {}).items() if name not in names}
    return {**state, BOOKMARKS: kept | {name: theirs[name] for name in theirs if name in names}}


class Sampling(Stage):
    """The stage that keeps the bookmarks of samples from the loader, until their bulk is in.

    It also notes the keys that the plugins load, since the bulk must leave those rows alone.
    """

    def __init__(self, samples: Mapping[str, Sample], given: State) -> None:
        self.last_state: State = {}
        """As the tap sent it."""
        self._samples, self._given = samples, given
        self._keys: dict[str, dict[bytes, bool]] = {}
        """By stream, whether each key came from the log of changes, and not with the sample."""

    def passed(self, block: Block) -> Iterable[Block]:
        return [Block(b"".join(self._lines(block)))]

    def keys(self, stream: str) -> tuple[int, str]:
        """How many keys a stream's records had, and those from the log as JSON lists."""
        keys = self._keys.get(stream, {})
        if len(keys) >= _MOST_CHANGES:
            raise CannotLookError("many of its rows changed while its sample was loaded")
        logged = ",".join(f"[{key.decode()}]" for key, is_logged in keys.items() if is_logged)
        return len(keys), f"[{logged}]"

    def _lines(self, block: Block) -> Iterator[bytes]:
        for line, message in zip(block.lines, block.messages, strict=True):
            if message.kind == "STATE":
                self.last_state = parse_json(bytes(message.value))
                yield state_message(with_bookmarks(self.last_state, self._given, self._samples))
                continue
            if message.record and message.stream in self._samples:
                keys = self._keys.setdefault(message.stream, {})
                names = self._samples[message.stream].stream.layout.key
                if len(keys) < _MOST_CHANGES:
                    key = b",".join(bytes(message.record.get(name, b"null")) for name in names)
                    keys[key] = is_change(message.record)
            yield line
