"""The resource that runs a project's plugins in a step, and whose config is the launchpad.

A materialization starts at `MeltanoResource.run`. Its `Launch` makes a request of the overrides,
runs that in a `Step`, and hands each load's end to `PairEvents` for Dagster's events.
"""

import datetime as dt
import os
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeVar

import dagster as dg
from pydantic import Field

from meltano_dagster.errors import ConfigurationError, Problem
from meltano_dagster.load.request import LoadOptions, LoadRequest, StateKey
from meltano_dagster.load.review import source_changes
from meltano_dagster.operations.options import RunOptions, declared_env, run_options
from meltano_dagster.operations.run import Runnable, run_block
from meltano_dagster.orchestration.execution.celery_workers import heartbeat
from meltano_dagster.orchestration.execution.overrides import (
    Origin,
    Override,
    Overrides,
    as_config,
    overrides_in,
    refuse_unknown_settings,
)
from meltano_dagster.orchestration.execution.results import (
    ENVIRONMENT,
    AssetEvent,
    DataVersions,
    PairEvents,
    as_result,
)
from meltano_dagster.orchestration.execution.step import (
    Context,
    Step,
    as_failure,
    op_context,
    refuse_state_that_would_be_lost,
    run_id_of,
)
from meltano_dagster.orchestration.internals import (
    expect_no_more_outputs,
    keep_output_keys,
    release_downstream,
)
from meltano_dagster.orchestration.project import PairAsset, ProjectAssets
from meltano_dagster.project.blocks import Pair
from meltano_dagster.project.entries import Job, Schedule
from meltano_dagster.project.misspellings import misspelt_settings
from meltano_dagster.project.pairs import PlannedPair
from meltano_dagster.project.plugin import PluginType
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.events import DbtNodeEnded, LoadEnded, StreamResult
from meltano_dagster.runtime.installing import installed_version, with_locks
from meltano_dagster.runtime.workspace import Workspace

RESOURCE_KEY = "meltano"

_T = TypeVar("_T")
_FLAGS = (
    *("full_refresh", "force", "no_state_update", "state_id_suffix"),
    *("accept_changes", "accept_destination"),
)
# The overrides that may change what is loaded or where, with those that may name a state ID last.
_CONFIG = ("settings", "env", "environment")


class MeltanoResource(dg.ConfigurableResource):  # type: ignore[type-arg]
    """Runs a Meltano project's plugins. Its config holds the options of a run."""

    environment: str | None = Field(
        default=None, description="The Meltano environment, in place of the definitions' own."
    )
    full_refresh: bool = Field(
        default=False, description="Load from scratch, ignoring the stored state."
    )
    resync: dict[str, list[str]] = Field(
        default={},
        description="By extractor, streams to load from scratch while the others resume.",
    )
    force: bool = Field(
        default=False, description="Start even while another run holds the state ID."
    )
    state_id_suffix: str | None = Field(
        default=None, description="End each state ID with this, in place of the environment's."
    )
    no_state_update: bool = Field(
        default=False, description="Start from the stored state, but save none."
    )
    accept_changes: bool = Field(
        default=False, description="Accept the source's streams and columns as they are now."
    )
    accept_destination: bool = Field(
        default=False,
        description="Resume although the destination has changed and cannot be looked into.",
    )
    mappings: dict[str, list[str]] = Field(
        default={},
        description="By extractor, the mappings that its assets run with. An empty list is none.",
    )
    # Not `str`, for which Dagster would read a `dg.EnvVar` and leave no sign that it had.
    env: dict[str, Any] = Field(
        default={},
        description="Variables that beat all others. Give a secret as $NAME, never as itself.",
    )
    settings: dict[str, dict[str, Any]] = Field(
        default={},
        description="By plugin, settings that beat all others. Give a secret as $NAME.",
    )
    keep_usual_state: bool = Field(
        default=False,
        description="Let this run move the usual bookmarks, although it was launched with "
        "overrides. Otherwise its progress is kept aside.",
    )

    if not TYPE_CHECKING:  # Type checkers keep the signature that the fields give.

        def __init__(self, **fields: Any) -> None:
            if "settings" in fields:
                fields["settings"] = as_config(fields["settings"])
            super().__init__(**fields)

    @contextmanager
    def yield_for_execution(self, context: dg.InitResourceContext) -> Iterator[Any]:
        with heartbeat(), super().yield_for_execution(context) as resource:
            yield resource

    def run(
        self,
        context: dg.AssetExecutionContext,
        *,
        settings: Mapping[str, Mapping[str, Any]] | None = None,
        env: Mapping[str, Any] | None = None,
        full_refresh: bool = False,
    ) -> Iterator[Any]:
        """Load the selected streams of a `@meltano_assets`, and yield their results.

        The values of `settings` and `env` are taken as they are, with no `$NAME` expanded. They are
        masked in what the run prints, and never stored, so they may come from a vault.

        Args:
            context: The step's context.
            settings: By plugin, settings that beat the project's and the resource's.
            env: Variables that beat the project's and the resource's.
            full_refresh: Load from scratch, ignoring the stored state.

        Example:
            >>> @meltano_assets(
            ...     project="example", extractor="tap-spreadsheets", loader="target-duckdb"
            ... )
            ... def shop(context: dg.AssetExecutionContext, meltano: MeltanoResource):
            ...     schema = {"target-duckdb": {"default_target_schema": "shop"}}
            ...     yield from meltano.run(context=context, settings=schema)
        """
        # A step that runs only checks has no selected asset to ask.
        asset, _ = PairAsset.of(next(iter(context.assets_def.op.output_defs)).metadata)
        given = {"settings": settings, "env": env, "full_refresh": full_refresh}
        with as_failure():
            called = overrides_in({k: v for k, v in given.items() if v}, Origin.CALL)
            overrides = Overrides([*self._overrides(op_context(context)), *called])
            schedule, job = asset.planned.schedule, asset.planned.job
            launch = Launch.checked(context, asset.project_assets, overrides, schedule, job)
            yield from launch.materialize(asset)

    def launch(
        self,
        context: Context,
        project_assets: ProjectAssets,
        schedule: Schedule | None = None,
        job: Job | None = None,
    ) -> "Launch":
        """One step's work on a project, with this resource's options."""
        overrides = Overrides(self._overrides(op_context(context)))
        return Launch.checked(context, project_assets, overrides, schedule, job)

    def _overrides(self, context: dg.OpExecutionContext) -> Iterator[Override]:
        """Its config, by where each value was given.

        Once a run has any config for a resource, Dagster drops all that the code gave it. So that
        is taken from the resource's definition, where it stands as the default.
        """
        resources = context.resources.original_resource_dict
        key = next((key for key, resource in resources.items() if resource is self), None)
        defaults = {(name,): each.default for name, each in MeltanoResource.model_fields.items()}

        def default_of(owner: Any) -> Any:
            schema = owner and owner.config_schema
            value = schema.default_value if schema and schema.default_provided else None
            return value if isinstance(value, Mapping) else {}

        def values(config: Mapping[str, Any]) -> dict[tuple[str, ...], Any]:
            return {each.path: each.value for each in overrides_in(config, Origin.RESOURCE)}

        def of_run(run_config: Mapping[str, Any]) -> dict[tuple[str, ...], Any]:
            entry = (run_config.get("resources") or {}).get(key or RESOURCE_KEY)
            return values((entry or {}).get("config") or {})

        in_run = of_run(context.run.run_config)
        in_code = values(default_of(key and context.job_def.resource_defs[key]))
        # Dagster keeps a job's `config` as the default of a mapping, filled in with ours.
        filled = of_run(default_of(key and context.job_def.config_mapping))
        in_job = {p: v for p, v in filled.items() if p not in defaults or v != defaults[p]}
        yield from (Override(path, value, Origin.RESOURCE) for path, value in in_code.items())
        for path, value in in_job.items():
            if value != in_code.get(path):
                yield Override(path, value, Origin.JOB)
        ordinary = {**in_code, **in_job}
        own = values({name: getattr(self, name) for name in MeltanoResource.model_fields})
        for path, value in own.items():
            if path in in_run:
                # The launchpad starts out filled with what the code gives.
                if path not in ordinary or in_run[path] != ordinary[path]:
                    yield Override(path, value, Origin.LAUNCH)
            elif path not in in_job and (path not in defaults or value != defaults[path]):
                yield Override(path, value, Origin.RESOURCE)


@dataclass(frozen=True)
class Launch:
    """One step's work on a project: from its options to requests, and from their ends to events."""

    context: Context
    project_assets: ProjectAssets
    overrides: Overrides
    schedule: Schedule | None = None
    job: Job | None = None

    @classmethod
    def checked(
        cls,
        context: Context,
        project_assets: ProjectAssets,
        overrides: Overrides,
        schedule: Schedule | None,
        job: Job | None,
    ) -> "Launch":
        """A launch whose overrides name only what the project has."""
        keep_output_keys(context)
        overrides = overrides.without_plugins(project_assets.plugins_of_other_projects())
        launch = cls(context, project_assets, overrides, schedule, job)
        launch.overrides.refuse_misspellings(launch.workspace, launch._warn)
        for name in (*launch._by_extractor("mappings"), *launch._by_extractor("resync")):
            project_assets.project.plugin(name, PluginType.EXTRACTORS)
        return launch

    @cached_property
    def workspace(self) -> Workspace:
        return self.overrides.applied(self.project_assets.workspace().with_env(self._env))

    @property
    def options(self) -> LoadOptions:
        return self._run_options.load

    def pair(self, planned: PlannedPair) -> Pair:
        chosen = self._by_extractor("mappings").get(planned.extractor.name)
        return planned.pair(self.project_assets.project, chosen)

    def request(self, pair: Pair, schedule: Schedule | None = None) -> LoadRequest:
        """An ordinary load of a pair, under its own state ID or its schedule's."""
        self._refuse_skipped_mappings(pair)
        key = self._state_key(pair, schedule)
        is_branch = os.environ.get("DAGSTER_CLOUD_IS_BRANCH_DEPLOYMENT") == "1"
        usual = self._usual(pair, schedule, key)
        return LoadRequest(
            pair,
            key,
            self.options,
            resync=frozenset(self._by_extractor("resync").get(pair.extractor.name, ())),
            usual=usual.workspace if usual and usual is not self else None,
            branch=os.environ.get("DAGSTER_CLOUD_DEPLOYMENT_NAME", "branch") if is_branch else None,
        )

    def window_request(self, planned: PlannedPair) -> LoadRequest:
        """A load of the run's partition, or range of them, which neither reads nor writes state."""
        context, extractor = op_context(self.context), planned.extractor
        if not (context.has_partition_key or context.has_partition_key_range):
            raise ConfigurationError(
                f"The assets of the {extractor} are partitioned, and this run has no partition.",
                "Choose one, or a range of them.",
            )
        passed = self.overrides.passed_to(extractor, self.workspace)
        backfill, window = extractor.annotations.backfill, {}
        owner = context.assets_def if context.has_assets_def else None
        partitions = (owner and owner.partitions_def) or context.job_def.partitions_def
        is_timed = isinstance(partitions, dg.TimeWindowPartitionsDefinition)
        has_times = is_timed or getattr(partitions, "has_time_window_dimension", False)
        times = context.partition_time_window if has_times else None
        if backfill and times:
            bounds = {backfill.start_setting: times.start, backfill.end_setting: times.end}
            if owner and owner.partitions_def:
                refuse_unknown_settings(self.workspace, extractor, bounds)
            # `run` may give a bound itself, in the form that its tap wants.
            window = {
                name: passed.get(("settings", extractor.name, name), _as_setting(moment))
                for name, moment in bounds.items()
            }
        knows_window = not times or window or self._carries(passed, times)
        # Any value may stand for a partition of another kind, even a customer's token.
        if not (knows_window and (is_timed or passed)):
            raise ConfigurationError(
                f"The assets of the {extractor} are partitioned, but nothing tells it which "
                "partition to load.",
                "For windows of time, name its start and end settings in its `backfill` "
                "annotation. Or pass the partition yourself: `meltano.run(context, settings=...)`.",
                extractor.location,
            )
        return LoadRequest(self.pair(planned), None, self.options, window=window)

    def run(self, block: Runnable) -> Iterator[LoadEnded | DbtNodeEnded]:
        if isinstance(block, LoadRequest) and block.state_key:
            refuse_state_that_would_be_lost(op_context(self.context), self.workspace, self._warn)
        for plugin in {member: None for each in block.plugins for member in each.lineage()}:
            written = [plugin.configuration, self.workspace.resolver.in_environment(plugin)]
            for problem in misspelt_settings(plugin, written):
                self._warn(problem)
        return self._step().run(partial(run_block, block=block))

    def call(self, work: Callable[[RunContext], _T]) -> _T:
        """Do any other work of a run, which reports nothing of assets, and return its value."""
        values = []
        list(self._step().run(lambda run_context: values.append(work(run_context))))
        return values[0]

    def dbt_nodes(self, block: Runnable) -> Iterator[dict[str, Any]]:
        """Run a command, and yield dbt's event for each node that ends."""
        return (ended.event for ended in self.run(block) if isinstance(ended, DbtNodeEnded))

    def load(
        self, request: LoadRequest, partitioned: Set[dg.AssetKey] = frozenset()
    ) -> Iterator[AssetEvent]:
        """Run a pair, and yield an event for each stream and each of their checks.

        `partitioned` are the assets whose partitions this load fills.
        """
        context, pair = op_context(self.context), request.pair
        events = PairEvents(self.project_assets, pair.extractor, pair.loader)
        versions = DataVersions(context.instance, self.workspace, self._run_id)
        partition = context.partition_key if partitioned and context.has_partition_key else None
        is_new = request.options.full_refresh or (partitioned and partition is None)
        changes: dict[str, Sequence[str]] = {}
        loaded: set[str] = set()
        for ended in self._ends(request, events):
            facts = {
                ENVIRONMENT: self.workspace.environment_name,
                "meltano/extractor_version": installed_version(self.workspace, pair.extractor),
                "meltano/loader_version": installed_version(self.workspace, pair.loader),
            }
            results = events.of_load(ended, facts, partitioned=partitioned)
            if not is_new:
                streams = events.streams_by_key(ended.streams.keys() - request.resync)
                results = versions.kept(results, ended.state_id, streams, partition)
            yield from results
            checked = [name for name in ended.streams if ended.succeeded or name in ended.drift]
            yield from events.column_checks((n for n in checked if n not in loaded), ended.drift)
            loaded.update(ended.streams)
            changes.update(ended.drift)
        vanished = self._own(request, events, (name for name in changes if name not in loaded))
        yield from events.column_checks(vanished, changes)

    def materialize(self, asset: PairAsset) -> Iterator[Any]:
        """Run the selected streams of an asset, as the results that its step must yield."""
        context, planned = op_context(self.context), asset.planned
        events = PairEvents(self.project_assets, planned.extractor, planned.loader)
        names = {events.key(stream.id): stream.id for stream in asset.streams}
        unchecked = set(context.selected_asset_check_keys)
        awaited = set(context.selected_asset_keys)
        for event in _in_order(self._load_selected(asset, names), names):
            if isinstance(event, dg.AssetCheckEvaluation):
                # As a result, it would cost a second event, and a search of all the checks.
                unchecked.discard(event.asset_check_key)
            elif isinstance(event, dg.AssetMaterialization) and event.asset_key in awaited:
                awaited.remove(event.asset_key)
                event = as_result(context, event)
            yield event
        if unchecked:
            changes = self.call(partial(_source_changes, request=self._asset_request(asset)))
            for check in events.column_checks([names[k.asset_key] for k in unchecked], changes):
                yield as_result(context, check)
        if absent := sorted(names[key] for key in awaited if key in names):
            self._warn(
                Problem(
                    "These streams were not loaded, so whatever reads one gets the rows that it "
                    f"had before: {', '.join(absent)}.",
                    "If the source has lost them for good, run with `accept_changes: true`, and "
                    "then `meltano-dagster prepare`.",
                )
            )
            # All of dbt is one step, and one lost stream must not keep every model from it.
            yield from (release_downstream(context, key) for key in sorted(awaited))
        expect_no_more_outputs(context)

    def _load_selected(
        self, asset: PairAsset, names: Mapping[dg.AssetKey, str]
    ) -> Iterator[AssetEvent]:
        """One load, or two where a translator has partitioned only some of the pair's streams."""
        context = op_context(self.context)
        specs, selected = context.assets_def.specs_by_key, context.selected_asset_keys
        partitioned = frozenset(key for key in selected if specs[key].partitions_def)
        for keys, filled in ((selected - partitioned, frozenset()), (partitioned, partitioned)):
            if not keys:
                continue
            request = self.window_request(asset.planned) if filled else self._asset_request(asset)
            streams = frozenset(names[key] for key in keys if key in names)
            request = replace(
                request,
                streams=asset.subset(streams),
                resync=self._resync_within(request.resync, streams, asset),
                shard=asset.shard,
            )
            yield from self.load(request, filled)

    def _carries(self, passed: Mapping[tuple[str, ...], Any], window: dg.TimeWindow) -> bool:
        """Whether any of what `run` was given may tell an extractor of this window of time."""
        keys, secret = _partition_keys(self.context), self.overrides.secret_paths(self.workspace)
        return any(
            any(key in str(value) for key in keys)
            or (path not in secret and _may_be_a_bound(value, window))
            for path, value in passed.items()
        )

    def _ends(self, request: LoadRequest, events: PairEvents) -> Iterator[LoadEnded]:
        """The end of each part, and then one for the assets that only a whole load can account for.

        Those are streams that the catalog lacks. If they went unreported when they send nothing,
        Dagster would skip all that reads them.
        """
        prepared = self.project_assets.prepared_pair(events.extractor, events.loader)
        unsent = dict.fromkeys(prepared.uncatalogued if prepared and not request.streams else ())
        last = None
        for ended in self.run(request):
            if isinstance(ended, LoadEnded):
                unsent = {name: None for name in unsent if name not in ended.streams}
                yield (last := ended)
        if last and (own := self._own(request, events, unsent)):
            yield replace(last, streams={name: StreamResult(name, 0) for name in own})

    def _own(self, request: LoadRequest, events: PairEvents, names: Iterable[str]) -> list[str]:
        """Of the streams that no shard has loaded, those that this step answers for."""
        selected = op_context(self.context).selected_asset_keys
        return [name for name in names if not request.shard or events.key(name) in selected]

    @cached_property
    def _env(self) -> Mapping[str, str]:
        jobs, schedule = self.project_assets.project.jobs, self.schedule
        return declared_env(self.job or jobs.get((schedule and schedule.job) or ""), schedule)

    @cached_property
    def _run_options(self) -> RunOptions:
        """The variables of Dagster's own process are left out, or one would hold for every run."""
        return run_options(
            {
                "waits": True,
                **{name: self.overrides.option(name, self.workspace) for name in _FLAGS},
            },
            *(self._env, self.workspace.inputs.forced_env),
            is_elt=bool(self.schedule and not self.schedule.job),
        )

    @property
    def _run_id(self) -> uuid.UUID:
        return self._run_options.run_id or run_id_of(self.context)

    def _by_extractor(self, option: str) -> dict[str, list[str]]:
        return self.overrides.by_plugin(option, self.workspace)

    def _state_key(self, pair: Pair, schedule: Schedule | None) -> StateKey:
        return StateKey.of(self.workspace, pair, schedule, self._run_options.state_id_suffix)

    def _usual(self, pair: Pair, schedule: Schedule | None, key: StateKey) -> "Launch | None":
        """The launch that ordinarily runs under this state ID, if this one is to leave that alone.

        An override that chooses the ID, as `environment` mostly does, is a part of what is usual
        for that ID. An ID that only a suffix given at launch leads to has no usual run.
        """
        if self.overrides.option("keep_usual_state", self.workspace):
            return None
        if not self.overrides.launched() & {*_CONFIG, "state_id_suffix"}:
            return self
        for count in range(len(_CONFIG), 0, -1):
            ordinary = self.overrides.without_launched([*_CONFIG[:count], "state_id_suffix"])
            usual = replace(self, overrides=ordinary)
            with suppress(ConfigurationError):  # Such a run could not start.
                if usual._state_key(pair, schedule) == key:
                    return usual if self.overrides.launched() & {*_CONFIG[:count]} else self
        return None

    def _asset_request(self, asset: PairAsset) -> LoadRequest:
        """The launchpad chooses the mappings of assets only. A job's tasks name their own."""
        planned = asset.planned
        request = self.request(self.pair(planned), planned.schedule)
        key = self._state_key(request.pair, planned.schedule)
        if "mappings" in self.overrides.launched() and self._usual(
            request.pair, planned.schedule, key
        ):
            ordinary = replace(self, overrides=self.overrides.without_launched(["mappings"]))
            with suppress(ConfigurationError):  # The project leaves the choice to each launch.
                return replace(request, usual_pair=ordinary.pair(planned))
        return request

    def _refuse_skipped_mappings(self, pair: Pair) -> None:
        """A mapping may mask personal data, so one that a launch asks for is never passed over."""
        name = pair.extractor.name
        usual = self.overrides.without_launched(["mappings"]).by_plugin("mappings", self.workspace)
        asked = set(self._by_extractor("mappings").get(name, ())) - set(usual.get(name, ()))
        if skipped := sorted(asked - {mapping.name for mapping in pair.mappings}):
            raise ConfigurationError(
                f"The task '{pair}' names its own mappings, and would skip {', '.join(skipped)}.",
                "Add them to the task in meltano.yml, or materialize the pair's assets instead.",
            )

    def _resync_within(
        self, named: frozenset[str], streams: frozenset[str], asset: PairAsset
    ) -> frozenset[str]:
        """Leave out those of other steps. An unknown name stays, for the plan to refuse."""
        planned = asset.planned
        known = PairEvents(self.project_assets, planned.extractor, planned.loader).known
        if unselected := sorted(named & {stream.id for stream in asset.streams} - streams):
            message = f"{', '.join(unselected)} is not resynced, since this run does not select it."
            self._warn(Problem(message))
        return frozenset(name for name in named if name in streams or name not in known)

    def _step(self) -> Step:
        shown = _partition_keys(self.context)  # Dagster stores them with the run anyway.
        secrets = [each for each in self.overrides.secrets(self.workspace) if each not in shown]
        return Step(self.context, self.workspace, self._run_id, secrets, self._run_options.timeout)

    def _warn(self, problem: Problem) -> None:
        self.context.log.warning(str(problem))


def _in_order(events: Iterator[AssetEvent], keys: Iterable[dg.AssetKey]) -> Iterator[AssetEvent]:
    """Dagster wants each stream after those that it depends on, whichever shard ends first."""
    position = {key: number for number, key in enumerate(keys)}
    held: list[AssetEvent] = []
    try:
        held.extend(events)
    finally:  # What had landed before a failure is reported too.
        yield from sorted(held, key=lambda event: position.get(event.asset_key, len(position)))


def _source_changes(context: RunContext, request: LoadRequest) -> Mapping[str, Sequence[str]]:
    context, [request] = with_locks(context, [request])
    return source_changes(context, request)


def _partition_keys(context: Context) -> set[str]:
    """The run's key, or the first and last of its range."""
    context = op_context(context)
    if context.has_partition_key:
        return {context.partition_key}
    return set(context.partition_key_range) if context.has_partition_key_range else set()


def _may_be_a_bound(value: Any, window: dg.TimeWindow) -> bool:
    """Whether it holds a year near the window, a short date, or the seconds since 1970."""
    years = range(window.start.year - 1, window.end.year + 2)
    forms = [*map(str, years), r"\d\d?[-/.]\w{1,3}[-/.]\d\d", f"{window.start:%y%m%d}", r"\d{9}"]
    return re.search("|".join(forms), str(value)) is not None


def _as_setting(moment: dt.datetime) -> str:
    return moment.astimezone(dt.timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")
