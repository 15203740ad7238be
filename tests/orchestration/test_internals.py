"""Each private use of Dagster, tried alone, so that a failure names what has moved."""

import ast
import inspect
from functools import cached_property
from types import FunctionType
from uuid import UUID

import dagster as dg
import pytest
from dagster._annotations import is_public
from dagster._core.definitions import automation_condition_sensor_definition as automation
from dagster._core.definitions.assets.job.asset_job import IMPLICIT_ASSET_JOB_NAME
from dagster._core.definitions.data_version import DATA_VERSION_TAG
from dagster._core.storage import tags
from dagster._core.storage.event_log.base import EventLogStorage
from dagster_celery.config import TASK_EXECUTE_PLAN_NAME
from dagster_celery.core_execution_loop import core_celery_execution_loop
from dagster_celery.executor import _submit_task
from dagster_dbt import DagsterDbtTranslator
from dagster_dbt.asset_utils import DAGSTER_DBT_TRANSLATOR_METADATA_KEY

from meltano_dagster.orchestration import internals
from tests.support.dagster import Automation, red
from tests.support.environment import REPOSITORY

KEY = dg.AssetKey("a")
CLASSES = [
    *(dg.DagsterInstance, dg.OpExecutionContext, dg.InputContext, dg.AutomationCondition),
    *(dg.JobDefinition, dg.AssetsDefinition, dg.OpDefinition, dg.AssetCheckSpec, dg.EnvVar),
    *(dg.ExecutorDefinition, dg.Executor, dg.ResourceDefinition, dg.MultiPartitionsDefinition),
    *(dg.TimeWindowPartitionsDefinition, dg.AssetCheckEvaluation, DagsterDbtTranslator),
]
# These lack Dagster's `@public`, but are the plain API of a spec, a run or a translator.
ORDINARY = {
    *("specs", "check_keys", "owners", "pool", "automation_condition", "since", "settings"),
    *("asset_selection", "asset_check_selection", "op_selection", "resolved_op_selection"),
    *("dagster_run", "time_window_for_partition_key", "get_asset_check_spec", "get_resource_props"),
}
ALSO_OURS = {"__init__", "_instance", "nodes", "unique_id"}


def unmarked(kind):
    """For each of a class's methods and properties, whether it lacks Dagster's `@public`."""
    members = {name: inspect.getattr_static(kind, name) for name in dir(kind)}
    return {
        name: not is_public(member)
        for name, member in members.items()
        if isinstance(member, property | staticmethod | cached_property | FunctionType)
    }


def test_no_other_module_reaches_inside_dagster():
    marks = [each for kind in CLASSES for each in unmarked(kind).items()]
    private = {name for name, is_unmarked in marks if is_unmarked}
    private -= {name for name, is_unmarked in marks if not is_unmarked} | ORDINARY | ALSO_OURS
    private |= {"__class__", "env_var_name", "step_context", "asset_entry"}
    found = set()

    for file in (REPOSITORY / "meltano_dagster/orchestration").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                modules = [getattr(node, "module", None) or each.name for each in node.names]
                found |= {(file.name, m) for m in modules if m.startswith("dagster") and "." in m}
            elif isinstance(node, ast.Attribute) and node.attr in private:
                found.add((file.name, node.attr))

    assert {each for each in found if each[0] != "internals.py"} == set()
    assert ("internals.py", "all_logs") in found


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("IMPLICIT_JOB", IMPLICIT_ASSET_JOB_NAME),
        ("AUTOMATION_SENSOR", automation.DEFAULT_AUTOMATION_CONDITION_SENSOR_NAME),
        ("BY_AUTOMATION_TAG", tags.AUTOMATION_CONDITION_TAG),
        ("DATA_VERSION_TAG", DATA_VERSION_TAG),
        ("DBT_TRANSLATOR_KEY", DAGSTER_DBT_TRANSLATOR_METADATA_KEY),
        ("CELERY_TASK", TASK_EXECUTE_PLAN_NAME),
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
        (dg.AutomationCondition, "since"),
        (dg.TimeWindowPartitionsDefinition, "time_window_for_partition_key"),
        (dg.AssetsDefinition, "specs"),
        (dg.AssetsDefinition, "check_keys"),
        (dg.ConfigurableResource, "yield_for_execution"),
        (DagsterDbtTranslator, "get_resource_props"),
        (DagsterDbtTranslator, "get_asset_check_spec"),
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
    functions = (core_celery_execution_loop, _submit_task)
    loop, submit = (list(inspect.signature(each).parameters) for each in functions)

    assert loop == ["job_context", "execution_plan", "step_execution_fn"]
    assert submit == ["app", "plan_context", "step", "queue", "priority", "known_state"]


def test_a_metadata_value_carries_an_object_and_shows_a_text():
    value = internals.ObjectMetadataValue("shown", instance=KEY)

    assert (value.value, value.instance) == ("shown", KEY)


def test_a_translation_resolver_has_the_parts_that_we_reuse():
    resolver = internals.TranslationFnResolver(lambda node: {"node": node})

    function, field_type = internals.resolver_parts(resolver)

    assert callable(function)
    assert field_type


def test_a_variable_is_known_by_its_name():
    values = [dg.EnvVar("A"), dg.EnvVar.int("B"), "C"]

    assert list(map(internals.variable_of, values)) == ["A", "B", None]


def test_a_resource_and_a_job_give_the_config_that_their_code_has():
    class Tool(dg.ConfigurableResource):
        size: int = 0

    op = dg.op(name="step", required_resource_keys={"tool"})(lambda: None)
    config = {"resources": {"tool": {"config": {"size": 2}}}}
    graph = dg.GraphDefinition("job", node_defs=[op])
    job = graph.to_job(resource_defs={"tool": Tool(size=1)}, config=config)

    assert internals.default_config(job.resource_defs["tool"]) == {"size": 1}
    assert internals.default_config(job.config_mapping)["resources"]["tool"]["config"]["size"] == 2


def test_partitions_tell_of_their_time():
    days = dg.DailyPartitionsDefinition("2024-03-01", end_date="2024-03-04")
    regions = dg.StaticPartitionsDefinition(["eu"])
    both = dg.MultiPartitionsDefinition({"day": days, "region": regions})

    assert list(map(internals.has_time, [days, both, regions, None])) == [True, True, False, False]
    assert [window.start.day for window in internals.outer_windows(days)] == [1, 3]


def test_a_step_finds_its_resources_key_and_lists_its_assets_once():
    mine = object()

    @dg.asset(required_resource_keys={"mine"}, op_tags={"size": "large"})
    def a(context):
        context = internals.op_context(context)
        assert internals.op_context(context) is context
        assert internals.step_tags(context)["size"] == "large"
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
            seen.append(internals.run_of_input(context))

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

    assert seen == [(instance, result.run_id)]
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
    with internals.instance_at(str(tmp_path)) as instance:
        assert internals.run_launcher_name(instance) == "DefaultRunLauncher"


def test_a_failed_run_is_stored_once_and_turns_its_assets_red(instance):
    @dg.asset
    def a(): ...

    job = dg.Definitions([a]).resolve_implicit_global_asset_job_def()
    for _ in range(2):
        internals.store_failed_run(instance, str(UUID(int=1)), job, "It broke.")

    assert red(instance, KEY) == {"a": "It broke."}
    assert len(instance.get_runs()) == 1


def test_automation_leaves_an_asset_to_an_ended_run_that_had_selected_it(instance):
    changed = dg.AutomationCondition.newly_updated() & ~internals.ran_with_target()
    condition = dg.AutomationCondition.any_deps_match(changed)
    a = dg.asset(name="a")(lambda: None)
    b, c = (dg.asset(name=n, deps=[a], automation_condition=condition)(lambda: None) for n in "bc")
    automation = Automation(dg.Definitions([a, b, c]), instance)
    automation()

    internals.store_ended_run(instance, "outside", {b.key})(dg.AssetMaterialization(KEY))

    assert automation() == {"c"}
    [record] = internals.latest_records(instance, [KEY, b.key])
    run = instance.get_run_by_id(record.run_id)
    assert run.is_success
    assert internals.planned_step_tags(instance, run), "the UI shows an error in place of a plan"
