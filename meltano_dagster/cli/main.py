"""The command's entry point and its global options."""

from __future__ import annotations

import errno
import importlib
import io
import os
import sys
from pathlib import Path
from typing import Any

import click

from meltano_dagster.cli.app import App
from meltano_dagster.errors import Location, MeltanoDagsterError, suggest
from meltano_dagster.project.setting import LOG_FORMATS, LOG_LEVELS
from meltano_dagster.runtime.workspace import NO_ENVIRONMENT

# A command's module is imported only when it is used, which keeps every start quick.
_COMMANDS_BY_MODULE = {
    "accept": ["accept"],
    "check": ["check"],
    "config": ["config"],
    "entries": ["environment", "job", "schedule"],
    "invoke": ["invoke", "test"],
    "logs": ["logs"],
    "plugins": ["add", "discover", "hub", "init", "install", "lock", "plugin", "remove"],
    "prepare": ["dev", "prepare"],
    "preview": ["preview"],
    "run": ["el", "elt", "resync", "run"],
    "select": ["select"],
    "state": ["state"],
    "status": ["status"],
    "verify": ["verify"],
}
_MODULES = {name: module for module, names in _COMMANDS_BY_MODULE.items() for name in names}

# As in Meltano, `--state_id` is `--state-id`.
_CONTEXT_SETTINGS = {
    "help_option_names": ["-h", "--help"],
    "token_normalize_func": lambda word: word.replace("_", "-"),
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            if ctx.resilient_parsing:
                return None
            ctx.fail(f"No such command '{cmd_name}'. {suggest(cmd_name, _MODULES) or ''}")
        module = importlib.import_module(f"meltano_dagster.cli.{_MODULES[cmd_name]}")
        command: click.Command = getattr(module, cmd_name)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except MeltanoDagsterError as error:
            ctx.exit(ctx.ensure_object(App).fail(error))
        except OSError as error:
            ctx.exit(ctx.ensure_object(App).fail(_explained(error)))


def _explained(error: OSError) -> MeltanoDagsterError:
    """Word a refusal of the system, which is the user's to mend. Raise any other error."""
    if isinstance(error.filename, str):
        path = Path(error.filename)
        return MeltanoDagsterError(f"It cannot be used: {error.strerror}.", None, Location(path))
    if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        raise error
    # What is still buffered would fail again when Python ends.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return MeltanoDagsterError(
        f"The output is incomplete: {error.strerror}.", "Make room, and run it again."
    )


_EPILOG = """Results go to standard output, and the log to standard error. The exit code is 0 for
success, 1 for a failure or a timeout, 2 for a wrong command line, and 128 + n after signal n."""


@click.group(cls=_Commands, context_settings=_CONTEXT_SETTINGS, epilog=_EPILOG)
@click.option(
    "--environment",
    metavar="NAME",
    help="By default MELTANO_ENVIRONMENT (`null` for none), or else default_environment.",
)
@click.option("--no-environment", is_flag=True, help="Use no environment, not even the default.")
@click.option(
    "--cwd",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="Act as if started here. The project is the nearest meltano.yml upwards, unless "
    "MELTANO_PROJECT_ROOT names one.",
)
@click.option(
    "--env-file",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Read this in place of .env.",
)
@click.option(
    "--log-level",
    type=click.Choice(LOG_LEVELS, case_sensitive=False),
    help="By default MELTANO_CLI_LOG_LEVEL.",
)
@click.option(
    "--log-format",
    type=click.Choice(LOG_FORMATS, case_sensitive=False),
    help="By default MELTANO_CLI_LOG_FORMAT. `colored` shows live progress.",
)
@click.option("--log-config", hidden=True, expose_value=False)  # Meltano's own loggers.
@click.version_option(package_name="meltano-dagster", prog_name="meltano-dagster")
@click.pass_context
def main(ctx: click.Context, /, cwd: Path | None, no_environment: bool, **options: Any) -> None:
    """Run a Meltano project, on Dagster or from the command line, with no Meltano installed."""
    if sys.stdout and isinstance(sys.stdout.buffer, io.RawIOBase):
        # With PYTHONUNBUFFERED, Python drops what a full disk did not take, and raises nothing.
        buffered = io.BufferedWriter(sys.stdout.buffer)
        sys.stdout = io.TextIOWrapper(buffered, sys.stdout.encoding, sys.stdout.errors)
    app = ctx.obj = App(cwd or Path.cwd(), **options)
    app.reporter.configure(app.log_level, app.log_format)
    if no_environment:
        app.environment = NO_ENVIRONMENT
