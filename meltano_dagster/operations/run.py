"""`run`: pairs, commands and jobs, from left to right."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from meltano_dagster.errors import Problem
from meltano_dagster.runtime.blocks import Block, CommandBlock, Pair, parse_blocks
from meltano_dagster.runtime.commands import run_command
from meltano_dagster.runtime.hub_definitions import lock_missing
from meltano_dagster.runtime.installing import install_missing
from meltano_dagster.runtime.load import LoadOptions, load, resolve_pipeline
from meltano_dagster.runtime.runner import Runner
from meltano_dagster.runtime.workspace import Workspace


def plan(runner: Runner, words: Sequence[str]) -> list[Block]:
    """Check the whole command line, fetching any lock file that it needs, before anything runs."""
    blocks = parse_blocks(runner.workspace.project, words)
    if lock_missing(runner, [plugin for block in blocks for plugin in block.plugins]):
        blocks = parse_blocks(runner.workspace.project, words)
    for block in blocks:
        if isinstance(block, Pair):
            resolve_pipeline(runner, block)
        else:
            runner.resolve(block.plugin)
    return blocks


def run(
    runner: Runner,
    words: Sequence[str],
    options: LoadOptions,
    *,
    state_id_suffix: str | None = None,
    dry_run: bool = False,
    only_install: bool = False,
) -> None:
    blocks = plan(runner, words)
    state_ids = [_state_id(runner, block, state_id_suffix) for block in blocks]
    if dry_run:
        for number, (block, state_id) in enumerate(zip(blocks, state_ids, strict=True), 1):
            state = f", with the state ID {state_id}" if state_id else ""
            runner.inform(f"Dry run: step {number} would run {block}{state}.")
        return
    install_missing(runner, dict.fromkeys(plugin for block in blocks for plugin in block.plugins))
    if only_install:
        return
    for block, state_id in zip(blocks, state_ids, strict=True):
        if isinstance(block, CommandBlock):
            run_command(runner, block)
        else:
            load(runner, block, replace(options, state_id=state_id))


def state_id_of(workspace: Workspace, pair: Pair, suffix: str | None = None) -> str:
    return pair.state_id(workspace.environment_name, suffix or workspace.resolver.state_id_suffix())


def _state_id(runner: Runner, block: Block, suffix: str | None) -> str | None:
    if not isinstance(block, Pair):
        return None
    if runner.workspace.environment_name is None:
        runner.warn(
            Problem(
                "No environment is active, so this run starts from scratch and keeps no state.",
                "Choose one with --environment, or set default_environment in meltano.yml.",
            )
        )
        return None
    return state_id_of(runner.workspace, block, suffix)
