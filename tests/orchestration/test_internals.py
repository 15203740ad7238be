"""Each private use of Dagster, tried alone, so that a failure names what has moved."""

import ast
import inspect
from uuid import UUID

import dagster as dg
import pytest
from dagster._core.definitions import automation_condition_sensor_definition as automation
from dagster._core.definitions.assets.job.asset_job import IMPLICIT_ASSET_JOB_NAME
from dagster._core.definitions.data_version import DATA_VERSION_TAG
from dagster._core.storage import tags
from dagster._core.storage.event_log.base import EventLogStorage
from dagster_dbt.asset_utils import DAGSTER_DBT_TRANSLATOR_METADATA_KEY

from meltano_dagster.orchestration import internals
from tests.support.dagster import red
from tests.support.environment import REPOSITORY

KEY = dg.AssetKey("a")
PRIVATE = {"__class__", "asset_layer", "get_step_execution_context", "step_context", "get_ref"}
PRIVATE |= {"op_handle", "all_logs", "event_log_storage", "report_run_canceling", "get_node"}
PRIVATE |= {"get_requirements", "log_failure_or_retry_event_after_error", "report_run_failed"}


def private_uses(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            modules = [getattr(node, "module", None) or each.name for each in node.names]
            yield from (name for name in modules if name.startswith("dagster") and "." in name)
        elif isinstance(node, ast.Attribute) and node.attr in PRIVATE:
            yield node.attr


def test_no_other_module_reaches_inside_dagster():
    files = (REPOSITORY / "meltano_dagster").rglob("*.py")
    found = {file.name for file in files if any(private_uses(ast.parse(file.read_text())))}

    assert found == {"internals.py"}


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("IMPLICIT_JOB", IMPLICIT_ASSET_JOB_NAME),
        ("AUTOMATION_SENSOR", automation.DEFAULT_AUTOMATION_CONDITION_SENSOR_NAME),
        ("BY_AUTOMATION_TAG", tags.AUTOMATION_CONDITION_TAG),
        ("DATA_VERSION_TAG", DATA_VERSION_TAG),
        ("DBT_TRANSLATOR_KEY", DAGSTER_DBT_TRANSLATOR_METADATA_KEY),
        ("MOST_AUTOMATED_IN_USER_CODE", automation.MAX_ENTITIES),
        ("SERVER_TAG", tags.GRPC_INFO_TAG),
    ],
)
def test_a_name_is_still_dagsters(ours, theirs):
    assert getattr(internals, ours) == theirs


@pytest.mark.parametrize(
    ("base", "name"),
    [
        (dg.AssetCheckSpec, "get_python_identifier"),
        (dg.AssetsDefinition, "asset_and_check_keys"),
        (dg.JobDefinition, "get_subset"),
        (dg.JobDefinition, "as_ephemeral_job"),
        (dg.JobDefinition, "_copy"),
        (internals.AssetLayer, "downstream_dep_assets_and_checks"),
        (dg.Executor, "log_failure_or_retry_event_after_error"),
        (dg.AssetsDefinition, "automation_conditions_by_key"),
        (dg.ExecutorDefinition, "get_requirements"),
        (dg.OpExecutionContext, "op_handle"),
        (dg.DagsterInstance, "all_logs"),
        (dg.DagsterInstance, "report_run_canceling"),
        (EventLogStorage, "free_concurrency_slots_for_run"),
    ],
)
def test_an_undocumented_attribute_is_still_there(base, name):
    assert hasattr(base, name), f"{base.__name__}.{name} has moved"


def test_our_provenance_is_what_dagster_gives_an_output(instance):
    @dg.asset
    def made(): ...

    @dg.asset(deps=[made, "never"], code_version="7")
    def reader(): ...

    dg.materialize([made, reader], instance=instance)
    [parent] = instance.fetch_materializations(made.key, limit=1).records
    version = parent.asset_materialization.tags[DATA_VERSION_TAG]
    inputs = {made.key: (version, parent.storage_id), dg.AssetKey("never"): (None, None)}

    theirs = instance.get_latest_materialization_event(reader.key).asset_materialization.tags
    assert internals.provenance_tags("7", inputs).items() <= theirs.items()


def test_a_job_keeps_its_class_and_its_steps_through_dagsters_copies():
    class Job(internals.AssetAwareJob):
        def graph_for(self, assets, planned):
            return self.graph

    outputs = {name: dg.Out(dg.Nothing, is_required=False) for name in ("a", "b", "result")}
    op = dg.op(name="step", out=outputs)(lambda: (yield dg.Output(None, "result")))
    keys = {name: dg.AssetKey(name) for name in "ab"}
    planned = dg.AssetsDefinition(node_def=op, keys_by_output_name=keys, can_subset=True)
    job = Job.of(dg.GraphDefinition("job", node_defs=[op]), {"step": planned})

    part = dg.Definitions(jobs=[job]).resolve_job_def("job").get_subset(asset_selection={KEY})

    assert type(part) is Job
    assert internals.assets_of(part) == internals.planned_by_step(part)["step"].keys == {KEY}
    assert internals.ops_in_order(part) == {"step": op}
    assert job.execute_in_process(asset_selection=[KEY]).success


def test_an_executor_is_known_by_its_module_however_it_is_configured():
    renamed = dg.multiprocess_executor.configured({"max_concurrent": 1}, name="mine")

    assert internals.module_of(renamed) == internals.module_of(dg.in_process_executor)


def test_celerys_loop_and_submission_take_what_we_pass():
    loop, submit = (list(inspect.signature(f).parameters) for f in internals.celery_internals())

    assert loop == ["job_context", "execution_plan", "step_execution_fn"]
    assert submit == ["app", "plan_context", "step", "queue", "priority", "known_state"]


def test_a_metadata_value_carries_an_object_and_shows_a_text():
    value = internals.ObjectMetadataValue("shown", instance=KEY)

    assert (value.value, value.instance) == ("shown", KEY)


def test_a_translation_resolver_has_the_parts_that_we_reuse():
    resolver = internals.TranslationFnResolver(lambda node: {"node": node})

    assert callable(resolver.fn.callable)
    assert resolver.model_field_type


def test_a_step_finds_its_resources_key_and_lists_its_assets_once():
    mine = object()

    @dg.asset(required_resource_keys={"mine"})
    def a(context):
        context = context.op_execution_context
        assert internals.key_of_resource(context, mine) == "mine"
        internals.keep_output_keys(context)
        step = context.get_step_execution_context()
        assert step.get_output_asset_keys() is step.get_output_asset_keys()

    assert dg.materialize([a], resources={"mine": mine}).success


def test_a_step_can_hide_a_stack():
    def refuse():
        raise dg.Failure("No.")

    @dg.op
    def fail(context):
        internals.hide_stacks(context, refuse)
        refuse()

    result = dg.GraphDefinition("job", node_defs=[fail]).execute_in_process(raise_on_error=False)

    assert result.failure_data_for_node("fail").error.stack == []


@pytest.mark.parametrize("is_expected", [True, False])
def test_a_step_can_release_its_readers_and_end_quietly(instance, is_expected):
    seen = []

    class Inputs(dg.IOManager):
        def handle_output(self, context, obj): ...

        def load_input(self, context):
            seen.append(internals.run_id_of_input(context))

    checks = [dg.AssetCheckSpec("check", asset=KEY)]

    @dg.multi_asset(outs={"a": dg.AssetOut(is_required=False)}, check_specs=checks, can_subset=True)
    def a(context):
        context = context.op_execution_context
        yield internals.release_downstream(context, KEY)
        if is_expected:
            internals.expect_no_more_outputs(context)

    @dg.asset
    def reader(a): ...

    result = dg.materialize([a, reader], instance=instance, resources={"io_manager": Inputs()})

    assert seen == [result.run_id]
    assert [event.asset_key for event in result.get_asset_materialization_events()] == [reader.key]
    log = "".join(entry.user_message for entry in instance.all_logs(result.run_id))
    assert ("did not yield" in log) != is_expected


def test_a_stored_run_tells_its_steps_and_where_it_came_from(instance):
    @dg.asset(op_tags={"size": "large"})
    def a(): ...

    run = instance.get_run_by_id(dg.materialize([a], instance=instance).run_id)

    assert internals.planned_step_tags(instance, run)["a"]["size"] == "large"
    assert (internals.code_module_of(run), internals.server_socket_of(run)) == ("", None)


def test_an_instance_names_its_run_launcher(tmp_path):
    with dg.DagsterInstance.from_config(str(tmp_path)) as instance:
        assert internals.run_launcher_name(instance) == "DefaultRunLauncher"


def test_a_failed_run_is_stored_once_and_turns_its_assets_red(instance):
    @dg.asset
    def a(): ...

    job = dg.Definitions([a]).resolve_implicit_global_asset_job_def()
    for _ in range(2):
        internals.store_failed_run(instance, str(UUID(int=1)), job, "It broke.")

    assert red(instance, KEY) == {"a": "It broke."}
    assert len(instance.get_runs()) == 1
