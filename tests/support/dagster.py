"""Launching definitions, and reading what they reported."""

from itertools import takewhile

import dagster as dg
import yaml
from dagster._core.definitions.data_version import CachingStaleStatusResolver
from dagster._core.loader import LoadingContextForTest
from dagster._core.remote_representation.external_data import RepositorySnap

from meltano_dagster import MeltanoResource, MeltanoStateIOManager
from meltano_dagster.orchestration.execution.results import ONE_OFF

ROWS = "meltano/rows_sent"
RESOURCES = {"meltano": MeltanoResource(), "meltano_state": MeltanoStateIOManager()}


def config(**options):
    return {"resources": {"meltano": {"config": options}}}


def materialize(defs, keys=None, instance=None, checks=None, ok=True, **options):
    """Materialize assets as the UI does, with launchpad options."""
    selection = dg.AssetSelection.all() if keys is None else dg.AssetSelection.assets(*keys)
    if checks is not None:
        selection = selection.without_checks() | dg.AssetSelection.checks(*checks)
    job = dg.Definitions(jobs=[dg.define_asset_job("selected_assets", selection)])
    return run_job(dg.Definitions.merge(defs, job), "selected_assets", instance, ok, **options)


def run_job(defs, name, instance=None, ok=True, tags=None, partition_key=None, **options):
    result = defs.resolve_job_def(name).execute_in_process(
        config(**options),
        instance=instance,
        raise_on_error=False,
        tags=tags,
        partition_key=partition_key,
    )
    assert result.success == ok, failure(result)
    return result


def failure(result):
    return "\n".join(
        str(event.step_failure_data.error) for event in result.get_step_failure_events()
    )


def pasted(text):
    """The block of config in a message's first remedy, as a user would copy it."""
    lines = text.partition("in the launchpad:\n")[2].splitlines()
    return yaml.safe_load("\n".join(takewhile(lambda line: line.startswith("  "), lines)))


def materialized(result):
    """Each materialized asset's metadata, as plain values, by its key as text."""
    return _by_key(
        event.event_specific_data.materialization
        for event in result.get_asset_materialization_events()
    )


def observed(result, description=None):
    events = result.get_asset_observation_events()
    seen = (event.event_specific_data.asset_observation for event in events)
    return _by_key(each for each in seen if description in (None, each.description))


def rows(result):
    """Rows sent, by the last part of each stream's key. A one-off's are in its observations."""
    facts = materialized(result) | observed(result, ONE_OFF)
    return {key.split("/", 2)[-1]: each[ROWS] for key, each in facts.items() if ROWS in each}


class Ticks:
    """Evaluates a sensor again and again, keeping its cursor as the daemon does."""

    def __init__(self, defs, name, instance):
        self.defs, self.name, self.instance, self.cursor = defs, name, instance, None

    @classmethod
    def of_outside_runs(cls, defs, instance):
        [name] = [sensor.name for sensor in defs.sensors if sensor.name.startswith("outside")]
        return cls(defs, name, instance)

    def __call__(self):
        context = dg.build_sensor_context(self.instance, self.cursor, definitions=self.defs)
        result = self.defs.resolve_sensor_def(self.name).evaluate_tick(context)
        self.cursor = result.cursor
        return result

    def stored(self):
        events = self().asset_events
        for event in events:
            self.instance.report_runless_asset_event(event)
        return events


class Automation:
    """Dagster's automation, whose every call is a tick that gives the names of what it requests."""

    def __init__(self, defs, instance):
        self.defs, self.instance, self.cursor = defs, instance, None

    def __call__(self):
        result = dg.evaluate_automation_conditions(self.defs, self.instance, cursor=self.cursor)
        self.cursor = result.cursor
        return {each.key.path[-1] for each in result.results if not each.true_subset.is_empty}


def materializations(events):
    return [event for event in events if isinstance(event, dg.AssetMaterialization)]


def stale(defs, instance):
    """The assets that the UI calls "Unsynced", by their keys as text."""
    graph = defs.resolve_asset_graph()
    resolver = CachingStaleStatusResolver(instance, graph, LoadingContextForTest(instance))
    keys = graph.get_all_asset_keys()
    return {"/".join(key.path) for key in keys if resolver.get_stale_causes(key)}


def red(instance, *keys):
    """Why each of these assets shows as failed: its last run did, and nothing has made it since."""
    causes = {}
    for record in instance.get_asset_records(keys):
        entry = record.asset_entry
        run = entry.last_run_id and instance.get_run_record_by_id(entry.last_run_id)
        made = entry.last_materialization
        if run and run.dagster_run.is_failure and not (made and made.timestamp > run.end_time):
            [ended] = instance.all_logs(entry.last_run_id, dg.DagsterEventType.RUN_FAILURE)
            causes[entry.asset_key.path[-1]] = ended.message
    return causes


def asset_keys(defs):
    return {"/".join(spec.key.path) for spec in defs.resolve_all_asset_specs()}


def job_names(defs):
    return {job.name for job in defs.resolve_all_job_defs() if not job.name.startswith("__")}


def planned(instance, run_id):
    """The assets and checks that a run set out to make, as text."""
    kinds = dg.DagsterEventType
    plans = {kinds.ASSET_MATERIALIZATION_PLANNED, kinds.ASSET_CHECK_EVALUATION_PLANNED}
    events = (e.dagster_event.event_specific_data for e in instance.all_logs(run_id, of_type=plans))
    return sorted(
        "/".join(each.asset_key.path)
        + (f":{each.check_name}" if hasattr(each, "check_name") else "")
        for each in events
    )


def as_the_ui_has_them(defs):
    """What a code location tells the UI of each asset, by its key as text."""
    snapshot = RepositorySnap.from_def(defs.get_repository_def())
    return {"/".join(node.asset_key.path): node for node in snapshot.asset_nodes}


def _by_key(events):
    return {
        "/".join(event.asset_key.path): {name: v.value for name, v in event.metadata.items()}
        for event in events
    }
