"""Launching definitions, and reading what they reported."""

import dagster as dg
from dagster._core.remote_representation.external_data import RepositorySnap

ROWS = "meltano/rows_sent"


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


def materialized(result):
    """Each materialized asset's metadata, as plain values, by its key as text."""
    return _by_key(
        event.event_specific_data.materialization
        for event in result.get_asset_materialization_events()
    )


def observed(result):
    return _by_key(
        event.event_specific_data.asset_observation
        for event in result.get_asset_observation_events()
    )


def rows(result):
    """Rows sent, by the last part of each stream's key."""
    facts = materialized(result)
    return {key.split("/", 2)[-1]: each[ROWS] for key, each in facts.items() if ROWS in each}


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
