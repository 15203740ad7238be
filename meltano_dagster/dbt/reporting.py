"""Running dbt in Dagster: with a JSON log, and an event for each node that ends."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from meltano_dagster.dbt import commands
from meltano_dagster.dbt.commands import option, with_options
from meltano_dagster.dbt.invocation import Dbt
from meltano_dagster.dbt.log import LogReader
from meltano_dagster.dbt.results import FRESHNESS, MANIFEST, modified_at, results_file
from meltano_dagster.errors import MeltanoDagsterError, PluginFailedError
from meltano_dagster.files import write_atomically
from meltano_dagster.processes.guard import Command
from meltano_dagster.runtime.events import DbtNodeEnded


def run_reporting(dbt: Dbt, arguments: Sequence[str], name: str | None) -> None:
    """Run the plugin's command `name`, or dbt itself if that is None."""
    command = dbt.direct(arguments, name, log_format="json")
    if commands.needs_packages(command.argv[1:]):
        dbt.pre_invoke()
    usual = target = dbt.paths_of(command).target
    if results_file(command, usual):
        # Two steps at once must not write each other's compiled SQL and results.
        target = dbt.private_target()
        command = _redirected(command, usual, target)
    # A model's metadata is known only once dbt has ended, and its checks come after it.
    held: list[DbtNodeEnded] = []
    wants_metadata = dbt.resolved.plugin.annotations.include_metadata
    reader = LogReader(held.append if wants_metadata else dbt.context.emit)
    try:
        with dbt.holding_files(command):
            failure = _run_with_reader(dbt, command, reader, target, usual)
            held = dbt.with_metadata(command, target, held)
    finally:
        for node in held:
            dbt.context.emit(node)
    # They say more than dbt's last lines, and dbt 1.9.0 exits with 0 when only batches fail.
    if faults := reader.faults():
        raise PluginFailedError(f"'{command.name}' failed in these nodes.\n{faults}")
    if failure:
        raise failure
    dbt.mark_packages(command)


def _run_with_reader(
    dbt: Dbt, command: Command, reader: LogReader, target: Path, usual: Path
) -> PluginFailedError | None:
    """Run dbt and return its failure. Its results go to `usual`, as `dbt retry` expects."""
    results = results_file(command, target)
    before = modified_at(results)
    try:
        dbt.execute(command, target, reader.read)
    except PluginFailedError as error:
        return error
    finally:
        reader.finish(results if modified_at(results) != before else None)
        if results and results.parent == target:
            with suppress(OSError, MeltanoDagsterError):
                for name in (results.name, MANIFEST):
                    write_atomically(usual / name, (target / name).read_bytes())
    return None


def _redirected(command: Command, usual: Path, private: Path) -> Command:
    """Have dbt write to a private target, and still find what earlier commands left for it."""
    arguments = command.argv[1:]
    if commands.builds(arguments):
        with suppress(OSError):  # `source_status:fresher` selects by it.
            shutil.copyfile(usual / FRESHNESS, private / FRESHNESS)
    if commands.subcommand(arguments) == "retry" and not option("state", arguments, command.env):
        command = with_options(command, state=usual)
    if option("target-path", arguments, {}):
        command = replace(command, argv=[*command.argv, "--target-path", str(private)])
    return with_options(command, target_path=private)
