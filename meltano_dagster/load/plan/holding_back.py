"""Holding back: a refusal stops only its own streams, and those that cannot run without them."""

from __future__ import annotations

from collections.abc import Sequence

from meltano_dagster.refusals import Refusal
from meltano_dagster.singer.catalog import Stream
from meltano_dagster.singer.separability import Lineage


def free_streams(
    streams: Sequence[Stream], refusals: Sequence[Refusal], lineage: Lineage
) -> list[Stream]:
    """The streams that may still be loaded: none that is related, or shares a log with one."""
    refused = {name for refusal in refusals for name in refusal.streams}
    families = lineage.families({stream.id for stream in streams if stream.is_log_based})
    held = refused.union(*(family for family in families if family & refused))
    return [stream for stream in streams if stream.id not in held]
