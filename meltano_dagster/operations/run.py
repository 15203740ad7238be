"""Running blocks: `run`, `el` and `elt`, and each step of a Dagster job."""

from __future__ import annotations

import datetime as dt
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from meltano_dagster.dbt.commands import runs_dbt
from meltano_dagster.errors import ConfigurationError, Problem
from meltano_dagster.load.discovery import require_selection
from meltano_dagster.load.load import LoadOptions, load, resolve_pipeline, starting_state
from meltano_dagster.project.blocks import Block, CommandBlock, Pair, parse_blocks
from meltano_dagster.project.plugin import Plugin, PluginType
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.installing import install_missing, lock_missing
from meltano_dagster.runtime.launching import launch_command
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.settings.resolver import ResolvedPlugin


def ready(context: RunContext, plugin: Plugin) -> ResolvedPlugin:
    """Resolve a plugin on its own, and install it if need be."""
    resolved = context.resolve(plugin)
    install_missing(context, [plugin])
    return resolved


def run_command(context: RunContext, block: CommandBlock) -> None:
    with context.logged(str(block)):
        context.inform(f"Running {block}.")
        if runs_dbt(block.plugin, block.command):
            from meltano_dagster.dbt.transforms import ready_dbt  # Slow to import.

            ready_dbt(context, block.plugin).run([], block.command)
        else:
            command = launch_command(context, ready(context, block.plugin), command=block.command)
            context.chain([command], keep_descendants=True).run()


def plan(context: RunContext, words: Sequence[str]) -> list[Block]:
    """Check the whole command line, fetching any lock file that it needs, before anything runs."""
    blocks = parse_blocks(context.workspace.project, words)
    if lock_missing(context, [plugin for block in blocks for plugin in block.plugins]):
        blocks = parse_blocks(context.workspace.project, words)
    for block in blocks:
        if isinstance(block, Pair):
            resolve_pipeline(context, block)
        else:
            context.resolve(block.plugin)
    return blocks


def run(
    context: RunContext,
    words: Sequence[str],
    options: LoadOptions,
    *,
    state_id_suffix: str | None = None,
    dry_run: bool = False,
    only_install: bool = False,
) -> None:
    blocks = plan(context, words)
    state_ids = [_state_id(context, block, state_id_suffix) for block in blocks]
    if dry_run:
        for number, (block, state_id) in enumerate(zip(blocks, state_ids, strict=True), 1):
            state = f", with the state ID {state_id}" if state_id else ""
            context.inform(f"Dry run: step {number} would run {block}{state}.")
        return
    install_missing(context, dict.fromkeys(plugin for block in blocks for plugin in block.plugins))
    if only_install:
        return
    for block, state_id in zip(blocks, state_ids, strict=True):
        if isinstance(block, CommandBlock):
            run_command(context, block)
        else:
            load(context, block, replace(options, state_id=state_id))


def state_id_of(workspace: Workspace, pair: Pair, suffix: str | None = None) -> str:
    return pair.state_id(workspace.environment_name, suffix or workspace.resolver.state_id_suffix())


def _state_id(context: RunContext, block: Block, suffix: str | None) -> str | None:
    if not isinstance(block, Pair):
        return None
    if context.workspace.environment_name is None:
        context.warn(
            Problem(
                "No environment is active, so this run starts from scratch and keeps no state.",
                "Choose one with --environment, or set default_environment in meltano.yml.",
            )
        )
        return None
    return state_id_of(context.workspace, block, suffix)


DUMPS = ("catalog", "state", "extractor-config", "loader-config")


def find_pair(context: RunContext, extractor: str, loader: str, *, transform: str = "skip") -> Pair:
    """Look the two up, and fetch the lock files that the pipeline lacks."""

    def look_up() -> Pair:
        project = context.workspace.project
        return Pair(
            project.plugin(extractor, PluginType.EXTRACTORS),
            project.plugin(loader, PluginType.LOADERS),
        )

    plugins = look_up().plugins
    if transform != "skip":
        from meltano_dagster.dbt.transforms import transformer_of  # Slow to import.

        project = context.workspace.project
        plugins += [transformer_of(project), *project.plugins_of(PluginType.TRANSFORMS)]
    lock_missing(context, plugins)
    return look_up()


def elt(
    context: RunContext, pair: Pair, options: LoadOptions, *, transform: str, dry: bool = False
) -> None:
    if options.state_id is None:
        now = dt.datetime.now(dt.timezone.utc).strftime("%Y-%m-%dT%H%M%S")
        state_id = f"{now}--{pair.extractor.name}--{pair.loader.name}"
        # Another run may have made the same ID in the same second.
        options = replace(options, state_id=state_id, read_state=False, force=True)
        context.inform("No --state-id was given, so this run resumes from no stored state.")
    with context.logged(str(options.state_id)):
        resolve_pipeline(context, pair)
        dbt = None
        if transform != "skip":
            from meltano_dagster.dbt.transforms import dbt_after

            dbt = dbt_after(context, pair)
        if dry:
            context.inform(f"Dry run: {pair} would run, with the state ID {options.state_id}.")
        elif transform != "only":
            load(context, pair, options)
        if dbt:
            for command in [*dbt.preamble(), "compile" if dry else "run"]:
                context.inform(f"Running {dbt.resolved.plugin.name}:{command}.")
                dbt.run([], command)


def dump(context: RunContext, pair: Pair, options: LoadOptions, what: str) -> Any:
    """One of the files that the pipeline would be given."""
    pipeline = resolve_pipeline(context, pair)
    if what == "catalog":
        install_missing(context, [pair.extractor])
        refresh = options.refresh_catalog
        return require_selection(context, pipeline.extractor, refresh=refresh).as_sent()
    if what != "state":
        return (pipeline.loader if what == "loader-config" else pipeline.extractor).config()
    stored = context.workspace.storage.states.get(options.state_id) if options.state_id else {}
    state = starting_state(context, pipeline, stored.get("singer_state", {}))
    if options.full_refresh or not state:
        raise ConfigurationError(
            f"The {pair.extractor} would be given no state.",
            "`meltano-dagster state list` shows the state IDs that have some.",
        )
    return state
