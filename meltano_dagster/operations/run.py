"""Running blocks: `run`, `el` and `elt`, and each step in Dagster, all through `run_block`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from meltano_dagster.dbt.commands import DbtBuild, TransformBlock, runs_dbt
from meltano_dagster.errors import ConfigurationError, PluginFailedError, Problem
from meltano_dagster.load.discovery import require_selection
from meltano_dagster.load.load import load, starting_state
from meltano_dagster.load.pipeline import resolve_pipeline
from meltano_dagster.load.plan import plan_load
from meltano_dagster.load.request import LoadOptions, LoadRequest, StateKey
from meltano_dagster.project.blocks import CommandBlock, Pair, parse_blocks
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.installing import install_missing, ready, with_locks
from meltano_dagster.runtime.launching import launch_command

Runnable = LoadRequest | CommandBlock | TransformBlock | DbtBuild

DUMPS = ("catalog", "state", "extractor-config", "loader-config")


def run_block(context: RunContext, block: Runnable) -> None:
    """Run one load or command, after fetching any lock file that it lacks."""
    context, [block] = with_locks(context, [block])
    if isinstance(block, LoadRequest):
        load(context, block)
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
    options: LoadOptions,
    *,
    state_id_suffix: str | None = None,
    dry_run: bool = False,
    only_install: bool = False,
) -> None:
    """`run`: pairs, commands and jobs from left to right. All are checked before any starts."""
    context, blocks = with_locks(context, parse_blocks(context.workspace.project, words))
    runnables: list[Runnable] = []
    for block in blocks:
        if isinstance(block, Pair):
            resolve_pipeline(context, block)
            key = _state_key(context, block, state_id_suffix)
            runnables.append(LoadRequest(block, key, options))
        else:
            context.resolve(block.plugin)
            runnables.append(block)
    if dry_run:
        for number, runnable in enumerate(runnables, 1):
            _describe(context, f"step {number} would run {runnable}", runnable)
        return
    install_missing(context, dict.fromkeys(plugin for block in blocks for plugin in block.plugins))
    for runnable in () if only_install else runnables:
        run_block(context, runnable)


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
    with context.logged(key.id):
        if isinstance(blocks[-1], TransformBlock):  # Its faults should show before the load.
            from meltano_dagster.dbt.transforms import dbt_after  # Slow to import.

            dbt_after(context, blocks[-1])
        for block in blocks:
            if dry and isinstance(block, LoadRequest):
                _describe(context, f"{block} would run", block)
            else:
                run_block(context, block)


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
        return (pipeline.loader if what == "loader-config" else pipeline.extractor).config()
    stored = context.workspace.storage.states.get(key.id) if key else {}
    state = starting_state(context, pipeline, stored.get("singer_state", {}))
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
            )
        )
        return None
    return StateKey.of(context.workspace, pair, suffix=suffix)


def _describe(context: RunContext, title: str, block: Runnable) -> None:
    """A dry run discovers, but installs nothing, and passes where the source is out of reach."""
    if not isinstance(block, LoadRequest):
        context.inform(f"Dry run: {title}.")
        return
    state = f", with the state ID {block.state_key.id}" if block.state_key else ""
    try:
        lines = list(plan_load(replace(context.quiet(), installs=False), block).describe())
    except PluginFailedError as error:
        lines = [f"  Its streams are not known: {error.problem.message}"]
    context.inform("\n".join([f"Dry run: {title}{state}.", *lines]))
