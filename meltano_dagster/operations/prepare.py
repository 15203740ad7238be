"""`prepare`: the slow work that loading the definitions must not do."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from meltano_dagster.dbt.commands import dbt_plugins
from meltano_dagster.dbt.prepare import PreparedDbt, StreamKey, prepare_dbt
from meltano_dagster.dbt.transforms import dbt_for_assets
from meltano_dagster.destinations.names import Table
from meltano_dagster.errors import (
    MeltanoDagsterError,
    PluginFailedError,
    Problem,
    RunCancelledError,
)
from meltano_dagster.load.guards.review import streams_to_keep
from meltano_dagster.load.plan.discovery import Selection, select_streams
from meltano_dagster.load.plan.lineage import find_lineage
from meltano_dagster.load.plan.pipeline import Pipeline, resolve_pipeline
from meltano_dagster.load.plan.shards import roots_of
from meltano_dagster.load.request import StateKey, route_of
from meltano_dagster.load.stored.contract import SentStreams, read_contract
from meltano_dagster.load.transfer.pace import last_seconds
from meltano_dagster.operations.prepared import (
    Prepared,
    PreparedPair,
    read_prepared,
    write_prepared,
)
from meltano_dagster.operations.verify.run import can_verify
from meltano_dagster.plugins.lock_files import implied_variants
from meltano_dagster.project.blocks import CommandBlock
from meltano_dagster.project.pairs import (
    PlannedPair,
    is_template,
    missing_loaders,
    pair_key,
    plan_pairs,
    unpaired_extractors,
)
from meltano_dagster.project.plugin import Plugin, PluginType
from meltano_dagster.project.project import MeltanoProject
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.file_locks import holding
from meltano_dagster.runtime.installing import install_missing, install_plugins, with_locks
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.settings.resolver import ResolvedPlugin
from meltano_dagster.singer.catalog import Column, Stream

T = TypeVar("T")

# Airflow is left alone, and `add` has already copied a file bundle's files.
_NEVER_RUN = (PluginType.ORCHESTRATORS, PluginType.FILES)
_LEAST_GAIN = 0.2
_LEAST_GAIN_SECONDS = 1


class Outcome(Struct, frozen=True):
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
    """Whether we ever run a plugin, and so must install it."""
    return plugin.type not in _NEVER_RUN and plugin.definition.name != "airflow"


def pairs_with_state(workspace: Workspace) -> list[str]:
    """The keys of the pairs that have state in this environment, under whatever suffix."""
    project, environment = workspace.project, workspace.environment_name
    extractors = project.plugins_of(PluginType.EXTRACTORS)
    loaders = project.plugins_of(PluginType.LOADERS)
    if len(plan_pairs(project)) == len(extractors) * len(loaders):
        return []  # State could add no pair, and the system database may be far away.
    stored = set(workspace.storage.states.ids())
    keys = [key for key in map(StateKey, stored) if environment and key.environment == environment]
    return [
        pair_key(extractor.name, loader.name)
        for extractor in extractors
        for loader in loaders
        if any(key.names(extractor, loader) for key in keys)
        or (not environment and route_of(extractor, loader) in stored)
    ]


def _dealt_again(pair: PreparedPair, seconds: Mapping[str, float], shards: int) -> PreparedPair:
    """The pair with its shards dealt by new durations, if that is a real gain.

    A step that is re-executed should find the streams that it had.
    """

    def slowest(dealt: PreparedPair) -> float:
        return max(sum(seconds.get(name, 0) for name in each) for each in dealt.shards(shards))

    timed = replace(pair, seconds=seconds)
    gain = slowest(pair) - slowest(timed)
    return timed if gain > max(_LEAST_GAIN_SECONDS, slowest(pair) * _LEAST_GAIN) else pair


class _Preparation:
    """One `prepare`. What it cannot find out today stays as the last one left it."""

    def __init__(self, context: RunContext, discover: bool) -> None:
        self._discover = discover
        self._dbt_directories: list[Path] = []
        self._context = context
        self._before = read_prepared(context.workspace)
        self._errors: dict[str, str] = {}
        self._harmless_errors: dict[str, str] = {}
        self._has_storage = True
        self._selections: dict[tuple[str, frozenset[tuple[str, str]]], Selection | None] = {}
        self._tables: dict[StreamKey, Sequence[Table]] = {}

    def run(self) -> Outcome:
        self._lock_and_install()
        workspace = self._context.workspace
        project = workspace.project
        with_state = self._from_storage(
            lambda: pairs_with_state(workspace), self._before.with_state
        )
        planned = plan_pairs(project, with_state)
        pairs = {each.key: pair for each in planned if (pair := self._pair(each))}
        unpaired = {
            extractor.name: streams
            for extractor in unpaired_extractors(project, planned)
            if (streams := self._unpaired(extractor))
        }
        for problem in missing_loaders(project, planned):
            self._context.warn(problem)
        dbt = {
            plugin.name: parsed
            for plugin in dbt_plugins(project.plugins)
            if not plugin.problem and (parsed := self._dbt(plugin))
        }
        mask = self._context.masker.mask
        errors = {key: mask(text) for key, text in (self._harmless_errors | self._errors).items()}
        prepared = Prepared(pairs, dbt, errors, with_state, unpaired, self._tables)
        write_prepared(workspace, prepared)
        return Outcome(project, prepared, self._dbt_directories, list(self._errors))

    def _lock_and_install(self) -> None:
        for name, plugin_type in [(p.name, p.type) for p in self._plugins()]:
            with self._trying(name):
                plugin = self._context.workspace.project.plugin(name, plugin_type)
                self._context, [block] = with_locks(self._context, [CommandBlock(plugin)])
                block.plugin.raise_if_broken()
        context = self._context
        for text in implied_variants(context.workspace.project).values():
            context.inform(text)
        if context.installs is not False:
            failures = install_plugins(context, [p for p in self._plugins() if not p.problem])
            self._errors |= {plugin.name: str(error) for plugin, error in failures.items()}
            return
        for plugin in self._plugins():
            with self._trying(plugin.name):  # It only mends an environment that has been moved.
                install_missing(context, [] if plugin.problem else [plugin])

    def _plugins(self) -> list[Plugin]:
        return list(filter(is_needed, self._context.workspace.project.plugins))

    def _pair(self, planned: PlannedPair) -> PreparedPair | None:
        pair = self._before.pairs.get(planned.key)
        with self._trying(planned.key, planned.extractor):
            workspace = self._context.workspace
            context = self._context.within(workspace.with_env(planned.env))
            chosen = planned.pair(workspace.project, planned.mappings or ())
            pipeline = resolve_pipeline(context, chosen)
            if self._discover or pair is None:
                with self._trying(planned.key, planned.extractor), self._excusing_template(planned):
                    pair = self._discovered(context, planned, pipeline, pair)
            if pair:
                self._note_tables(pipeline, pair)
        return pair

    def _discovered(
        self,
        context: RunContext,
        planned: PlannedPair,
        pipeline: Pipeline,
        before: PreparedPair | None,
    ) -> PreparedPair | None:
        if (selection := self._selection(context, pipeline.extractor, planned.env)) is None:
            return None
        if before and before.streams and not selection.streams:
            # More likely a lost right than a source with nothing in it.
            message = (
                f"The {planned.extractor} has found no stream, so its assets stay as they are."
            )
            context.warn(
                Problem(message, "Check what its credentials may read.", code="no-streams")
            )
            return before
        sent = self._from_storage(
            lambda: read_contract(context.workspace, planned.extractor.name).sent,
            SentStreams(dict(before.sent_as), before.uncatalogued) if before else SentStreams(),
        )
        catalogued = {stream.id for stream in selection.streams}
        uncatalogued = tuple(name for name in sent.uncatalogued if name not in catalogued)
        key = StateKey.of(context.workspace, pipeline.pair, planned.schedule)
        kept = self._from_storage(
            lambda: streams_to_keep(context, pipeline, key, selection), selection.chosen
        )
        streams = [
            self._shown(stream, pipeline.loaded_columns(stream))
            for stream in kept
            if pipeline.loaded_as(stream.id) and stream.id not in uncatalogued
        ]
        if before and not self._has_storage:  # Only it knows whether a loss has been accepted.
            known = catalogued.union(uncatalogued)
            streams += [stream for stream in before.streams if stream.id not in known]
        pair = PreparedPair(
            (*streams, *(Stream(name, name) for name in uncatalogued)),
            tuple(stream.id for stream in selection.chosen),
            can_subset=selection.flag is not None,
            uncatalogued=uncatalogued,
            sent_as=sent.names,
            can_verify=can_verify(context, pipeline.loader),
            seconds=before.seconds if before else {},
        )
        if (shards := planned.extractor.annotations.shards) == 1:
            return pair
        pair = replace(pair, roots=roots_of(find_lineage(context, pipeline.extractor, selection)))
        seconds = self._from_storage(lambda: last_seconds(context.workspace, key.id), pair.seconds)
        return _dealt_again(pair, seconds, shards)

    def _note_tables(self, pipeline: Pipeline, pair: PreparedPair) -> None:
        loader, extractor = pipeline.pair.loader.name, pipeline.pair.extractor.name
        for stream in pair.streams:
            for name in pipeline.loaded_as(pair.sent_as.get(stream.id, stream.id)):
                self._tables[loader, extractor, stream.id, name] = pipeline.tables_named(name)

    def _unpaired(self, extractor: Plugin) -> PreparedPair | None:
        """The streams of an extractor with no loader. Nothing runs it, so a failure only warns."""
        before = self._before.unpaired.get(extractor.name)
        if extractor.name in self._errors or (before and not self._discover):
            return before
        try:
            selection = self._selection(self._context, self._context.resolve(extractor), {})
        except RunCancelledError:
            raise
        except MeltanoDagsterError as error:
            self._harmless_errors[extractor.name] = str(error)
            if is_template(self._context.workspace.project, extractor):
                self._warn_of_template(extractor)
            else:
                self._context.warn(replace(error.problem, code="discovery"))
            return before
        if selection is None:
            return None
        streams = tuple(self._shown(stream, stream.columns) for stream in selection.chosen)
        selected = tuple(stream.id for stream in selection.chosen)
        return PreparedPair(streams, selected, selection.flag is not None)

    def _shown(self, stream: Stream, columns: Sequence[Column]) -> Stream:
        """The stream as the UI shows it, masked: a tap may put its settings in a description."""
        mask = self._context.masker.mask
        shown = (
            replace(c, description=mask(c.description)) if c.description else c for c in columns
        )
        return replace(stream, columns=tuple(shown))

    def _selection(
        self, context: RunContext, extractor: ResolvedPlugin, env: Mapping[str, str]
    ) -> Selection | None:
        key = (extractor.plugin.name, frozenset(env.items()))
        if key not in self._selections:
            context.inform(f"Discovering the streams of '{extractor.plugin.name}'.")
            self._selections[key] = select_streams(context.quiet(), extractor, refresh=True)
        return self._selections[key]

    def _dbt(self, plugin: Plugin) -> PreparedDbt | None:
        """A dbt plugin's project as it is now, or as it last was if it does not parse."""
        before = self._before.dbt.get(plugin.name)
        with self._trying(plugin.name, plugin):
            dbt = dbt_for_assets(self._context.quiet(), plugin)
            self._dbt_directories.append(dbt.project_directory)
            return prepare_dbt(dbt, before, self._tables)
        return before

    def _from_storage(self, read: Callable[[], T], before: T) -> T:
        """What `read` finds in storage, or `before` if that is out of reach, as for an image."""
        if self._has_storage:
            try:
                return read()
            except RunCancelledError:
                raise
            except MeltanoDagsterError as error:
                self._has_storage = False
                hint = "The assets are prepared without what is stored there."
                self._context.warn(replace(error.problem, hint=hint, code="state-not-read"))
        return before

    @contextmanager
    def _trying(self, key: str, needs: Plugin | None = None) -> Iterator[None]:
        """Note a failure under `key` and go on. One that follows from `needs` is not repeated."""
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
    def _excusing_template(self, planned: PlannedPair) -> Iterator[None]:
        try:
            yield
        except PluginFailedError as error:
            if not planned.may_be_template:
                raise
            self._harmless_errors[planned.key] = str(error)
            self._warn_of_template(planned.extractor)

    def _warn_of_template(self, extractor: Plugin) -> None:
        message = f"The {extractor}, which others inherit from, has no streams to show."
        hint = "If it never runs by itself, annotate it with `dagster: {loaders: []}`."
        self._context.warn(Problem(message, hint, extractor.location, code="no-streams"))
