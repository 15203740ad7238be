"""`run`, `el` and `elt`."""

from __future__ import annotations

import math
import uuid
from typing import Any

import click

from meltano_dagster.cli import options
from meltano_dagster.cli.app import App, pass_app
from meltano_dagster.cli.tables import print_json
from meltano_dagster.load.request import LoadOptions, LoadRequest, StateKey
from meltano_dagster.operations import run as run_operations
from meltano_dagster.project.blocks import Pair
from meltano_dagster.project.entries import TRANSFORM_MODES
from meltano_dagster.project.plugin import PluginType
from meltano_dagster.runtime.installing import install_missing, with_locks
from meltano_dagster.singer.state import StateStrategy

_STRATEGIES = {"auto": None, "merge": StateStrategy.MERGE, "overwrite": StateStrategy.REPLACE}


def _positive(_ctx: click.Context, _param: click.Parameter, seconds: float | None) -> float | None:
    if seconds is not None and not 0 < seconds < math.inf:  # click's ranges let NaN through.
        raise click.BadParameter("Give a number of seconds above zero.")
    return seconds


_shared_options = options.stacked(
    click.option(
        "--full-refresh",
        is_flag=True,
        envvar="MELTANO_RUN_FULL_REFRESH",
        help="Start from scratch, ignoring the stored state.",
    ),
    click.option(
        "--force",
        "-f",
        is_flag=True,
        envvar="MELTANO_RUN_FORCE",
        help="Run even if another run holds the state ID.",
    ),
    click.option(
        "--state-strategy",
        type=click.Choice(list(_STRATEGIES)),
        default="auto",
        envvar="MELTANO_RUN_STATE_STRATEGY",
        help="Whether a successful run keeps bookmarks that it does not mention. With auto, only "
        "a full refresh or a subset does.",
    ),
    click.option("--merge-state", is_flag=True, help="The same as --state-strategy=merge."),
    click.option("--run-id", type=click.UUID, envvar="MELTANO_RUN_ID", help="Name the run."),
    click.option(
        "--timeout",
        type=float,
        callback=_positive,
        metavar="SECONDS",
        envvar="MELTANO_RUN_TIMEOUT",
        help="Stop the run after so long, saving the state that the loader confirmed.",
    ),
    options.refresh_catalog,
    options.installs,
    options.only_install,
    options.database_uri,
)


@click.command()
@click.argument("blocks", nargs=-1, required=True)
@click.option("--dry-run", is_flag=True, help="Show the plan, and load nothing.")
@click.option(
    "--no-state-update",
    is_flag=True,
    envvar="MELTANO_RUN_NO_STATE_UPDATE",
    help="Start from the stored state, but save none.",
)
@click.option(
    "--state-id-suffix",
    envvar="MELTANO_RUN_STATE_ID_SUFFIX",
    help="End each state ID with this, in place of the environment's suffix.",
)
@_shared_options
@pass_app
def run(
    app: App,
    /,
    blocks: tuple[str, ...],
    dry_run: bool,
    no_state_update: bool,
    state_id_suffix: str | None,
    only_install: bool,
    **shared: Any,
) -> None:
    """Run pairs, commands and jobs from left to right, stopping at the first failure.

    \b
    meltano-dagster run tap-csv hash-emails target-duckdb dbt-duckdb:build
    """
    load_options, context_options = _split(only_install, save_state=not no_state_update, **shared)
    with app.run_context(app.workspace(), **context_options) as context:
        run_operations.run(
            context,
            blocks,
            load_options,
            state_id_suffix=state_id_suffix,
            dry_run=dry_run,
            only_install=only_install,
        )


_pair_options = options.stacked(
    click.argument("extractor"),
    click.argument("loader"),
    click.option("--state-id", envvar="MELTANO_STATE_ID", help="What state is kept under."),
    click.option("--select", "-s", multiple=True, metavar="STREAM", help="Send only these."),
    click.option("--exclude", "-e", multiple=True, metavar="STREAM", help="Leave these out."),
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
@click.option("--transform", type=click.Choice(TRANSFORM_MODES), default="skip")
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
    state_id: str | None,
    select: tuple[str, ...],
    exclude: tuple[str, ...],
    catalog: str | None,
    state: str | None,
    dump: str | None,
    dry: bool,
    only_install: bool,
    **shared: Any,
) -> None:
    load_options, context_options = _split(only_install, **shared)
    select_filter = [*select, *(f"!{stream}" for stream in exclude)]
    extras = {"_select_filter": select_filter, "_catalog": catalog, "_state": state}
    workspace = app.workspace().with_settings(extractor, {k: v for k, v in extras.items() if v})
    with app.run_context(workspace, **context_options) as context:
        pair = Pair(
            workspace.project.plugin(extractor, PluginType.EXTRACTORS),
            workspace.project.plugin(loader, PluginType.LOADERS),
        )
        request = LoadRequest(pair, StateKey(state_id) if state_id else None, load_options)
        if only_install:
            context, [pair] = with_locks(context, [pair])
            install_missing(context, pair.plugins)
        elif dump:
            print_json(run_operations.dump(context, request, dump))
        else:
            run_operations.elt(context, request, transform=transform, dry=dry)


def _split(
    only_install: bool,
    *,
    state_strategy: str,
    merge_state: bool,
    run_id: uuid.UUID | None,
    timeout: float | None,
    installs: bool | None,
    **load: Any,
) -> tuple[LoadOptions, dict[str, Any]]:
    """Tell the options of a load from those of its context."""
    if merge_state and state_strategy == "overwrite":
        raise click.UsageError(
            "--merge-state and --state-strategy=overwrite contradict each other."
        )
    strategy = _STRATEGIES["merge" if merge_state else state_strategy]
    context = {"run_id": run_id, "timeout": timeout, "installs": only_install or installs}
    return LoadOptions(strategy=strategy, **load), context
