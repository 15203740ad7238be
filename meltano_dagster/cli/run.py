"""The commands that load: `run`, `el`, `elt` and `resync`."""

from __future__ import annotations

import math
from typing import Any

import click
from msgspec.structs import replace

from meltano_dagster.cli import options
from meltano_dagster.cli.app import App, pass_app
from meltano_dagster.cli.tables import print_json
from meltano_dagster.load.request import LoadRequest, StateKey
from meltano_dagster.operations import run as run_operations
from meltano_dagster.operations.options import STRATEGIES, declared_env, run_options
from meltano_dagster.project.blocks import Pair
from meltano_dagster.project.entries import TRANSFORM_MODES
from meltano_dagster.project.plugin import PluginType
from meltano_dagster.project.project import find_mapping
from meltano_dagster.runtime.installing import install_missing, with_locks


def _positive(_ctx: click.Context, _param: click.Parameter, seconds: float | None) -> float | None:
    if seconds is not None and not 0 < seconds < math.inf:  # click's ranges let NaN through.
        raise click.BadParameter("Give a number of seconds above zero.")
    return seconds


_load_options = options.stacked(
    options.skip_mappings,
    click.option(
        "--accept-changes",
        is_flag=True,
        help="Accept the source's streams and columns as they are now.",
    ),
    click.option(
        "--accept-destination",
        is_flag=True,
        help="Resume without checking that the tables have their earlier rows.",
    ),
    click.option("--force", "-f", is_flag=True, help="Run even if another run holds the state ID."),
    click.option("--run-id", type=click.UUID, help="The run's ID in logs and history."),
    click.option(
        "--timeout",
        type=float,
        callback=_positive,
        metavar="SECONDS",
        help="Stop the run after so long, saving the state that the loader confirmed.",
    ),
    options.refresh_catalog_of_run,
    options.installs,
    options.database_uri,
)
_shared_options = options.stacked(
    click.option(
        "--full-refresh", is_flag=True, help="Start from scratch, ignoring the stored state."
    ),
    click.option(
        "--state-strategy",
        type=click.Choice(list(STRATEGIES)),
        help="Whether a successful run keeps bookmarks that it does not mention. With auto, only "
        "a full refresh or a subset does.",
    ),
    click.option("--merge-state", is_flag=True, help="The same as --state-strategy=merge."),
    _load_options,
    options.only_install,
)


@click.command()
@click.argument("blocks", nargs=-1, required=True)
@click.option("--dry-run", is_flag=True, help="Discover, show each step's plan, and load nothing.")
@click.option("--no-state-update", is_flag=True, help="Start from the stored state, but save none.")
@options.state_id_suffix
@_shared_options
@pass_app
def run(
    app: App, /, blocks: tuple[str, ...], dry_run: bool, skip_mappings: bool, **shared: Any
) -> None:
    """Run pairs, commands and jobs from left to right, stopping at the first failure.

    \b
    meltano-dagster run tap-csv hash-emails target-duckdb dbt-duckdb:build nightly

    A second loader after a pair repeats the pair. The whole line is checked first.

    Meltano's `MELTANO_RUN_*` variables stand for options. A flag beats the schedule's `env`, which
    beats the job's, which beats the shell. Values are not expanded, and an empty one cancels those
    below it. A job's `env` and timeout hold for that job alone, so it must have whole pairs.
    """
    flags = _flags(**shared)
    with app.run_context() as context:
        run_operations.run(
            context,
            blocks,
            flags,
            app.schedule,
            dry_run=dry_run,
            only_install=app.only_install,
            skip_mappings=skip_mappings,
        )


_pair_options = options.stacked(
    options.pair,
    options.mappings,
    click.option(
        "--state-id",
        envvar="MELTANO_STATE_ID",
        show_envvar=True,
        help="Keep state under this ID. Without one, `el` and `elt` start from scratch.",
    ),
    click.option(
        "--select", "-s", multiple=True, metavar="STREAM", help="Send only what matches this glob."
    ),
    click.option(
        "--exclude", "-e", multiple=True, metavar="STREAM", help="Leave out what matches this glob."
    ),
    click.option("--catalog", metavar="FILE", help="Use this catalog in place of discovery."),
    click.option("--state", metavar="FILE", help="Start from this in place of the stored state."),
    click.option(
        "--dump",
        type=click.Choice(run_operations.DUMPS),
        help="Print one of the pipeline's files, and run nothing.",
    ),
    click.option(
        "--dry", "--dry-run", "dry", is_flag=True, help="Check the run, and load nothing."
    ),
    _shared_options,
    pass_app,
)


@click.command()
@_pair_options
def el(app: App, /, **arguments: Any) -> None:
    """Run one extractor into one loader."""
    _run_pair(app, transform="skip", **arguments)


class _EltCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        spellings = {f"--transform:{mode}": f"--transform={mode}" for mode in TRANSFORM_MODES}
        return super().parse_args(ctx, [spellings.get(word, word) for word in args])


@click.command(cls=_EltCommand)
@click.option(
    "--transform",
    type=click.Choice(TRANSFORM_MODES),
    default="skip",
    help="Whether dbt runs too, or alone. By default it is skipped.",
)
@_pair_options
def elt(app: App, /, **arguments: Any) -> None:
    """Run one extractor into one loader, and then dbt."""
    _run_pair(app, **arguments)


def _run_pair(
    app: App,
    *,
    extractor: str,
    loader: str,
    transform: str,
    mappings: tuple[str, ...],
    state_id: str | None,
    select: tuple[str, ...],
    exclude: tuple[str, ...],
    catalog: str | None,
    state: str | None,
    dump: str | None,
    dry: bool,
    skip_mappings: bool,
    **shared: Any,
) -> None:
    select_filter = [*select, *(f"!{stream}" for stream in exclude)]
    extras = {"_select_filter": select_filter, "_catalog": catalog, "_state": state}
    workspace = app.workspace().with_settings(extractor, {k: v for k, v in extras.items() if v})
    env = declared_env(None, app.schedule)
    given = run_options(_flags(**shared), workspace.inputs.shell, env, is_elt=True)
    with app.run_context(workspace) as context:
        context = given.applied_to(context)
        pair = Pair(
            workspace.project.plugin(extractor, PluginType.EXTRACTORS),
            workspace.project.plugin(loader, PluginType.LOADERS),
            mappings=tuple(find_mapping(workspace.project, name) for name in mappings),
        )
        pair = pair if skip_mappings else run_operations.mapped(context, pair)
        key = StateKey(state_id) if state_id else None
        task = app.schedule.name if app.schedule and env else None
        is_narrowed = bool(select_filter or catalog)
        request = LoadRequest(pair, key, given.load, is_narrowed=is_narrowed, task=task)
        if app.only_install:
            context, [pair] = with_locks(context, [pair])
            install_missing(context, pair.plugins)
        elif dump:
            print_json(run_operations.dump(context, request, dump))
        else:
            run_operations.elt(context, request, transform=transform, dry=dry)


@click.command()
@options.pair
@click.argument("streams", nargs=-1, required=True, metavar="STREAM...")
@options.mappings
@options.state_id
@options.state_id_suffix
@_load_options
@pass_app
def resync(
    app: App,
    /,
    extractor: str,
    loader: str,
    streams: tuple[str, ...],
    mappings: tuple[str, ...],
    skip_mappings: bool,
    state_id: str | None,
    **flags: Any,
) -> None:
    """Load some streams again from scratch, through their pair's mappings."""
    chosen = mappings if mappings or skip_mappings else None
    with app.run_context() as context:
        context, request = run_operations.request_for(
            context, extractor, loader, flags, chosen, state_id
        )
        ids = frozenset(streams)
        run_operations.run_block(context, replace(request, streams=ids, resync=ids))


def _flags(*, state_strategy: str | None, merge_state: bool, **flags: Any) -> dict[str, Any]:
    if merge_state and state_strategy == "overwrite":
        raise click.UsageError(
            "--merge-state and --state-strategy=overwrite contradict each other."
        )
    return {**flags, "state_strategy": "merge" if merge_state else state_strategy}
