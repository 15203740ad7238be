"""`prepare`: the slow work that loading the definitions must not do."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from meltano_dagster.dbt.commands import dbt_plugins
from meltano_dagster.dbt.prepare import PreparedDbt, StreamKey, prepare_dbt
from meltano_dagster.dbt.transforms import dbt_for_assets
from meltano_dagster.destinations.destination import Table
from meltano_dagster.errors import (
    MeltanoDagsterError,
    PluginFailedError,
    Problem,
    RunCancelledError,
)
from meltano_dagster.load.discovery import Selection, select_streams
from meltano_dagster.load.mappings import catalog_problems
from meltano_dagster.load.pipeline import Pipeline, resolve_pipeline
from meltano_dagster.load.subsets import find_ancestors, roots_of
from meltano_dagster.operations.prepared import (
    Prepared,
    PreparedPair,
    read_prepared,
    write_prepared,
)
from meltano_dagster.plugins.lock_files import implied_variants
from meltano_dagster.project.blocks import CommandBlock
from meltano_dagster.project.pairs import PlannedPair, plan_pairs
from meltano_dagster.project.plugin import Plugin, PluginType
from meltano_dagster.project.project import MeltanoProject
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.file_locks import holding
from meltano_dagster.runtime.installing import install_plugins, with_locks

# Airflow is left alone, and `add` has already copied a file bundle's files.
_NEVER_RUN = (PluginType.ORCHESTRATORS, PluginType.FILES)


@dataclass(frozen=True)
class Outcome:
    """What one `prepare` found, and the project as it stood once its lock files were fetched."""

    project: MeltanoProject
    prepared: Prepared
    dbt_directories: Sequence[Path]
    """Also those of dbt projects that do not parse."""
    failures: Sequence[str]
    """The keys of those `prepared.errors` that the user must mend."""


def prepare(context: RunContext, *, discover: bool = True) -> Outcome:
    """Lock, install, discover and parse. What fails is noted in `errors`, and stops no more."""
    with holding(context, [context.workspace.prepared_directory]):
        return _Preparation(context, discover).run()


def is_needed(plugin: Plugin) -> bool:
    return plugin.type not in _NEVER_RUN and plugin.definition.name != "airflow"


class _Preparation:
    def __init__(self, context: RunContext, discover: bool) -> None:
        self._discover = discover
        self._dbt_directories: list[Path] = []
        self._context = context
        self._before = read_prepared(context.workspace)
        self._errors: dict[str, str] = {}
        self._of_templates: dict[str, str] = {}
        self._selections: dict[tuple[str, str | None], Selection | None] = {}
        self._tables: dict[StreamKey, Sequence[Table]] = {}

    def run(self) -> Outcome:
        for name, plugin_type in [(p.name, p.type) for p in self._plugins()]:
            with self._trying(name):
                plugin = self._context.workspace.project.plugin(name, plugin_type)
                self._context, [block] = with_locks(self._context, [CommandBlock(plugin)])
                block.plugin.raise_if_broken()
        context = self._context
        for text in implied_variants(context.workspace.project).values():
            context.inform(text)
        usable = [plugin for plugin in self._plugins() if not plugin.problem]
        if context.installs is not False:
            failures = install_plugins(context, usable)
            self._errors |= {plugin.name: str(error) for plugin, error in failures.items()}

        pairs: dict[str, PreparedPair] = {}
        for planned in plan_pairs(context.workspace.project):
            # A source that is down today must not take its assets away.
            pair = self._before.pairs.get(planned.key)
            with self._trying(planned.key, planned.extractor):
                scheduled = context.within(context.workspace.for_schedule(planned.schedule))
                chosen = planned.pair(context.workspace.project, planned.mappings or ())
                pipeline = resolve_pipeline(scheduled, chosen)
                if self._discover or pair is None:
                    with self._trying(planned.key, planned.extractor), self._if_template(planned):
                        pair = self._pair(scheduled, planned, pipeline)
                for stream in pair.streams if pair else ():
                    key = (planned.loader.name, planned.extractor.name, stream.id)
                    for name in pipeline.loaded_as(stream.id):
                        self._tables[(*key, name)] = pipeline.tables_named(name)
            if pair:
                pairs[planned.key] = pair
        projects = {}
        for plugin in dbt_plugins(context.workspace.project.plugins):
            if plugin.problem:
                continue
            with self._trying(plugin.name, plugin):
                projects[plugin.name] = self._dbt(plugin)
        prepared = Prepared(pairs, projects, self._of_templates | self._errors)
        write_prepared(context.workspace, prepared)
        return Outcome(
            context.workspace.project, prepared, self._dbt_directories, list(self._errors)
        )

    def _plugins(self) -> list[Plugin]:
        return list(filter(is_needed, self._context.workspace.project.plugins))

    @contextmanager
    def _trying(self, key: str, needs: Plugin | None = None) -> Iterator[None]:
        try:
            yield
        except RunCancelledError:
            raise
        except MeltanoDagsterError as error:
            if needs and needs.name in self._errors:  # The cause has been reported.
                self._errors[key] = self._errors[needs.name]
            else:
                if str(error) not in self._errors.values():
                    self._context.report(error)
                self._errors[key] = str(error)

    @contextmanager
    def _if_template(self, planned: PlannedPair) -> Iterator[None]:
        try:
            yield
        except PluginFailedError as error:
            if not planned.may_be_template:
                raise
            self._of_templates[planned.key] = str(error)
            message = f"The {planned.extractor}, which others inherit from, has no streams to show."
            hint = "If it never runs by itself, annotate it with `dagster: {loaders: []}`."
            self._context.warn(Problem(message, hint, planned.extractor.location))

    def _pair(
        self, context: RunContext, planned: PlannedPair, pipeline: Pipeline
    ) -> PreparedPair | None:
        name = planned.extractor.name
        key = (name, planned.schedule.name if planned.schedule else None)
        if key not in self._selections:
            context.inform(f"Discovering the streams of '{name}'.")
            self._selections[key] = select_streams(
                context.quiet(), pipeline.extractor, refresh=True
            )
        if (selection := self._selections[key]) is None:
            return None
        for problem, _ in catalog_problems(pipeline, selection.catalog):
            context.warn(problem)
        streams = tuple(
            replace(stream, columns=pipeline.loaded_columns(stream))
            for stream in selection.chosen
            if pipeline.loaded_as(stream.id)
        )
        selected = tuple(stream.id for stream in selection.chosen)
        has_shards = planned.extractor.annotations.shards > 1
        ancestors = find_ancestors(context, pipeline.extractor, selection) if has_shards else {}
        return PreparedPair(streams, selected, selection.flag is not None, roots_of(ancestors))

    def _dbt(self, plugin: Plugin) -> PreparedDbt:
        context = self._context.quiet()
        dbt = dbt_for_assets(context, plugin)
        self._dbt_directories.append(dbt.project_directory)
        return prepare_dbt(dbt, self._before.dbt.get(plugin.name), self._tables)
