"""Kill a process of a direct copy at a random moment while the source is written to, and resume.

COPY_CHAOS_ROUNDS says how many rounds to play. Each is seeded by its number.
"""

import datetime as dt
import os
import random
import signal
import time
from contextlib import suppress

import psutil
import pytest

from meltano_dagster.databases.in_plugin import extractors, server
from tests.support.large_tables import create_large, is_copied, written_to
from tests.support.project import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.seeded]

_ROUNDS = int(os.environ.get("COPY_CHAOS_ROUNDS", "1"))
# Each by a word of its command line.
_INSPECTOR, _SOURCE = (each.__name__.partition("databases.")[2] for each in (server, extractors))
_VICTIMS = ("runner", _INSPECTOR, "runner", _SOURCE, "--catalog", "bin/target")
_CASES = [("duckdb" if seed % 5 in (1, 3) else "postgres", seed) for seed in range(_ROUNDS)]


def _strike(replica, run, victim, private, dice):
    """Signal the victim while the sample is loaded, or a moment after the bulk has begun."""
    is_plugin = victim in _VICTIMS[-2:]

    def has_begun():
        if is_plugin or is_early:
            return any("Copying directly" in line for line in replica.lines("output.txt"))
        return any(private.glob("*/*/sample")) or any(private.glob("*/*/from-byte-*"))

    is_early = dice.random() < 0.25
    wait_until(lambda: has_begun() or run.poll() is not None, pause=0.01)
    time.sleep(dice.uniform(0.05, 1.5) if is_plugin or is_early else dice.uniform(0, 0.2))
    with suppress(psutil.Error):
        runner = psutil.Process(run.pid)
        named = (each for each in runner.children() if victim in " ".join(each.cmdline()))
        for process in [runner] if victim == "runner" else named:
            process.send_signal(dice.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM]))


def _require_rows_before_the_bookmark(replica):
    bookmark = replica.bookmarks().get("public-orders", {}).get("replication_key_value")
    if bookmark:
        before = "SELECT id, md5(note) FROM orders WHERE updated_at < %s"
        expected = replica.source.query(before, [dt.datetime.fromisoformat(bookmark)])
        assert not set(expected) - set(replica.sql("SELECT id, md5(note) FROM raw.orders"))


@pytest.mark.parametrize(("replica", "seed"), _CASES, indirect=["replica"])
def test_no_bookmark_runs_ahead_and_nothing_is_left_behind(replica, seed, tmp_path):
    dice, private = random.Random(seed), tmp_path / "tmp"
    private.mkdir()
    create_large(replica.source, width=24)  # Three batches.
    if _VICTIMS[seed % len(_VICTIMS)] == "--catalog":  # For this one the tap must be started.
        replica.source.query(
            "CREATE TABLE odd (id int PRIMARY KEY, updated_at date, wait interval)"
        )
        replica.tap["schema"] = {"public-odd": {"wait": {"type": ["string", "null"]}}}
    replica.replicate("INCREMENTAL", key="updated_at").save()
    if dice.random() < 0.5:  # Then what is killed is a large increment.
        replica.run()
        replica.source.query(
            "UPDATE orders SET note = reverse(note), updated_at = updated_at + interval '30 days'"
        )

    with (
        written_to(replica.source, seed),
        replica.started("run", *replica.pair, env={"TMPDIR": str(private)}) as run,
    ):
        _strike(replica, run, _VICTIMS[seed % len(_VICTIMS)], private, dice)
        run.wait(120)
    wait_until(lambda: not any(private.glob("meltano-dagster-run-*")))
    assert not any(
        "Traceback" in line and " | " not in line for line in replica.lines("output.txt")
    )
    _require_rows_before_the_bookmark(replica)

    replica.run()
    assert is_copied(replica)
    tables = "SELECT table_name FROM information_schema.tables WHERE table_name LIKE '%stage%'"
    assert replica.sql(tables) == []
