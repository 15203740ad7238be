"""The options of a run: from its flags, and else from the variables that stand for them."""

from __future__ import annotations

import math
import uuid
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from meltano_dagster.errors import ConfigurationError
from meltano_dagster.load.request import LoadOptions
from meltano_dagster.project.blocks import Block, parse_blocks
from meltano_dagster.project.entries import Job, Schedule
from meltano_dagster.project.yaml.read import YamlMap, where_in
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.installing import with_locks
from meltano_dagster.singer.state import StateStrategy

STRATEGIES = {"auto": None, "merge": StateStrategy.MERGE, "overwrite": StateStrategy.REPLACE}


class RunOptions(Struct, frozen=True):
    """The options of a run. `load` has those that hold for each of its pairs."""

    load: LoadOptions = field(default_factory=LoadOptions)
    state_id_suffix: str | None = None
    run_id: uuid.UUID | None = None
    timeout: float | None = None

    def applied_to(self, context: RunContext) -> RunContext:
        """A context with this run ID, and with this timeout from now on."""
        cancellation = context.cancellation.limited(self.timeout)
        return replace(context, cancellation=cancellation, run_id=self.run_id or context.run_id)


def run_options(
    flags: Mapping[str, Any], *variables: Mapping[str, str], is_elt: bool = False
) -> RunOptions:
    """Join flags and variables. A flag beats its variable, and later variables beat earlier ones.

    `flags` are named as on the command line, or as fields of `LoadOptions`, and one that is None or
    False was not given. `is_elt` is for `el`, `elt` and a schedule of an extractor and a loader.
    """
    values = {name: flag for name, flag in flags.items() if flag is not None and flag is not False}
    for name, (variable, read, expected) in VARIABLES.items():
        layer = next((each for each in reversed(variables) if variable in each), None)
        if name in values or layer is None or (is_elt and name in _OF_RUN_ALONE):
            continue
        try:
            if text := layer[variable].strip():  # An empty one undoes those below it.
                values[name] = read(text)
        except (KeyError, ValueError):
            raise ConfigurationError(
                f"{variable} must be {expected}.", location=where_in(layer, variable)
            ) from None
    own = {name: values.pop(name, None) for name in ("state_id_suffix", "run_id", "timeout")}
    strategy = STRATEGIES[values.pop("state_strategy", "auto")]
    saves = not values.pop("no_state_update", False)
    return RunOptions(LoadOptions(strategy=strategy, save_state=saves, **values), **own)


def declared_env(job: Job | None, schedule: Schedule | None) -> YamlMap:
    """What stands in for the shell: a job's `env`, and above it that of the schedule."""
    merged = YamlMap()
    for env in (entry.env for entry in (job, schedule) if entry):
        for name, value in env.items():
            merged.put(name, value, env.where(name))
    return merged


class Segment(Struct, frozen=True):
    """Blocks of one `run` that share their variables: a job that has an `env` is one by itself."""

    context: RunContext
    options: RunOptions
    blocks: Sequence[Block]
    task: str | None
    """The schedule or job that has given it variables."""


def segments_of(
    context: RunContext, words: Sequence[str], flags: Mapping[str, Any], schedule: Schedule | None
) -> list[Segment]:
    """Parse the words after `run`, and fetch the lock files that their plugins lack."""
    shell, project = context.workspace.inputs.shell, context.workspace.project
    # The timeout of the whole run counts from here, and a job's own from when the job starts.
    context = run_options(flags, shell, declared_env(None, schedule)).applied_to(context)
    context, _ = with_locks(context, parse_blocks(project, words))
    project = context.workspace.project
    with_env = {name: job for name, job in project.jobs.items() if job.env}
    segments = []
    for job, own_words in groupby(words, with_env.get):
        env = declared_env(job, schedule)
        within = context.within(context.workspace.with_env(env)) if job else context
        blocks = parse_blocks(project, list(own_words))
        task = next((entry.name for entry in (schedule, job) if entry and entry.env), None)
        segments.append(Segment(within, run_options(flags, shell, env), blocks, task))
    return segments


def _switch(text: str) -> bool:
    words = dict.fromkeys(("1", "true", "t", "yes", "y", "on"), True)
    return (words | dict.fromkeys(("0", "false", "f", "no", "n", "off"), False))[text.lower()]


def _strategy(text: str) -> str:
    if text not in STRATEGIES:
        raise ValueError(text)
    return text


def _seconds(text: str) -> float:
    if not 0 < (seconds := float(text)) < math.inf:
        raise ValueError(text)
    return seconds


# By flag: its variable, how that is read, and what it must be.
VARIABLES: Mapping[str, tuple[str, Callable[[str], Any], str]] = {
    "full_refresh": ("MELTANO_RUN_FULL_REFRESH", _switch, "true or false"),
    "force": ("MELTANO_RUN_FORCE", _switch, "true or false"),
    "refresh_catalog": ("MELTANO_RUN_REFRESH_CATALOG", _switch, "true or false"),
    "no_state_update": ("MELTANO_RUN_NO_STATE_UPDATE", _switch, "true or false"),
    "state_id_suffix": ("MELTANO_RUN_STATE_ID_SUFFIX", str, "text"),
    "state_strategy": ("MELTANO_RUN_STATE_STRATEGY", _strategy, "auto, merge or overwrite"),
    "run_id": ("MELTANO_RUN_ID", uuid.UUID, "a UUID"),
    "timeout": ("MELTANO_RUN_TIMEOUT", _seconds, "a number of seconds above zero"),
}
_OF_RUN_ALONE = ("no_state_update", "state_id_suffix")
