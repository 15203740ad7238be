"""A launch: one step's work on a project.

`Launch.materialize` makes a `LoadRequest`, runs it in a `Step`, and has `PairEvents` turn its
result into Dagster's events.
"""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, cast, get_args

import dagster as dg
from msgspec import Struct
from msgspec.structs import replace

from meltano_dagster.dbt.commands import dbt_plugins
from meltano_dagster.errors import ConfigurationError, Problem, suggest
from meltano_dagster.load.guards.review import source_changes
from meltano_dagster.load.remedies import RefusedError
from meltano_dagster.load.request import Launchpad, LoadRequest, Overridden, StateKey
from meltano_dagster.operations.options import RunOptions, declared_env, run_options
from meltano_dagster.operations.run import Runnable, run_block
from meltano_dagster.operations.verify.comparison import Deleted, VerifyRequest
from meltano_dagster.operations.verify.run import verify
from meltano_dagster.orchestration.execution.history import AssetHistory
from meltano_dagster.orchestration.execution.overrides import Overrides
from meltano_dagster.orchestration.execution.results import (
    COLUMNS_CHECK,
    ONE_OFF,
    VERIFY_CHECK,
    AssetEvent,
    PairEvents,
    Partitions,
    as_result,
)
from meltano_dagster.orchestration.execution.step import (
    Step,
    refuse_state_that_would_be_lost,
    run_id_of,
)
from meltano_dagster.orchestration.execution.windows import (
    describe_window,
    partition_keys,
    window_settings,
)
from meltano_dagster.orchestration.internals import (
    assets_of,
    expect_no_more_outputs,
    release_downstream,
)
from meltano_dagster.orchestration.project import PairAsset, ProjectAssets
from meltano_dagster.project.blocks import Pair
from meltano_dagster.project.entries import Job, Schedule
from meltano_dagster.project.misspellings import misspelt_settings
from meltano_dagster.project.pairs import PlannedPair
from meltano_dagster.project.plugin import Plugin
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.events import DbtNodeEnded, Notice
from meltano_dagster.runtime.installing import with_locks
from meltano_dagster.runtime.results import LoadResult, Result, VerifyResult
from meltano_dagster.runtime.workspace import Workspace

_FLAGS = (
    *("full_refresh", "force", "no_state_update", "state_id_suffix"),
    *("accept_changes", "accept_destination"),
)
# The overrides that may change what is loaded or where, with those that may name a state ID last.
_CONFIG = ("settings", "env", "environment")


class Launch(Struct, frozen=True, dict=True):
    """One step's work on a project: from its options to requests, and from their ends to events."""

    context: dg.OpExecutionContext
    project_assets: ProjectAssets
    overrides: Overrides
    launchpad: Launchpad
    schedule: Schedule | None = None
    job: Job | None = None

    # Materializing

    def materialize(self, asset: PairAsset) -> Iterator[Any]:
        """Load the selected streams of a pair, and yield the results that its step owes Dagster."""
        context, events = self.context, self._events_of(asset.planned)
        names = {events.key(stream.id): stream.id for stream in asset.streams}
        checks = context.selected_asset_check_keys
        unchecked = {key for key in checks if key.name == COLUMNS_CHECK}
        awaited = set(context.selected_asset_keys)
        for event in _in_order(self._load_selected(asset, names), names):
            if isinstance(event, dg.AssetCheckEvaluation):
                # As a result, it would cost a second event, and a search of all the checks.
                unchecked.discard(dg.AssetCheckKey(event.asset_key, event.check_name))
            elif isinstance(event, dg.AssetMaterialization) and event.asset_key in awaited:
                awaited.remove(event.asset_key)
                event = as_result(context, event)
            elif event.description == ONE_OFF and event.asset_key in awaited:
                awaited.remove(event.asset_key)
                yield release_downstream(context, event.asset_key)
            yield event
        if unchecked:
            changes = self._source_changes(asset)
            for check in events.column_checks([names[k.asset_key] for k in unchecked], changes):
                yield as_result(context, check)
        unverified = [names[key.asset_key] for key in checks if key.name == VERIFY_CHECK]
        if unverified and not assets_of(context.job_def):  # It costs a load nothing.
            yield from self.verify(asset, unverified)
        varies = asset.planned.extractor.annotations.varies
        absent = sorted(names[key] for key in awaited if key in names and not varies(names[key]))
        if absent:
            self._tell_of_absent(asset, absent, is_all=awaited == context.selected_asset_keys)
        if not awaited.isdisjoint(names):
            # All of dbt is one step, and one lost stream must not keep every model from it.
            yield from (release_downstream(context, key) for key in sorted(awaited))
        expect_no_more_outputs(context)

    def _tell_of_absent(self, asset: PairAsset, absent: Sequence[str], *, is_all: bool) -> None:
        if is_all and not (asset.shard or self._run_options.load.accept_changes):
            raise ConfigurationError(
                f"The {asset.planned.extractor} has loaded none of these assets' streams.",
                "Correct what it selects, or run `meltano-dagster prepare` to bring its list "
                "of streams up to date.",
                code="nothing-loaded",
            )
        message = (
            "These streams were not loaded, so whatever reads one gets the rows that it had "
            f"before: {', '.join(absent)}."
        )
        hint = (
            "If the source has lost them for good, run with `accept_changes: true`, and then "
            "`meltano-dagster prepare`."
        )
        self.warn(Problem(message, hint, code="streams-not-loaded"))

    def _source_changes(self, asset: PairAsset) -> Mapping[str, Sequence[str]]:
        """What has changed at the source, for the checks that no load has answered."""
        request, changes = self._asset_request(asset), dict[str, Sequence[str]]()

        def look(context: RunContext) -> None:
            context, [locked] = with_locks(context, [request])
            changes.update(source_changes(context, locked))

        list(self._step().run(look))
        return changes

    def _load_selected(
        self, asset: PairAsset, names: Mapping[dg.AssetKey, str]
    ) -> Iterator[AssetEvent]:
        """One load, or two where a translator has partitioned only some of the pair's streams."""
        spec_of, selected = self.context.assets_def.get_asset_spec, self.context.selected_asset_keys
        partitioned = frozenset(key for key in selected if spec_of(key).partitions_def)
        for keys, filled in ((selected - partitioned, frozenset()), (partitioned, partitioned)):
            if not keys:
                continue
            request = self.window_request(asset.planned) if filled else self._asset_request(asset)
            streams = [names[key] for key in keys if key in names]
            yield from self.load(self.narrowed(request, asset, streams), filled)

    def load(
        self, request: LoadRequest, partitioned: Set[dg.AssetKey] = frozenset()
    ) -> Iterator[AssetEvent]:
        """Run a pair, and yield an event for each stream and each of their checks.

        `partitioned` are the assets whose partitions this load fills.
        """
        context, partitions = self.context, None
        if partitioned:
            partitions = Partitions(partitioned, *context.partition_key_range)
        if request.window is not None:
            context.log.info(describe_window(context))
        if request.options.full_refresh:
            context.log.info("This is a full refresh: every stream is loaded from scratch.")
        elif request.resync:
            context.log.info(f"Resyncing {', '.join(sorted(request.resync))} from scratch.")

        def is_own(key: dg.AssetKey) -> bool:
            return request.shard is None or key in context.selected_asset_keys

        for result in self.run(request):
            if isinstance(result, LoadResult):
                yield from self._events_of(request.pair).of(result, partitions, is_own)

    def verify(self, asset: PairAsset, streams: Sequence[str] = ()) -> Iterator[AssetEvent]:
        """Compare these streams, or else those that the launch names, and yield their checks."""
        launchpad, option = replace(self.launchpad, is_verifying=True), self.overrides.option
        load = replace(self._asset_request(asset), resync=frozenset(), launchpad=launchpad)
        deleted = option("deleted", self.workspace) or "report"
        if deleted not in get_args(Deleted):
            raise ConfigurationError(
                f"`deleted` cannot be '{deleted}'.", suggest(deleted, get_args(Deleted))
            )
        request = VerifyRequest(
            load,
            self._by_extractor("verify").get(load.pair.extractor.name) or streams,
            repair=bool(option("repair", self.workspace)),
            deleted=cast("Deleted", deleted),
            force=load.options.force,
        )
        if request.writes:
            refuse_state_that_would_be_lost(self.context, self.workspace, self.warn)

        def compare(context: RunContext) -> None:
            if refusals := verify(context, request).refusals:
                raise RefusedError(refusals, load, context.workspace)

        for result in self._step().run(compare):
            if isinstance(result, VerifyResult):
                yield from self._events_of(load.pair).of(result)

    @cached_property
    def history(self) -> AssetHistory:
        return AssetHistory(self.context.instance)

    def _events_of(self, pair: Pair | PlannedPair) -> PairEvents:
        history, storage = self.history, self.workspace.storage
        return PairEvents(self.project_assets, pair.extractor, pair.loader, history, storage)

    # Requests

    def pair(self, planned: PlannedPair) -> Pair:
        """The pair with its mappings, or with those that the launch has chosen."""
        chosen = self._by_extractor("mappings").get(planned.extractor.name)
        return planned.pair(self.project_assets.project, chosen)

    def request(
        self, pair: Pair, schedule: Schedule | None = None, *, has_mappings: bool = False
    ) -> LoadRequest:
        """An ordinary load of a pair, under its own state ID or its schedule's."""
        self._refuse_skipped_mappings(pair)
        key = self._state_key(pair, schedule)
        is_branch = os.environ.get("DAGSTER_CLOUD_IS_BRANCH_DEPLOYMENT") == "1"
        return LoadRequest(
            pair,
            key,
            self._run_options.load,
            resync=frozenset(self._by_extractor("resync").get(pair.extractor.name, ())),
            overridden=self._overridden(pair, schedule, key, has_mappings=has_mappings),
            branch=os.environ.get("DAGSTER_CLOUD_DEPLOYMENT_NAME", "branch") if is_branch else None,
            task=self._task_name,
            launchpad=self.launchpad,
        )

    def window_request(self, planned: PlannedPair) -> LoadRequest:
        """A load of the run's partition, or range of them, which neither reads nor writes state."""
        window = window_settings(self.context, planned.extractor, self.overrides, self.workspace)
        options, launchpad = self._run_options.load, self.launchpad
        return LoadRequest(self.pair(planned), None, options, window=window, launchpad=launchpad)

    def narrowed(self, request: LoadRequest, asset: PairAsset, ids: Sequence[str]) -> LoadRequest:
        """The request for only these of an asset's streams, which resyncs no others."""
        streams, known = frozenset(ids), self._events_of(asset.planned).known
        if unselected := sorted(request.resync & {stream.id for stream in asset.streams} - streams):
            message = f"{', '.join(unselected)} is not resynced, since this run does not select it."
            self.warn(Problem(message, code="resync-not-selected"))
        # An unknown name stays, for the plan to refuse.
        resync = frozenset(name for name in request.resync if name in streams or name not in known)
        return replace(request, streams=asset.subset(streams), resync=resync, shard=asset.shard)

    def _asset_request(self, asset: PairAsset) -> LoadRequest:
        """An ordinary load of an asset's pair, whose mappings a launch may choose."""
        planned, has_mappings = asset.planned, False
        pair = self.pair(planned)
        if "mappings" in self.overrides.launched():
            ordinary = replace(self, overrides=self.overrides.without_launched(["mappings"]))
            with suppress(ConfigurationError):  # The project leaves the choice to each launch.
                has_mappings = str(ordinary.pair(planned)) != str(pair)
        return self.request(pair, planned.schedule, has_mappings=has_mappings)

    def _overridden(
        self, pair: Pair, schedule: Schedule | None, key: StateKey, *, has_mappings: bool
    ) -> Overridden | None:
        """What was given at launch, less what chooses the state ID, and so is usual for that ID.

        `environment` mostly does. For an ID that a suffix given at launch leads to, all is usual.
        """
        if not (has_mappings or self.overrides.launched() & set(_CONFIG)):
            return None
        for count in range(len(_CONFIG), 0, -1):
            options = _CONFIG[:count]
            rest = self.overrides.without_launched([*options, "state_id_suffix"])
            ordinary = replace(self, overrides=rest)
            with suppress(ConfigurationError):  # Such a run could not start.
                if ordinary._state_key(pair, schedule) == key:
                    break
        else:
            return None
        given = Overridden(
            frozenset(self.overrides.launched_under("settings")),
            frozenset(name for (name,) in self.overrides.launched_under("env") if "env" in options),
            has_mappings,
            has_environment=ordinary.workspace.environment_name != self.workspace.environment_name,
        )
        is_usual = bool(self.overrides.option("keep_usual_state", self.workspace))
        return None if given == Overridden() else replace(given, keeps_usual_state=is_usual)

    def redirects(self, dbt: Plugin) -> bool:
        """Whether overrides at launch give dbt other settings or another target, for this run."""
        return dbt.name in self._redirected

    @cached_property
    def _redirected(self) -> set[str]:
        overrides, plugins = self.overrides, dbt_plugins(self.project_assets.project.plugins)
        is_usual = overrides.option("keep_usual_state", self.workspace)
        if is_usual or not overrides.launched() & {"settings", "env"}:
            return set()
        usual = replace(self, overrides=overrides.without_launched(["settings", "env"]))
        return {
            plugin.name
            for plugin in plugins
            if _dbt_settings(usual.workspace, plugin) != _dbt_settings(self.workspace, plugin)
        }

    def _refuse_skipped_mappings(self, pair: Pair) -> None:
        """Raise if a task lacks a mapping that the launch asks for. It may mask personal data."""
        name = pair.extractor.name
        usual = self.overrides.without_launched(["mappings"]).by_plugin("mappings", self.workspace)
        asked = set(self._by_extractor("mappings").get(name, ())) - set(usual.get(name, ()))
        if skipped := sorted(asked - {mapping.name for mapping in pair.mappings}):
            raise ConfigurationError(
                f"The task '{pair}' names its own mappings, and would skip {', '.join(skipped)}.",
                "Add them to the task in meltano.yml, or materialize the pair's assets instead.",
                code="mapping-skipped",
            )

    def _state_key(self, pair: Pair, schedule: Schedule | None) -> StateKey:
        return StateKey.of(self.workspace, pair, schedule, self._run_options.state_id_suffix)

    # Running

    def run(self, block: Runnable) -> Iterator[Result | DbtNodeEnded]:
        """Run a load or a command, and yield its result, or the end of each of its nodes."""
        if isinstance(block, LoadRequest) and block.state_key:
            refuse_state_that_would_be_lost(self.context, self.workspace, self.warn)
        for plugin in {member: None for each in block.plugins for member in each.lineage()}:
            written = [plugin.configuration, self.workspace.resolver.in_environment(plugin)]
            for problem in misspelt_settings(plugin, written):
                self.warn(problem)
        return self._step().run(partial(run_block, block=block))

    def dbt_nodes(self, block: Runnable) -> Iterator[DbtNodeEnded]:
        """Run a command, and yield each of dbt's nodes as it ends."""
        return (ended for ended in self.run(block) if isinstance(ended, DbtNodeEnded))

    def warn(self, problem: Problem) -> None:
        self.context.log.warning(str(Notice.of("warning", problem)))

    def _step(self) -> Step:
        shown = partition_keys(self.context)  # Dagster stores them with the run anyway.
        secrets = [each for each in self.overrides.secrets(self.workspace) if each not in shown]
        run_id = self._run_options.run_id or run_id_of(self.context)
        return Step(self.context, self.workspace, run_id, secrets, self._run_options.timeout)

    # Options

    @cached_property
    def workspace(self) -> Workspace:
        return self.overrides.applied(self.project_assets.workspace().with_env(self._env))

    @cached_property
    def _env(self) -> Mapping[str, str]:
        """The `env` of the job and the schedule that the step runs for."""
        jobs, schedule = self.project_assets.project.jobs, self.schedule
        return declared_env(self.job or jobs.get((schedule and schedule.job) or ""), schedule)

    @property
    def _task_name(self) -> str | None:
        """The schedule or job whose `env` the step runs with, for a remedy on the command line."""
        return next((each.name for each in (self.schedule, self.job) if each and each.env), None)

    @cached_property
    def _run_options(self) -> RunOptions:
        """The run's options. None comes from Dagster's own variables, which every run shares."""
        flags = {name: self.overrides.option(name, self.workspace) for name in _FLAGS}
        return run_options(
            {"waits": True, **flags},
            self._env,
            self.workspace.inputs.forced_env,
            is_elt=bool(self.schedule and not self.schedule.job),
        )

    def _by_extractor(self, option: str) -> dict[str, list[str]]:
        return self.overrides.by_plugin(option, self.workspace)


def _in_order(events: Iterator[AssetEvent], keys: Iterable[dg.AssetKey]) -> Iterator[AssetEvent]:
    """The events in the order of `keys`, since Dagster wants each stream after its parents."""
    position = {key: number for number, key in enumerate(keys)}
    held: list[AssetEvent] = []
    try:
        held.extend(events)
    finally:  # What had landed before a failure is reported too.
        yield from sorted(held, key=lambda event: position.get(event.asset_key, len(position)))


def _dbt_settings(workspace: Workspace, plugin: Plugin) -> Mapping[str, Any] | None:
    """What chooses the warehouse that dbt builds in, or None if it could not start."""
    chosen = {name: workspace.inputs.forced_env.get(name) for name in ("DBT_TARGET", "DBT_PROFILE")}
    try:
        return {**workspace.resolver.plugin(plugin).settings.flat(safe=True), **chosen}
    except ConfigurationError:
        return None
