"""Two ways to run a load of the styled tap: on `StatePolicy` alone, and with real processes."""

import json
import shlex
import sys
import uuid
from contextlib import suppress
from itertools import islice
from pathlib import Path
from random import Random

from msgspec import Struct
from msgspec.structs import replace

from meltano_dagster.errors import ConfigurationError, MeltanoDagsterError
from meltano_dagster.load.request import LoadOptions, LoadRequest, Overridden, StateKey
from meltano_dagster.load.resume.settings_switch import settled, switch_to
from meltano_dagster.load.stored.memory import LoadMemory, SettingsReceipt
from meltano_dagster.operations.run import run_block
from meltano_dagster.processes.cancellation import Cancellation
from meltano_dagster.project.blocks import parse_blocks
from meltano_dagster.project.project import MeltanoProject
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.singer.separability import Lineage
from meltano_dagster.singer.state import AIRBYTE, StateLayout, StateStrategy
from meltano_dagster.singer.state_policy import OneOff, StatePolicy, StoredState
from tests.support import styled_tap
from tests.support.styled_tap import SEPARABLE, STREAMS

EVERYTHING = frozenset(STREAMS)
PLACES = ("usual", "scratch", "trial")


def is_known(style):
    """Whether the catalog says which streams lean on which."""
    return style.startswith(("database", "declared child"))


def can_shard(style):
    """Whether that is known, or a user could truly annotate the streams as independent."""
    return is_known(style) or style in SEPARABLE


class Load(Struct, frozen=True):
    streams: frozenset = EVERYTHING
    is_sharded: bool = False
    override: str | None = None
    """`even` narrows the source, and `scratch` is another destination."""
    settings: str | None = None
    """Other settings that nothing calls overrides: `even`, or the destination `trial`."""
    full_refresh: bool = False
    resync: frozenset = frozenset()
    fail: tuple | None = None
    """A stream, and after how many messages the tap that runs it fails."""
    dropped: str | None = None
    """A stream whose rows the loader confirms and does not store. Only `OnPolicy` can see that."""
    timing: int = 0
    """The seed of the order in which the shards of `OnPolicy` take their steps."""
    starts_together: bool = True
    """Whether each of them takes the lock, and then sends something, before any goes on."""

    @property
    def is_even(self):
        return "even" in (self.override, self.settings)

    @property
    def emptied(self):
        """The worst that a loader may do on a refresh."""
        refreshed = self.streams if self.full_refresh else self.resync & self.streams
        return frozenset() if self.override == "even" else refreshed

    @property
    def place(self):
        return "usual" if self.is_even else self.override or self.settings or "usual"


class OnPolicy:
    """Plays the state session's part. Shards take their steps in any order."""

    def __init__(self, style):
        self.style, self.stored, self.memory = style, StoredState(), LoadMemory()
        self.tables = {place: {s: set() for s in STREAMS} for place in PLACES}

    def rows(self, place):
        return self.tables[place]

    def twin(self):
        """A copy, on which to try a run."""
        twin = OnPolicy(self.style)
        twin.stored, twin.memory = self.stored, self.memory
        twin.tables = {p: {s: set(r) for s, r in rows.items()} for p, rows in self.tables.items()}
        return twin

    def run(self, load, source):
        """Return the records that were sent, and whether the load succeeded."""
        if load.is_sharded and not can_shard(self.style):
            return [], False
        parts = [[stream] for stream in sorted(load.streams)] if load.is_sharded else [load.streams]
        if load.is_sharded and self.style == "declared child":
            parts = filter(None, [load.streams - {"date"}, load.streams & {"date"}])
        run_id, self._sent = uuid.uuid4().hex, []
        runs = [self._part(load, frozenset(streams), source, run_id) for streams in parts]
        random, succeeded = Random(load.timing), []
        if load.starts_together:
            random.shuffle(runs)
            for run in runs * 2:
                next(run, None)
        while runs:
            run = random.choice(runs)
            # Long turns have one shard end before another starts, and short ones mingle them.
            steps = list(islice(run, random.choice([1, 1, 2, 100])))
            if not steps or steps[-1] == "succeeded":
                runs.remove(run)
                succeeded.append(bool(steps))
        return self._sent, all(succeeded)

    def _part(self, load, streams, source, run_id):
        if not load.override:
            settings = SettingsReceipt({"even": str(load.is_even)}, load.place)
            switch = switch_to(settings, self.stored, self.memory, now=0, run_id=run_id)
            self.stored, self.memory = settled(settings, switch.stored), switch.memory
        policy = self._policy(load, streams, run_id)
        progress, has_lost = policy.progress(), False
        with suppress(ConfigurationError):
            if load.is_sharded:
                policy.require_bookmarks_for_shards(policy.start)
            yield "locked"
            if policy.is_refresh:
                self.stored = policy.before_sending(self.stored)
            for stream in load.emptied & streams:
                self.tables[load.place][stream] = set()
            yield "sending"
            source = styled_tap.only_even(source) if load.is_even else source
            sent = styled_tap.messages(self.style, policy.given(), streams, source)
            fails = load.fail and load.fail[0] in streams
            for message in sent[: load.fail[1]] if fails else sent:
                if isinstance(message, tuple):
                    if message[0] != load.dropped:
                        self.tables[load.place][message[0]].add(message[1])
                    self._sent.append(message)
                    has_lost = has_lost or message[0] == load.dropped
                    continue
                if load.is_sharded:
                    policy.require_bookmarks_for_shards(message)
                progress = progress.after(message)
                if AIRBYTE not in message:
                    self.stored = policy.in_progress(self.stored, progress.state)
                yield "confirmed"
            if not (fails or has_lost):
                self.stored = policy.after_success(self.stored, progress.state, progress.last or {})
                yield "succeeded"
        if has_lost and progress.last and AIRBYTE not in progress.last:
            reverted = policy.reverted(progress.state, [load.dropped])
            self.stored = policy.in_progress(self.stored, reverted)

    def _policy(self, load, streams, run_id):
        known = is_known(self.style) or load.is_sharded
        parents = {"users": frozenset({"orders"})} if self.style == "declared child" else {}
        replaces = streams == EVERYTHING and not (load.full_refresh or load.is_sharded)
        return StatePolicy(
            self.stored,
            StateLayout({stream: stream for stream in STREAMS}),
            streams,
            EVERYTHING - streams,
            Lineage(parents, EVERYTHING if known else frozenset()),
            load.full_refresh,
            load.resync & streams,
            load.override and OneOff(load.override, load.override, load.override == "scratch"),
            load.is_sharded,
            run_id,
            StateStrategy.REPLACE if replaces else StateStrategy.MERGE,
            place=load.place,
        )


class OnProcesses:
    """The same through `run_block`, which is what both Dagster and the command line call."""

    def __init__(self, style, project):
        self.style, self.project, self.events = style, project, []
        for role in ("tap", "target"):
            command = shlex.join([sys.executable, "-IS", styled_tap.__file__, role])
            project.write(f"bin/{role}", f'#!/bin/sh\nexec {command} "$@"\n')
        project.target["config"] = {"destination": "usual"}
        project.save()

    def rows(self, place):
        return {s: set(map(int, self.project.lines(f"{place}/{s}"))) for s in STREAMS}

    def set_world(self, source, **more):
        self.project.write(
            "world.json", json.dumps({"style": self.style, "source": source, **more})
        )
        for path in Path(self.project.root).glob("sent-*"):
            path.unlink()

    def sent(self):
        return [(s, int(row)) for s in STREAMS for row in self.project.lines(f"sent-{s}")]

    def run(self, load, source):
        self.set_world(source, fail=load.fail, emptied=sorted(load.emptied))
        in_shards = {"shards": 3, "independent_streams": self.style in SEPARABLE}
        self.project.tap["annotations"] = {"dagster": in_shards if load.is_sharded else {}}
        usual = Workspace(MeltanoProject(self.project.save().root))
        plugin, changes = "target-files", {"destination": load.place}
        if load.is_even:
            plugin, changes = "tap-shop", {"even": True}
        workspace = usual.with_settings(plugin, changes)
        [pair] = parse_blocks(usual.project, ["tap-shop", "target-files"])
        request = LoadRequest(pair, StateKey.of(usual, pair), LoadOptions(load.full_refresh))
        request = replace(
            request,
            streams=None if load.streams == EVERYTHING else load.streams,
            resync=load.resync & load.streams,
            overridden=Overridden(frozenset({(plugin, *changes)})) if load.override else None,
        )
        try:
            with RunContext.start(
                workspace, self.events.append, Cancellation(), run_id=uuid.uuid4(), trigger="test"
            ) as context:
                run_block(context, request)
        except MeltanoDagsterError as error:
            if not (load.fail or "cannot run in shards" in str(error)):
                raise
            return self.sent(), False
        return self.sent(), True
