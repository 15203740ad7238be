"""The commands `invoke` and `test`."""

from __future__ import annotations

import signal
import sys

import click

from meltano_dagster.cli import options
from meltano_dagster.cli.app import App, pass_app
from meltano_dagster.cli.tables import print_json, print_table
from meltano_dagster.errors import ConfigurationError
from meltano_dagster.load.plan.discovery import require_selection
from meltano_dagster.operations import invoke as operations
from meltano_dagster.project.blocks import CommandBlock
from meltano_dagster.project.plugin import PluginType
from meltano_dagster.runtime.installing import ready
from meltano_dagster.runtime.launching import process_variables
from meltano_dagster.runtime.rotation import Credentials


@click.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
@click.argument("name", metavar="PLUGIN[:COMMAND]")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
@click.option("--print-var", multiple=True, metavar="NAME", help="Print a variable as it gets it.")
@click.option("--dump", type=click.Choice(["catalog", "config"]), help="Print that, and stop.")
@click.option("--list-commands", is_flag=True, help="List the plugin's commands, and stop.")
@options.plugin_type
@options.refresh_catalog
@options.installs
@options.only_install
@options.database_uri
@pass_app
def invoke(
    app: App,
    name: str,
    arguments: tuple[str, ...],
    print_var: tuple[str, ...],
    dump: str | None,
    list_commands: bool,
    plugin_type: PluginType | None,
    refresh_catalog: bool,
) -> None:
    """Run one plugin with its settings. All that follows its name is passed on to it.

    It has your standard input and output, and its exit code is passed on.
    """
    name, _, command = name.partition(":")
    with app.run_context() as context:
        context, plugin = operations.locked_plugin(context, name, plugin_type)
        if list_commands:
            rows = [
                [f"{name}:{key}", c.description or c.args] for key, c in plugin.commands.items()
            ]
            print_table(["Command", "Description"], rows)
            return
        resolved = context.resolve(plugin)
        if print_var or dump == "config":  # As the plugin would get them, after any rotation.
            resolved = Credentials(context.workspace, resolved).current()
        for variable in print_var:
            click.echo(f"{variable}={process_variables(context.workspace, resolved).get(variable)}")
        if dump == "config":
            print_json(resolved.config())
            return
        resolved = ready(context, plugin)
        if dump and plugin.type is not PluginType.EXTRACTORS:
            raise ConfigurationError(f"Only an extractor has a catalog, not the {plugin}.")
        if dump:
            print_json(require_selection(context, resolved, refresh=refresh_catalog).as_sent())
        if dump or app.only_install:
            return
        block = CommandBlock(plugin, command or None)
        code = operations.invoke(
            context,
            block,
            arguments,
            _to_stderr,
            refresh_catalog=refresh_catalog,
            on_start=_leave_ctrl_c,
        )
    sys.exit(code)


@click.command()
@click.argument("names", nargs=-1, metavar="[PLUGIN[:TEST]]...")
@click.option("--all", "everything", is_flag=True, help="Run every plugin's tests.")
@options.installs
@options.only_install
@options.database_uri
@pass_app
def test(app: App, names: tuple[str, ...], everything: bool) -> None:
    """Run plugins' tests: their commands whose names start with `test`."""
    if not (names or everything):
        raise click.UsageError("Name a plugin, or give --all.")
    codes = {}
    with app.run_context() as context:
        context, blocks = operations.chosen_tests(context, names, everything=everything)
        for block in blocks:
            context.cancellation.raise_if_requested()
            ready(context, block.plugin)
            if not app.only_install:
                app.inform(f"Running {block}.")
                codes[str(block)] = operations.invoke(context, block, [], _to_stderr)
    rows = [[name, "failed" if code else "passed"] for name, code in codes.items()]
    print_table(["Test", "Outcome"], rows)
    sys.exit(1 if any(codes.values()) else 0)


def _leave_ctrl_c() -> None:
    """Ignore Ctrl-C, which a terminal sends to the plugin too, and the plugin may carry on."""
    if sys.stdin.isatty():
        signal.signal(signal.SIGINT, lambda *_: None)


def _to_stderr(text: str) -> None:
    sys.stderr.write(text)
    sys.stderr.flush()
