"""Holding back: a refusal stops only its own streams, and those that cannot run without them."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from meltano_dagster.refusals import Refusal
from meltano_dagster.singer.catalog import Stream
from meltano_dagster.singer.separability import Lineage


def free_streams(
    streams: Sequence[Stream], refusals: Sequence[Refusal], lineage: Lineage
) -> list[Stream]:
    """The streams that may still be loaded."""
    refused = {name for refusal in refusals for name in refusal.streams}
    held = with_relatives(refused, streams, lineage)
    return [stream for stream in streams if stream.id not in held]


def with_relatives(ids: Collection[str], streams: Sequence[Stream], lineage: Lineage) -> set[str]:
    """These streams with their parents and children, and those that share a log with one."""
    families = [{child, *ancestors} for child, ancestors in lineage.ancestors.items()]
    families.append({stream.id for stream in streams if stream.is_log_based})
    related = set(ids)
    while joining := [each for each in families if each & related and each - related]:
        related.update(*joining)
    return related
