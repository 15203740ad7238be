"""Running blocks: `run`, `el` and `elt`, and each step in Dagster, all through `run_block`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from meltano_dagster.dbt.commands import DbtBuild, TransformBlock, runs_dbt
from meltano_dagster.errors import ConfigurationError, PluginFailedError, Problem
from meltano_dagster.load.load import load
from meltano_dagster.load.plan.discovery import require_selection
from meltano_dagster.load.plan.pipeline import resolve_pipeline
from meltano_dagster.load.plan.plan import plan_load
from meltano_dagster.load.plan.settings_receipt import has_mappings
from meltano_dagster.load.remedies import RefusedError
from meltano_dagster.load.request import LoadRequest, StateKey
from meltano_dagster.load.resume.start import starting_state
from meltano_dagster.load.stored.memory import recall
from meltano_dagster.operations.options import Segment, declared_env, run_options, segments_of
from meltano_dagster.operations.recording import recorded_load, results_held_for_dbt
from meltano_dagster.project.blocks import Block, CommandBlock, Pair, valid_blocks
from meltano_dagster.project.entries import Schedule
from meltano_dagster.project.pairs import pair_named, standing_mappings
from meltano_dagster.project.project import find_mapping
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.installing import install_missing, ready, with_locks
from meltano_dagster.runtime.launching import launch_command
from meltano_dagster.runtime.rotation import Credentials

Runnable = LoadRequest | CommandBlock | TransformBlock | DbtBuild

DUMPS = ("catalog", "state", "extractor-config", "loader-config")


def run_block(context: RunContext, block: Runnable) -> None:
    """Run one load or command, after fetching any lock file that it lacks."""
    context, [block] = with_locks(context, [block])
    if isinstance(block, LoadRequest):
        with recorded_load(context, block) as recorded:
            load(recorded, block)
        return
    with context.logged(str(block)):
        if isinstance(block, CommandBlock) and not runs_dbt(block.plugin, block.command):
            context.inform(f"Running {block}.")
            command = launch_command(context, ready(context, block.plugin), command=block.command)
            context.chain([command], keep_descendants=True).run()
        else:
            from meltano_dagster.dbt.transforms import run_dbt  # Slow to import.

            run_dbt(context, block)


def run(
    context: RunContext,
    words: Sequence[str],
    flags: Mapping[str, Any],
    schedule: Schedule | None = None,
    *,
    dry_run: bool = False,
    only_install: bool = False,
    skip_mappings: bool = False,
) -> None:
    """`run`: pairs, commands and jobs from left to right. All are checked before any starts."""
    segments = segments_of(context, words, flags, schedule)
    if not skip_mappings:
        segments = [_with_mappings(segment, words) for segment in segments]
    checked = [(each, [_checked(each, block) for block in each.blocks]) for each in segments]
    if dry_run:
        steps = [(segment, runnable) for segment, runnables in checked for runnable in runnables]
        for number, (segment, runnable) in enumerate(steps, 1):
            _describe(segment.context, f"step {number} would run {runnable}", runnable)
        return
    for segment in segments:
        plugins = (plugin for block in segment.blocks for plugin in block.plugins)
        install_missing(segment.context, dict.fromkeys(plugins))
    if only_install:
        return
    with results_held_for_dbt([block for each in segments for block in each.blocks]) as on_result:
        for segment, runnables in checked:
            context = replace(segment.options.applied_to(segment.context), on_result=on_result)
            for runnable in runnables:
                run_block(context, runnable)


def _with_mappings(segment: Segment, words: Sequence[str]) -> Segment:
    """The segment with each pair's standing mappings. A job's tasks run as they are written."""
    context, project = segment.context, segment.context.workspace.project
    of_jobs = {
        block for word in words if word in project.jobs for block in valid_blocks(project, word)
    }
    blocks = [
        mapped(context, block) if isinstance(block, Pair) and block not in of_jobs else block
        for block in segment.blocks
    ]
    context, blocks = with_locks(context, blocks)
    return replace(segment, context=context, blocks=blocks)


def mapped(context: RunContext, pair: Pair) -> Pair:
    """The pair with the mappings that the project always gives it, which may mask personal data."""
    project, given = context.workspace.project, [mapping.name for mapping in pair.mappings]
    standing = standing_mappings(project, pair.extractor, pair.loader)
    if standing is None and not given:
        raise ConfigurationError(
            f"Each job gives `{pair}` mappings, but not the same ones, and this run names none.",
            "Name them, between the two in `run` or else with --mapping, or pass --skip-mappings.",
            code="mappings-unknown",
        )
    if not (missing := [name for name in standing or () if name not in given]):
        return pair
    if given:
        raise ConfigurationError(
            f"The project always gives this pair the mapping '{missing[0]}', which `{pair}` lacks.",
            "Add it, or load without it with --skip-mappings.",
            code="mapping-skipped",
        )
    context.inform(f"Applying {', '.join(missing)}, as the project always does to `{pair}`.")
    return replace(pair, mappings=tuple(find_mapping(project, name) for name in missing))


def _checked(segment: Segment, block: Block) -> Runnable:
    if not isinstance(block, Pair):
        segment.context.resolve(block.plugin)
        return block
    resolve_pipeline(segment.context, block)
    key = _state_key(segment.context, block, segment.options.state_id_suffix)
    return LoadRequest(block, key, segment.options.load, task=segment.task)


def elt(context: RunContext, request: LoadRequest, *, transform: str, dry: bool = False) -> None:
    """`el` and `elt`: one pair under a state ID that the user names, and then perhaps dbt."""
    key = request.state_key or StateKey.generated(request.pair)
    if request.state_key is None:
        context.inform("No --state-id was given, so this run resumes from no stored state.")
    blocks: list[Runnable] = [replace(request, state_key=key)] if dry or transform != "only" else []
    if transform != "skip":
        command = "compile" if dry else "run"
        blocks.append(TransformBlock.after(context.workspace.project, request.pair, command))
    context, blocks = with_locks(context, blocks)
    with context.logged(key.id), results_held_for_dbt(blocks) as on_result:
        context = replace(context, on_result=on_result)
        if isinstance(blocks[-1], TransformBlock):  # Its faults should show before the load.
            from meltano_dagster.dbt.transforms import dbt_after  # Slow to import.

            dbt_after(context, blocks[-1])
        for block in blocks:
            if dry and isinstance(block, LoadRequest):
                _describe(context, f"{block} would run", block)
            else:
                run_block(context, block)


def request_for(
    context: RunContext,
    extractor: str,
    loader: str,
    flags: Mapping[str, Any],
    mappings: Sequence[str] | None = None,
    state_id: str | None = None,
) -> tuple[RunContext, LoadRequest]:
    """A pair as the project runs it: with its `env`, state ID and, unless given, mappings."""
    workspace, project = context.workspace, context.workspace.project
    planned = pair_named(project, extractor, loader)
    env = declared_env(planned.job, planned.schedule)
    options = run_options(flags, workspace.inputs.shell, env)
    context = options.applied_to(context.within(workspace.with_env(planned.env)))
    is_unsettled = mappings is None and planned.mappings is None
    pair = planned.pair(project, () if is_unsettled else mappings)
    own_key = StateKey.of(context.workspace, pair, planned.schedule, options.state_id_suffix)
    key = StateKey(state_id) if state_id else own_key
    if is_unsettled:
        pair = mapped(context, pair)
        _refuse_unless_last_unmapped(context, pair, key)
    return context, LoadRequest(pair, key, options.load)


def _refuse_unless_last_unmapped(context: RunContext, pair: Pair, key: StateKey) -> None:
    """Mappings that were only ever named by hand may be all that masks a table's rows."""
    receipt = recall(context.workspace.storage.ledger, key.id).settings
    if not pair.mappings and (receipt is None or has_mappings(receipt)):
        raise ConfigurationError(
            f"The project does not say which mappings `{pair}` goes through, and its tables may "
            "have been loaded through some.",
            "Name each with --mapping, or go without any with --skip-mappings.",
            code="unsettled-mappings",
        )


def dump(context: RunContext, request: LoadRequest, what: str) -> Any:
    """One of the files that the pipeline would be given."""
    context, [request] = with_locks(context, [request])
    pair, key = request.pair, request.state_key
    pipeline = resolve_pipeline(context, pair)
    if what == "catalog":
        install_missing(context, [pair.extractor])
        refresh = request.options.refresh_catalog
        return require_selection(context, pipeline.extractor, refresh=refresh).as_sent()
    if what != "state":
        member = pipeline.loader if what == "loader-config" else pipeline.extractor
        return Credentials(context.workspace, member).current().config()
    stored = context.workspace.storage.states.singer_state(key.id) if key else {}
    state = starting_state(context, pipeline, stored)
    if request.options.full_refresh or not state:
        raise ConfigurationError(
            f"The {pair.extractor} would be given no state.",
            "`meltano-dagster state list` shows the state IDs that have some.",
        )
    return state


def _state_key(context: RunContext, pair: Pair, suffix: str | None) -> StateKey | None:
    if context.workspace.environment_name is None:
        context.warn(
            Problem(
                "No environment is active, so this run starts from scratch and keeps no state.",
                "Choose one with --environment, or set default_environment in meltano.yml.",
                code="no-environment",
            )
        )
        return None
    return StateKey.of(context.workspace, pair, suffix=suffix)


def _describe(context: RunContext, title: str, block: Runnable) -> None:
    """Say what a block would do.

    A dry run discovers, but installs nothing, and passes where the source is out of reach.
    """
    if not isinstance(block, LoadRequest):
        context.inform(f"Dry run: {title}.")
        return
    from meltano_dagster.load.direct.paths import foreseen_paths  # Slow to import.

    state = f", with the state ID {block.state_key.id}" if block.state_key else ""
    try:
        plan = plan_load(replace(context.quiet(), installs=False), block)
    except PluginFailedError as error:
        unknown = f"  Its streams are not known: {error.problem.message}"
        context.inform(f"Dry run: {title}{state}.\n{unknown}")
        return
    lines = plan.describe(foreseen_paths(context.quiet(), plan))
    context.inform("\n".join([f"Dry run: {title}{state}.", *lines]))
    if plan.held:
        raise RefusedError(plan.held, block, context.workspace)
