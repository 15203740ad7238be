"""A refusal holds back its streams and their relatives, and no others."""

import pytest

from meltano_dagster.load.plan.lineage import free_streams
from meltano_dagster.refusals import Refusal
from meltano_dagster.singer.catalog import Stream
from meltano_dagster.singer.separability import Lineage

STREAMS = [Stream(name, name) for name in ("issues", "notes", "votes", "labels")] + [
    Stream(name, name, replication_method="LOG_BASED") for name in ("users", "orders")
]
LINEAGE = Lineage({"notes": frozenset({"issues"}), "votes": frozenset({"issues"})})


@pytest.mark.parametrize(
    ("refused", "free"),
    [
        ("labels", "issues notes votes users orders"),
        ("notes", "labels users orders"),
        ("issues", "labels users orders"),
        ("users", "issues notes votes labels"),
    ],
)
def test_a_family_and_a_log_are_held_back_whole(refused, free):
    refusal = Refusal("any", "A reason.", {refused: ""})
    assert [stream.id for stream in free_streams(STREAMS, [refusal], LINEAGE)] == free.split()
