"""The two ends of a transfer. A load, `verify`, a repair and `preview` differ only in these."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from msgspec import Struct, field
from msgspec.structs import replace

from meltano_dagster.load.guards.watch import SourceWatch
from meltano_dagster.load.plan.idle_keys import without_idle_keys
from meltano_dagster.load.plan.plan import LoadPlan, Part
from meltano_dagster.load.transfer.sdk_loader import SETTING, sdk_rules
from meltano_dagster.load.transfer.stages import Stage, Validation, WithoutActivations
from meltano_dagster.processes.guard import Command
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.events import Notice
from meltano_dagster.runtime.launching import launch_command, private_json
from meltano_dagster.settings.resolver import ResolvedPlugin
from meltano_dagster.singer.exact_json import dump_json
from meltano_dagster.singer.messages import Tally
from meltano_dagster.singer.state import State


class PluginRun(Struct, frozen=True):
    """One run of the plugins, on a part from a state."""

    plan: LoadPlan
    part: Part
    state: State
    stages: Sequence[Stage] = ()
    """Those that come before the sink's own."""
    replay: Callable[[], Command] | None = None
    """What stands in for the extractor, if its messages are in a file already."""
    is_repeat: bool = False


class Source(Struct, frozen=True):
    """A process that writes Singer messages, and the stages that they pass before any mapper."""

    command: Callable[[], Command]
    """Called once it is this run's turn at a rotating token, which goes into the config."""
    stages: Sequence[Stage] = ()
    tally: Tally = field(default_factory=Tally)
    """The count of what it wrote, which each stage finds up to date."""


class Sink(Struct, frozen=True):
    """The stages that messages pass after the mappers, and the loader that then gets them."""

    stages: Sequence[Stage]
    loader: ResolvedPlugin | None = None
    """With none, the messages end at the last stage."""
    confirmed: Callable[[State], None] = lambda _: None
    """Hears of each state that the loader confirms."""


def extractor_source(
    context: RunContext, plan: LoadPlan, part: Part, state: State, watch: SourceWatch | None = None
) -> Source:
    """The extractor as it reads a part's streams from a state, with the guards of its output."""
    arguments, streams, extractor = [], part.routes.by_id, plan.pipeline.extractor
    if plan.selection:
        extractor, selection = without_idle_keys(plan.pipeline, plan.selection, streams)
        arguments += selection.arguments(context, streams)
    if state:
        arguments += ["--state", private_json(context, "state", dump_json(state))]
    watch = watch or SourceWatch(context, plan.review, part.routes)
    command = partial(launch_command, context, extractor, arguments)
    return Source(command, watch.stages, watch.tally)


def loader_sink(
    context: RunContext,
    plan: LoadPlan,
    stages: Sequence[Stage] = (),
    confirmed: Callable[[State], None] = lambda _: None,
) -> Sink:
    """The loader, after some stages that see just what it gets."""
    loader = plan.pipeline.loader
    settings = plan.pipeline.destination.family.settings_as_values
    first: list[Stage] = []
    if plan.request.window is not None:
        first.append(WithoutActivations())
    if rules := sdk_rules(context, loader):
        context.emit(Notice("debug", f"Records are validated here, for the {loader.plugin}."))
        first.append(Validation(rules, loader.plugin))
        settings = {**settings, SETTING: False}
    return Sink([*first, *stages], replace(loader, mapping=settings), confirmed)
