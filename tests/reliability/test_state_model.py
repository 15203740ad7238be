"""Whatever the style of state, and whatever runs came before, an ordinary run misses no row.

The machine runs on `StatePolicy` alone, and on real processes for CHAOS_ROUNDS sequences.
"""

import os
import tempfile
from dataclasses import replace

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from tests.support.project import Project
from tests.support.state_model import EVERYTHING, Load, OnPolicy, OnProcesses
from tests.support.styled_tap import SEPARABLE, STREAMS, STYLES

STREAM = st.sampled_from(STREAMS)
SOME = st.frozensets(STREAM, min_size=1)
LOADS = st.builds(
    Load,
    streams=SOME | st.just(EVERYTHING),
    is_sharded=st.sampled_from([False, False, True]),
    override=st.sampled_from([None, None, None, "even", "scratch"]),
    full_refresh=st.sampled_from([False, False, True]),
    resync=st.sampled_from([frozenset()] * 6 + [frozenset({stream}) for stream in STREAMS]),
    fail=st.none() | st.tuples(STREAM, st.integers(0, 5)),
    dropped=st.sampled_from([None] * 12 + [*STREAMS]),
)


class Pipeline(RuleBasedStateMachine):
    def __init__(self, runner_for, styles):
        super().__init__()
        self.runner_for, self.styles = runner_for, styles
        self.source = {stream: [number] for number, stream in enumerate(STREAMS, 1)}
        # The rows that the state ID is known to have taken note of, while streams are separable.
        self.noted = None

    @initialize(data=st.data())
    def choose_a_style(self, data):
        self.style = data.draw(st.sampled_from(self.styles))
        self.runner = self.runner_for(self.style)
        self.noted = set() if self.style == "database" else None

    @rule(streams=st.lists(STREAM, min_size=1, max_size=4))
    def new_rows(self, streams):
        for stream in streams:
            self.source[stream].append(max(map(max, self.source.values())) + 1)

    @rule(load=LOADS, is_reversed=st.booleans())
    def any_run(self, load, is_reversed):
        sent, succeeded = self.run(load, lambda streams: sorted(streams, reverse=is_reversed))
        if succeeded and load.override != "even":
            tables = self.runner.rows(load.place)
            assert all(tables[s] == set(self.source[s]) for s in load.streams), "green, but short"
        # A child that moves no bookmark when it runs alone has no progress to keep.
        is_blind = self.style == "leaning" and (load.is_sharded or "orders" not in load.streams)
        # Shards that refresh one position void each other's progress aside, which is safe.
        is_contested = load.is_sharded and bool(load.emptied or load.override)
        if succeeded and sent and not is_blind and (self.style in SEPARABLE or not is_contested):
            again = replace(load, full_refresh=False, resync=frozenset())
            assert self.run(again)[0] == [], "repeating it read rows again"

    @rule()
    def ordinary_run(self):
        assert self.run(Load())[1]
        assert self.runner.rows("usual") == {s: set(rows) for s, rows in self.source.items()}
        if self.style in SEPARABLE:
            self.noted = {(stream, row) for stream, rows in self.source.items() for row in rows}

    def teardown(self):
        if hasattr(self, "runner"):
            self.ordinary_run()

    def run(self, load, order=sorted):
        sent, succeeded = self.runner.run(load, self.source, order)
        refreshed = load.streams if load.full_refresh else load.resync & load.streams
        if self.noted is not None and refreshed and load.override != "scratch":
            self.noted = {record for record in self.noted if record[0] not in refreshed}
            # Until it has a bookmark again, nothing shows that such a stream is on its own.
            self.noted = self.noted if succeeded or self.style == "database" else None
        if self.noted is not None and not load.override:
            assert self.noted.isdisjoint(sent), "a separable stream was read twice"
            self.noted |= set(sent) if succeeded else set()
        return sent, succeeded


@pytest.mark.parametrize("style", STYLES)
def test_on_the_policy(style):
    examples = int(os.environ.get("MODEL_EXAMPLES", "40"))
    run_state_machine_as_test(
        lambda: Pipeline(OnPolicy, [style]),
        settings=settings(max_examples=examples, stateful_step_count=20),
    )


def test_on_real_processes(tmp_path):
    def runner_for(style):
        return OnProcesses(style, Project(tempfile.mkdtemp(dir=tmp_path)))

    examples = int(os.environ.get("CHAOS_ROUNDS", "20")) // 5
    run_state_machine_as_test(
        lambda: Pipeline(runner_for, list(STYLES)),
        settings=settings(max_examples=examples, stateful_step_count=10),
    )
