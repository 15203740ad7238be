"""What `prepare` found out, kept under `.meltano` for the definitions to be built from."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence

from msgspec import Struct, convert, field
from msgspec.structs import asdict

from meltano_dagster.dbt.prepare import PreparedDbt, StreamKey
from meltano_dagster.destinations.names import Table
from meltano_dagster.files import write_atomically
from meltano_dagster.load.plan.shards import dealer
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.singer.catalog import Stream

FORMAT = 1


class PreparedPair(Struct, frozen=True):
    """The streams of one pair, or of an extractor that has no loader."""

    streams: tuple[Stream, ...]
    """Those that reach the loader, with the columns that they have there."""
    selected: tuple[str, ...]
    """Those that the extractor sends, which a mapping may drop; shards are dealt from these."""
    can_subset: bool
    roots: Mapping[str, str] = field(default_factory=dict)
    """For an extractor with shards, the stream that each child stream goes with."""
    uncatalogued: tuple[str, ...] = ()
    """Those of `streams` that loads have sent, though the catalog lacks them."""
    sent_as: Mapping[str, str] = field(default_factory=dict)
    """By a stream's ID, the other name that loads have sent it under."""
    can_verify: bool = False
    """Whether its destination may be one that can be looked into."""
    seconds: Mapping[str, float] = field(default_factory=dict)
    """For an extractor with shards, the streams' durations that they are dealt by."""

    def shards(self, count: int) -> list[list[str]]:
        """The selected streams of each shard."""
        shard_of = dealer(self.selected, self.roots, count, self.seconds)
        dealt: list[list[str]] = [[] for _ in range(count)]
        for name in self.selected:
            dealt[shard_of(name)].append(name)
        return dealt


class Prepared(Struct, frozen=True):
    """All that is known of one environment's streams, tables and dbt projects."""

    pairs: Mapping[str, PreparedPair] = field(default_factory=dict)
    dbt: Mapping[str, PreparedDbt] = field(default_factory=dict)
    errors: Mapping[str, str] = field(default_factory=dict)
    """By a pair's key or a plugin's name: why it could not be prepared."""
    with_state: Sequence[str] = ()
    """The keys of the pairs that have state, for `plan_pairs`."""
    unpaired: Mapping[str, PreparedPair] = field(default_factory=dict)
    """By the name of an extractor that has no loader."""
    tables: Mapping[StreamKey, Sequence[Table]] = field(default_factory=dict)
    """Where each stream may be kept, likeliest first."""


def read_prepared(workspace: Workspace) -> Prepared:
    """What the last `prepare` found. If missing, damaged or of another format, it is empty."""
    try:
        data = json.loads((workspace.prepared_directory / "prepared.json").read_bytes())
        if data["format"] != FORMAT:
            return Prepared()
        data["tables"] = {tuple(key): tables for key, tables in data.get("tables", ())}
        return convert(data, Prepared)
    except (OSError, ValueError, KeyError, TypeError):
        return Prepared()


def write_prepared(workspace: Workspace, prepared: Prepared) -> None:
    # JSON has no key that is a tuple.
    data = {"format": FORMAT, **asdict(prepared), "tables": list(prepared.tables.items())}
    write_atomically(
        workspace.prepared_directory / "prepared.json", json.dumps(data, default=asdict)
    )
