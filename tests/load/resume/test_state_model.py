"""Whatever the style of state, and whatever runs came before, an ordinary run misses no row.

The machine runs on `StatePolicy` alone, and on real processes for CHAOS_ROUNDS sequences.
"""

import os
import tempfile
from itertools import product
from random import Random

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)
from msgspec.structs import replace

from tests.support.project import Project
from tests.support.state_model import Load, OnPolicy, OnProcesses, can_shard
from tests.support.styled_tap import SEPARABLE, STREAMS, STYLES


def any_load(seed):
    """One draw for a whole load is quicker than one for each field, and gives more odd ones."""
    random = Random(seed)

    def sometimes(chance, value):
        return value if random.random() < chance else None

    return Load(
        streams=frozenset(random.sample(STREAMS, random.randint(1, 3))),
        is_sharded=random.random() < 0.25,
        override=sometimes(0.3, random.choice(["even", "scratch", "scratch"])),
        full_refresh=random.random() < 0.25,
        resync=frozenset(sometimes(0.2, [random.choice(STREAMS)]) or ()),
        fail=sometimes(0.4, (random.choice(STREAMS), random.randint(0, 4))),
        dropped=sometimes(0.15, random.choice(STREAMS)),
        timing=seed,
        starts_together=random.random() < 0.5,
    )


LOADS = st.integers(0, 2**30).map(any_load)
SOMETIMES = st.sampled_from([False, False, True])
NEW_ROWS = st.sampled_from([STREAMS, STREAMS[::-1], (), *((s, s) for s in STREAMS)])


class Pipeline(RuleBasedStateMachine):
    def __init__(self, runner_for, styles):
        super().__init__()
        self.runner_for, self.styles = runner_for, styles
        self.source = {stream: [number] for number, stream in enumerate(STREAMS, 1)}
        # The rows that the state ID is known to have taken note of, while streams are separable.
        self.noted = None
        # The streams whose bookmarks a one-off refresh took from the state ID, and left it without.
        self.unmarked = set()
        self.has_run_as_usual = False

    @initialize(data=st.data())
    def choose_a_style(self, data):
        self.style = data.draw(st.sampled_from(self.styles))
        self.runner = self.runner_for(self.style)
        self.noted = set() if self.style == "database" else None

    @rule(new_rows=NEW_ROWS, load=LOADS, then_ordinary=SOMETIMES)
    def any_run(self, new_rows, load, then_ordinary):
        self.add(new_rows)
        sent, succeeded = self.run(load)
        if succeeded and load.override != "even":
            tables = self.runner.rows(load.place)
            assert all(tables[s] == set(self.source[s]) for s in load.streams), "green, but short"
        # A child that moves no bookmark when it runs alone has no progress to keep.
        is_blind = self.style == "leaning" and "orders" not in load.streams
        if succeeded and sent and not is_blind:
            again = replace(load, full_refresh=False, resync=frozenset())
            assert self.run(again)[0] == [], "repeating it read rows again"
        self.a_whole_run_would_miss_nothing(Load(override=None if load.is_even else load.override))
        if then_ordinary:
            self.ordinary_run()

    @precondition(lambda self: self.has_run_as_usual)
    @rule(new_rows=NEW_ROWS, load=LOADS, changed=st.sampled_from(["even", "trial"]))
    def a_run_with_other_settings(self, new_rows, load, changed):
        self.add(new_rows)
        self.noted = None
        self.runner.run(replace(load, override=None, settings=changed), self.source)
        self.a_whole_run_would_miss_nothing(Load())

    def add(self, new_rows):
        for stream in new_rows:
            self.source[stream].append(max(map(max, self.source.values())) + 1)

    def a_whole_run_would_miss_nothing(self, whole):
        """Were that the next run, no later refresh could hide a loss."""
        if isinstance(self.runner, OnPolicy):
            twin = self.runner.twin()
            assert twin.run(whole, self.source)[1]
            assert twin.rows(whole.place) == self.every_row(), "a whole run left rows behind"

    def every_row(self):
        return {stream: set(rows) for stream, rows in self.source.items()}

    def ordinary_run(self):
        assert self.run(Load())[1]
        assert self.runner.rows("usual") == self.every_row()
        if self.style in SEPARABLE:
            self.noted = {(stream, row) for stream, rows in self.source.items() for row in rows}

    def teardown(self):
        if hasattr(self, "runner"):
            self.ordinary_run()

    def run(self, load):
        sent, succeeded = self.runner.run(load, self.source)
        self.has_run_as_usual |= succeeded and not load.override
        refreshed = load.streams if load.full_refresh else load.resync & load.streams
        if self.noted is not None and refreshed and load.override != "scratch":
            self.noted = {record for record in self.noted if record[0] not in refreshed}
            # Until it has a bookmark again, nothing shows that such a stream is on its own.
            may_lean = not succeeded or not self.unmarked.isdisjoint(refreshed)
            self.noted = None if may_lean and self.style != "database" else self.noted
        if load.override == "even":
            self.unmarked |= refreshed
        elif succeeded and not load.override:
            self.unmarked -= load.streams
        if self.noted is not None and not load.override:
            assert self.noted.isdisjoint(sent), "a separable stream was read twice"
            self.noted |= set(sent) if succeeded else set()
        return sent, succeeded


@pytest.mark.seeded
@pytest.mark.parametrize("style", STYLES)
def test_on_the_policy(style):
    examples = int(os.environ.get("MODEL_EXAMPLES", "20"))
    run_state_machine_as_test(
        lambda: Pipeline(OnPolicy, [style]),
        settings=settings(max_examples=examples, stateful_step_count=15),
    )


@pytest.mark.parametrize("style", list(filter(can_shard, STYLES)))
def test_however_shards_take_turns_a_refresh_that_fails_in_one_is_finished_later(style):
    source = {stream: [number] for number, stream in enumerate(STREAMS, 1)}
    loaded = OnPolicy(style)
    loaded.run(Load(), source)
    for stream, is_full, timing in product(STREAMS, (False, True), range(40)):
        runner, resync = loaded.twin(), frozenset({stream})
        load = Load(is_sharded=True, full_refresh=is_full, resync=resync, fail=(stream, 0))
        runner.run(replace(load, timing=timing, starts_together=False), source)
        runner.run(Load(), source)
        assert runner.rows("usual") == loaded.rows("usual"), (stream, is_full, timing)


@pytest.mark.seeded
def test_on_real_processes(tmp_path):
    def runner_for(style):
        return OnProcesses(style, Project(tempfile.mkdtemp(dir=tmp_path)))

    examples = int(os.environ.get("CHAOS_ROUNDS", "20")) // 5
    run_state_machine_as_test(
        lambda: Pipeline(runner_for, list(STYLES)),
        settings=settings(max_examples=examples, stateful_step_count=4),
    )
