"""`el` and `elt`: one extractor and one loader, under a state ID that the user names."""

from __future__ import annotations

import datetime as dt
from dataclasses import replace
from typing import Any

from meltano_dagster.errors import ConfigurationError
from meltano_dagster.project.plugin import PluginType
from meltano_dagster.runtime.blocks import Pair
from meltano_dagster.runtime.discovery import require_selection
from meltano_dagster.runtime.hub_definitions import lock_missing
from meltano_dagster.runtime.installing import install_missing
from meltano_dagster.runtime.load import LoadOptions, load, resolve_pipeline, starting_state
from meltano_dagster.runtime.runner import Runner

DUMPS = ("catalog", "state", "extractor-config", "loader-config")


def find_pair(runner: Runner, extractor: str, loader: str, *, transform: str = "skip") -> Pair:
    """Look the two up, and fetch the lock files that the pipeline lacks."""

    def look_up() -> Pair:
        project = runner.workspace.project
        return Pair(
            project.plugin(extractor, PluginType.EXTRACTORS),
            project.plugin(loader, PluginType.LOADERS),
        )

    plugins = look_up().plugins
    if transform != "skip":
        from meltano_dagster.runtime.transforms import transformer_of  # Slow to import.

        project = runner.workspace.project
        plugins += [transformer_of(project), *project.plugins_of(PluginType.TRANSFORMS)]
    lock_missing(runner, plugins)
    return look_up()


def elt(
    runner: Runner, pair: Pair, options: LoadOptions, *, transform: str, dry: bool = False
) -> None:
    if options.state_id is None:
        now = dt.datetime.now(dt.timezone.utc).strftime("%Y-%m-%dT%H%M%S")
        state_id = f"{now}--{pair.extractor.name}--{pair.loader.name}"
        # Another run may have made the same ID in the same second.
        options = replace(options, state_id=state_id, read_state=False, force=True)
        runner.inform("No --state-id was given, so this run resumes from no stored state.")
    with runner.logged(str(options.state_id)):
        resolve_pipeline(runner, pair)
        dbt = None
        if transform != "skip":
            from meltano_dagster.runtime.transforms import dbt_after

            dbt = dbt_after(runner, pair)
        if dry:
            runner.inform(f"Dry run: {pair} would run, with the state ID {options.state_id}.")
        elif transform != "only":
            load(runner, pair, options)
        if dbt:
            for command in [*dbt.preamble(), "compile" if dry else "run"]:
                runner.inform(f"Running {dbt.resolved.plugin.name}:{command}.")
                dbt.run([], command)


def dump(runner: Runner, pair: Pair, options: LoadOptions, what: str) -> Any:
    """One of the files that the pipeline would be given."""
    pipeline = resolve_pipeline(runner, pair)
    if what == "catalog":
        install_missing(runner, [pair.extractor])
        refresh = options.refresh_catalog
        return require_selection(runner, pipeline.extractor, refresh=refresh).as_sent()
    if what != "state":
        return (pipeline.loader if what == "loader-config" else pipeline.extractor).config()
    stored = runner.workspace.storage.states.get(options.state_id) if options.state_id else {}
    state = starting_state(runner, pipeline, stored.get("singer_state", {}))
    if options.full_refresh or not state:
        raise ConfigurationError(
            f"The {pair.extractor} would be given no state.",
            "`meltano-dagster state list` shows the state IDs that have some.",
        )
    return state
