"""Whatever befalls the settings, the source and the warehouse, a green run leaves nothing behind.

Seeded sequences on real processes and target-duckdb. CHAOS_ROUNDS asks for more of them.
"""

import json
import os
import re
import shlex
import shutil
from itertools import count
from random import Random

import pytest

from tests.support.timed import Timed, ago, where

SEEDS = range(max(int(os.environ.get("CHAOS_ROUNDS", "20")) // 25, 1))


class World:
    """`orders` gets rows of long ago, so that no lookback hides a loss, and `users` late ones."""

    def __init__(self, warehouse, random):
        self.timed, self.warehouse, self.random = Timed(warehouse), warehouse, random
        self.ids, self.may_stop = count(4), False
        self.file, self.backup = warehouse.root / "dev.duckdb", warehouse.root / "backup.duckdb"
        self.timed.run()
        shutil.copy(self.file, self.backup)

    def new_rows(self):
        for key in (next(self.ids), next(self.ids)):
            self.timed.tables["orders"][key] = ago(days=1000 - key)
            self.timed.tables["users"][key] = ago(minutes=self.random.uniform(0, 10))

    def a_row_far_ahead(self):
        self.timed.tables["users"][next(self.ids)] = ago(days=-20_000)

    def a_trial(self):
        trials = [
            {"TAP_SHOP_BELOW": "5"},
            {"TAP_SHOP_START_DATE": ago(minutes=1)},
            {"TAP_SHOP_STREAM_OPTIONS": json.dumps(where("id > 1000", stream="orders"))},
            {"TARGET_DUCKDB_DEFAULT_TARGET_SCHEMA": "scratch"},
        ]
        options = self.random.choice([[], ["--full-refresh"]])
        self.timed.run(*options, env=self.random.choice(trials), ok=None)

    def a_failure(self):
        path = self.warehouse.write("fail", str(self.random.randint(0, 6)))
        self.timed.run(ok=None)
        path.unlink()

    def a_restored_warehouse(self):
        self.an_ordinary_run()
        shutil.copy(self.backup, self.file)
        self.may_stop = True

    def an_ordinary_run(self):
        remedies = re.findall(r"`meltano-dagster (resync .*?)`", self.timed.run(ok=None))
        assert self.may_stop or not remedies, "a sound pipeline was stopped"
        for remedy in remedies:
            self.warehouse.cli(*shlex.split(remedy))
        self.may_stop = False
        for name, table in self.timed.tables.items():
            assert {key for (key,) in self.warehouse.sql(f"SELECT id FROM raw.{name}")} == set(
                table
            )


@pytest.mark.slow
@pytest.mark.seeded
@pytest.mark.parametrize("seed", SEEDS)
def test_a_green_run_leaves_nothing_behind(warehouse, seed):
    random = Random(seed)
    world = World(warehouse, random)
    steps = [world.a_row_far_ahead, world.a_failure, world.a_restored_warehouse]
    steps += [world.a_trial, world.an_ordinary_run] * 2
    for step in [*random.sample(steps, len(steps)), world.an_ordinary_run]:
        print(step.__name__)
        world.new_rows()
        step()
