"""A load as it was asked for, and the ID that its state is kept under."""

from __future__ import annotations

import datetime as dt
import re
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import replace

from meltano_dagster.errors import ConfigurationError
from meltano_dagster.project.blocks import Pair
from meltano_dagster.project.entries import Schedule
from meltano_dagster.project.plugin import Plugin
from meltano_dagster.project.project import MeltanoProject
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.singer.state import StateStrategy


class StateKeyKind(Enum):
    """How a state ID came by its name."""

    PAIR = auto()
    """`[environment:]extractor-to-loader[:suffix]`, as `run` and Dagster make it."""
    SCHEDULE = auto()
    """The name of a schedule of an extractor and a loader."""
    NAMED = auto()
    """Whatever `--state-id` says."""
    GENERATED = auto()
    """`time--extractor--loader`, for one run of `el` that was given none."""


class StateKey(Struct, frozen=True):
    """A state ID. Nothing else builds one or takes one apart."""

    id: str
    kind: StateKeyKind = StateKeyKind.NAMED
    suffix: str | None = None

    @classmethod
    def of(
        cls,
        workspace: Workspace,
        pair: Pair,
        schedule: Schedule | None = None,
        suffix: str | None = None,
    ) -> StateKey:
        """The pair's own ID, or that of a schedule which names the pair rather than a job."""
        if schedule and not schedule.job:
            return cls(":".join(filter(None, [schedule.name, suffix])), StateKeyKind.SCHEDULE)
        suffix = suffix or workspace.resolver.state_id_suffix()
        parts = [workspace.environment_name, route_of(pair.extractor, pair.loader), suffix]
        for part in parts:
            if part and ":" in part:
                raise ConfigurationError(
                    f"'{part}' cannot be part of a state ID, whose parts a colon separates."
                )
        return cls(":".join(filter(None, parts)), StateKeyKind.PAIR, suffix or None)

    @classmethod
    def generated(cls, pair: Pair) -> StateKey:
        now = dt.datetime.now(dt.timezone.utc).strftime("%Y-%m-%dT%H%M%S")
        return cls(f"{now}--{pair.extractor.name}--{pair.loader.name}", StateKeyKind.GENERATED)

    @staticmethod
    def is_generated(state_id: str) -> bool:
        return re.match(r"\d{4}-\d\d-\d\dT\d{6}--.+--", state_id) is not None

    @property
    def environment(self) -> str | None:
        """The environment that it names, if it is of the form that `run` gives."""
        return self.id.partition(":")[0] if ":" in self.id else None

    def is_beside(self, other: StateKey | None, extractor: Plugin) -> bool:
        """Whether it is another ID that `run` gives this extractor in the same environment."""
        route = self.id.split(":")[1] if self.environment else self.id
        is_other = other is None or (other.id != self.id and other.environment == self.environment)
        return is_other and route.startswith(f"{extractor.name}-to-")

    def names(self, extractor: Plugin, loader: Plugin) -> bool:
        """Whether it has one of the forms that say which pair it is for."""
        is_of_run = self.id.split(":")[1:2] == [route_of(extractor, loader)]
        return is_of_run or self.id.endswith(f"--{extractor.name}--{loader.name}")


def route_of(extractor: Plugin, loader: Plugin) -> str:
    """A pair as one word, for state IDs and the names of jobs."""
    return f"{extractor.name}-to-{loader.name}"


class LoadOptions(Struct, frozen=True):
    """The flags of a run, which hold for each of its pairs."""

    full_refresh: bool = False
    force: bool = False
    save_state: bool = True
    strategy: StateStrategy | None = None
    refresh_catalog: bool = False
    waits: bool = False
    """Whether to wait for a state ID that another run holds, rather than fail."""
    accept_changes: bool = False
    """Whether to take the source's streams and columns, as they are now, for the accepted ones."""
    accept_destination: bool = False
    """Whether to resume without checking that the tables have their earlier rows."""


class ShardChoice(Struct, frozen=True):
    """One of an extractor's shards, for a caller that runs each as a step of its own."""

    index: int
    known_streams: Sequence[str]
    roots: Mapping[str, str]
    """For each child stream, the ancestor whose shard it shares."""
    seconds: Mapping[str, float] = field(default_factory=dict)
    """How long each stream last took, as every step must see it."""


class Overridden(Struct, frozen=True):
    """What a launch has given one run in place of the usual. That may make the run one-off."""

    settings: frozenset[tuple[str, ...]] = frozenset()
    """Each as its plugin's name and its own."""
    variables: frozenset[str] = frozenset()
    has_mappings: bool = False
    has_environment: bool = False
    keeps_usual_state: bool = False
    """Whether the user vouches that the run is as good as a usual one."""


class Launchpad(Struct, frozen=True):
    """The config of the Dagster run that a load is part of, to which a remedy adds its fields."""

    run_config: Mapping[str, Any]
    resource_key: str
    is_verifying: bool = False


class LoadRequest(Struct, frozen=True):
    """What was asked of one pair. Nothing has been resolved, discovered or checked yet."""

    pair: Pair
    state_key: StateKey | None
    """With none, the load neither reads nor writes state."""
    options: LoadOptions = field(default_factory=LoadOptions)
    streams: frozenset[str] | None = None
    """A subset of the selected streams."""
    resync: frozenset[str] = frozenset()
    """Streams that start from scratch, while any others resume."""
    shard: ShardChoice | None = None
    window: Mapping[str, str] | None = None
    """For a backfill, the extractor's settings that bound its window. They may be none."""
    is_narrowed: bool = False
    """Whether an option such as `--select` narrows what the project's files select."""
    overridden: Overridden | None = None
    branch: str | None = None
    """The Dagster+ branch deployment that it runs in."""
    task: str | None = None
    """The job or schedule whose `env` it runs with, which a remedy must go through too."""
    launchpad: Launchpad | None = None
    """None on the command line."""

    def __str__(self) -> str:
        return str(self.pair)

    @property
    def kind(self) -> Literal["usual", "subset", "one-off", "window"]:
        """What its caller says that it is. Overrides that change nothing leave a run as usual."""
        if self.window is not None:
            return "window"
        if self.overridden and not self.overridden.keeps_usual_state:
            return "one-off"
        return "subset" if self.is_narrowed or self.streams is not None else "usual"

    @property
    def state_id(self) -> str | None:
        """The ID whose state and memory outlast this load, if it has one."""
        key = self.state_key
        return key.id if key and key.kind is not StateKeyKind.GENERATED else None

    @property
    def plugins(self) -> list[Plugin]:
        return self.pair.plugins

    def within(self, project: MeltanoProject) -> LoadRequest:
        return replace(self, pair=self.pair.within(project))
