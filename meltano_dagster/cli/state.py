"""The `state` commands, which show and edit what pipelines resume from."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import click

from meltano_dagster.cli import options
from meltano_dagster.cli.app import App, pass_app
from meltano_dagster.cli.tables import print_json, print_table
from meltano_dagster.errors import ConfigurationError
from meltano_dagster.masking.masker import Masker, public_names
from meltano_dagster.operations import states as operations
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.singer.exact_json import dump_json, parse_json
from meltano_dagster.storage.states import States


def _confirmed(prompt: str) -> Callable[[Any], Any]:
    def confirm(_: click.Context, __: click.Parameter, force: bool) -> None:
        if not force:
            click.confirm(prompt, abort=True, err=True)

    return click.option(
        "--force", is_flag=True, expose_value=False, callback=confirm, help="Do not ask first."
    )


_overwrites = _confirmed("This replaces the stored state. Continue?")
_payload = options.stacked(
    click.argument("state_id"),
    click.argument("text", required=False, metavar="[STATE]"),
    click.option(
        "--input-file",
        "filed",
        metavar="FILE",
        callback=options.file_text,
        help="Read the state from this file.",
    ),
)
_command = options.stacked(options.database_uri, pass_app)


@click.group()
@options.database_uri
def state() -> None:
    """Show and edit the state that pipelines resume from."""


@state.command("list")
@click.option("--pattern", help="Only the IDs that match this glob.")
@_command
def list_(app: App, pattern: str | None) -> None:
    """List the state IDs."""
    for state_id in _states(app).ids(pattern):
        click.echo(state_id)


@state.command()
@click.argument("state_id")
@click.option(
    "--format",
    "layout",
    type=click.Choice(["json", "pretty"], case_sensitive=False),
    default="json",
    help="On one line, or indented.",
)
@_command
def get(app: App, state_id: str, layout: str) -> None:
    """Print a state. Any progress that is kept aside from it is noted on standard error."""
    workspace = _workspace(app)
    states = workspace.storage.states
    click.echo(dump_json(states.get(state_id), indent=2 if layout == "pretty" else None))
    if asides := _progress_aside(workspace, state_id):
        lines = [
            f"  {', '.join(each['streams']) or 'All streams'} ({each['description']}): "
            f"{dump_json(each['state'])}"
            for each in asides
        ]
        hint = "`meltano-dagster state clear --aside` removes that."
        app.inform("\n".join(["Progress is kept aside from this state:", *lines, hint]))


@state.command("set")
@_payload
@options.ignored_flag("--no-validate")  # It is always checked.
@_overwrites
@_command
def set_(app: App, state_id: str, text: str | None, filed: str | None) -> None:
    """Replace a state with `{"singer_state": ...}`."""
    _states(app).set(state_id, _given(text, filed))
    operations.void_receipt(_workspace(app), state_id)
    app.inform(f"The state of '{state_id}' was set.")


@state.command()
@_payload
@click.option("--from-state-id", metavar="ID", help="Merge in the state that is stored under this.")
@_command
def merge(
    app: App, state_id: str, text: str | None, filed: str | None, from_state_id: str | None
) -> None:
    """Merge into a state, at every depth."""
    states = _states(app)
    if from_state_id and (text or filed):
        raise ConfigurationError("Give the state, --input-file or --from-state-id: one of them.")
    if from_state_id:
        states.merge_from(from_state_id, state_id)
    else:
        states.merge(state_id, _given(text, filed))
    operations.void_receipt(_workspace(app), state_id)
    app.inform(f"The state of '{state_id}' was merged.")


@state.command()
@click.argument("source")
@click.argument("destination")
@_overwrites
@_command
def copy(app: App, source: str, destination: str) -> None:
    """Copy a state to another ID, with what is remembered of its loads."""
    operations.copy_state(_workspace(app), source, destination)
    app.inform(f"The state of '{source}' was copied to '{destination}'.")


@state.command()
@click.argument("source")
@click.argument("destination")
@_overwrites
@_command
def move(app: App, source: str, destination: str) -> None:
    """Move a state to another ID, with what is remembered of its loads."""
    operations.move_state(_workspace(app), source, destination)
    app.inform(f"The state of '{source}' was moved to '{destination}'.")


@state.command()
@click.argument("state_id", required=False)
@click.option("--all", "everything", is_flag=True, help="Clear every state.")
@click.option("--aside", is_flag=True, help="Remove only the progress that is kept aside.")
@click.option("--force", is_flag=True, help="Do not ask first.")
@_command
def clear(app: App, state_id: str | None, everything: bool, aside: bool, force: bool) -> None:
    """Remove a state, and any progress aside. `rollback` can bring the state back."""
    if bool(state_id) == everything:
        raise click.UsageError("Give a state ID or --all: one of them.")
    if not force:
        effect = "Its rows will be read again" if aside else "The next run will start from scratch"
        click.confirm(f"{effect}. Continue?", abort=True, err=True)
    if not aside:
        for each in operations.clear_states(_workspace(app), state_id):
            app.inform(f"The state of '{each}' was cleared.")
        return
    states = _states(app)
    for each in [state_id] if state_id else states.ids(with_aside=True):
        states.clear_aside(each)
        app.inform(f"The progress aside of '{each}' was cleared.")


@state.command()
@click.argument("state_id")
@_overwrites
@_command
def edit(app: App, state_id: str) -> None:
    """Edit a state in $EDITOR."""
    states = _states(app)
    before = states.get(state_id)
    text = click.edit(dump_json(before or {"singer_state": {}}, indent=2), extension=".json")
    while text:
        if states.get(state_id) != before:
            raise ConfigurationError(f"A run changed the state of '{state_id}' meanwhile.")
        try:
            states.set(state_id, _parsed(text))
        except ConfigurationError as error:
            click.confirm(f"{error}\nEdit it again?", default=True, abort=True, err=True)
            text = click.edit(text, extension=".json")
        else:
            operations.void_receipt(_workspace(app), state_id)
            app.inform(f"The state of '{state_id}' was set.")
            return
    app.inform("The editor saved nothing, so the state is as it was.")


@state.command()
@_command
def export(app: App) -> None:
    """Print every state, in the form that `import` reads."""
    click.echo(dump_json(operations.export_states(_workspace(app))))


@state.command("import")
@click.argument("text", metavar="[FILE]", default="-", callback=options.file_text)
@_command
def import_(app: App, text: str) -> None:
    """Store each state of an export without asking, or none if it is faulty."""
    for state_id in operations.import_states(_workspace(app), _parsed(text)):
        app.inform(f"The state of '{state_id}' was set.")


@state.command()
@click.argument("state_id")
@options.limit(default=20, of="states")
@options.text_or_json
@_command
def history(app: App, state_id: str, limit: int, output_format: str) -> None:
    """Show the state after each run and edit, newest first."""
    workspace = _workspace(app)
    masker, asides = _masker(workspace), _progress_aside(workspace, state_id)
    versions, rows = [], []
    for version in workspace.storage.states.history(state_id, limit):
        run_id, time, outcome = str(version.run_id), version.time.isoformat(), str(version.outcome)
        after = masker.mask_values(version.state)
        kept = [each for each in asides if each["run_id"] == run_id]
        entry = {"run_id": run_id, "time": time, "outcome": outcome, "state": after}
        versions.append({**entry, "aside": kept} if kept else entry)
        rows.append([run_id, time[:19], outcome, dump_json(after)])
        rows += [["", "", "kept aside", dump_json(each["state"])] for each in kept]
    if output_format == "json":
        print_json(versions)
    else:
        print_table(["Run", "Time (UTC)", "Outcome", "State after it"], rows)


@state.command()
@click.argument("state_id")
@click.argument("run_id", required=False)
@_overwrites
@_command
def rollback(app: App, state_id: str, run_id: str | None) -> None:
    """Restore the state after an earlier run: by default, the one before the current state."""
    version = _states(app).rollback(state_id, run_id)
    operations.void_receipt(_workspace(app), state_id)
    app.inform(f"The state of '{state_id}' is again as it was after the run {version.run_id}.")


def _workspace(app: App) -> Workspace:
    return app.workspace(use_default_environment=False)


def _states(app: App) -> States:
    return _workspace(app).storage.states


def _progress_aside(workspace: Workspace, state_id: str) -> list[dict[str, Any]]:
    asides = [each for each in workspace.storage.states.aside(state_id).values() if each.state]
    masker = _masker(workspace) if asides else Masker()
    return [
        {
            "run_id": each.run_id,
            "description": each.description,
            "streams": each.streams,
            "state": masker.mask_values(each.state),
        }
        for each in asides
    ]


def _masker(workspace: Workspace) -> Masker:
    return Masker(workspace.resolver.secrets(), public=public_names(workspace.project))


def _given(text: str | None, filed: str | None) -> Any:
    if (text is None) == (filed is None):
        raise ConfigurationError("Give the state or --input-file: one of them.")
    return _parsed(text or filed or "")


def _parsed(text: str) -> Any:
    try:
        return parse_json(text)
    except ValueError as error:
        raise ConfigurationError(f"The given state is not valid JSON: {error}.") from None
