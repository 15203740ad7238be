"""Running a plugin's command as one block of a run."""

from __future__ import annotations

from meltano_dagster.dbt.commands import runs_dbt
from meltano_dagster.project.plugin import Plugin
from meltano_dagster.runtime.blocks import CommandBlock
from meltano_dagster.runtime.installing import install_missing
from meltano_dagster.runtime.launching import launch_command
from meltano_dagster.runtime.runner import Runner
from meltano_dagster.settings.resolved import ResolvedPlugin


def ready(runner: Runner, plugin: Plugin) -> ResolvedPlugin:
    """Resolve a plugin on its own, and install it if need be."""
    resolved = runner.resolve(plugin)
    install_missing(runner, [plugin])
    return resolved


def run_command(runner: Runner, block: CommandBlock) -> None:
    with runner.logged(str(block)):
        runner.inform(f"Running {block}.")
        if runs_dbt(block.plugin, block.command):
            from meltano_dagster.runtime.transforms import ready_dbt  # Slow to import.

            ready_dbt(runner, block.plugin).run([], block.command)
        else:
            command = launch_command(runner, ready(runner, block.plugin), command=block.command)
            runner.chain([command], keep_descendants=True).run()
