"""Building on the definitions: your own functions, resources and component attributes."""

import traceback

import dagster as dg
import pytest
from dagster.components.testing import create_defs_folder_sandbox

from meltano_dagster import (
    MeltanoProjectComponent,
    MeltanoResource,
    build_meltano_definitions,
    meltano_assets,
)
from meltano_dagster.errors import ConfigurationError
from tests.support.dagster import asset_keys, failure, job_names, materialize, rows, run_job
from tests.support.dbt import DbtProject, node, parents, source
from tests.support.project import STATE_ID, Project

PAIR = "target-files/tap-shop"


def wrapped(project, **options):
    @meltano_assets(project=project.root, extractor="tap-shop", loader="target-files", **options)
    def own(context: dg.AssetExecutionContext, meltano: MeltanoResource):
        yield from meltano.run(context=context)

    return own


def test_the_decorators_arguments_beat_the_annotations(project, define):
    annotations = {"pool": "slow", "op_tags": {"a": "1", "b": "1"}, "retries": 0}
    project.tap["annotations"] = {"dagster": annotations}
    project.tap["config"]["fail_in"] = "users"
    rest, ended = define(exclude=["tap-shop"]), []

    @dg.success_hook
    def note(context):
        ended.append(context.op.name)

    retries = dg.RetryPolicy(max_retries=3)
    own = wrapped(project, pool="fast", op_tags={"b": "2"}, retry_policy=retries, hooks={note})
    materialize(dg.Definitions.merge(rest, dg.Definitions(assets=[own])))

    assert (own.op.pool, own.op.tags) == ("fast", {"a": "1", "b": "2"})
    assert (wrapped(project).op.pool, wrapped(project).op.tags) == ("slow", {"a": "1", "b": "1"})
    assert len(project.tap_calls()) == 4
    assert ended == ["own"]


def test_time_partitions_load_a_range_in_one_run_unless_you_say_otherwise(project, define):
    define()
    daily, each_alone = dg.DailyPartitionsDefinition("2024-03-01"), dg.BackfillPolicy.multi_run(1)
    regions = dg.StaticPartitionsDefinition(["eu", "us"])

    assert wrapped(project, partitions_def=daily).partitions_def == daily
    assert wrapped(project, partitions_def=daily).backfill_policy == dg.BackfillPolicy.single_run()
    assert wrapped(project, partitions_def=regions).backfill_policy is None
    chosen = wrapped(project, partitions_def=daily, backfill_policy=each_alone)
    assert chosen.backfill_policy == each_alone


def test_a_resource_of_your_own_serves_assets_and_jobs(project, define):
    project.document["jobs"] = [{"name": "load", "tasks": ["tap-shop target-files"]}]

    @dg.asset
    def greeted(greeting: dg.ResourceParam[str]) -> None:
        assert greeting == "hello"

    defs = define(resources={"meltano": MeltanoResource(state_id_suffix="eu"), "greeting": "hello"})
    defs = dg.Definitions.merge(defs, dg.Definitions(assets=[greeted]))
    defs.resolve_job_def("load").execute_in_process()
    assert project.bookmarks(f"{STATE_ID}:eu") == {"users": 3, "orders": 5}

    result = defs.resolve_implicit_global_asset_job_def().execute_in_process()
    assert rows(result) == {"users": 0, "orders": 0}


def test_two_projects_share_a_resource_that_has_settings_for_each(project, define, tmp_path):
    other = Project(tmp_path / "other")
    other.tap["name"] = "tap-crm"
    regions = {"tap-shop": {"region": "eu"}, "tap-crm": {"region": "us"}}
    resources = {"meltano": MeltanoResource(settings=regions)}
    theirs = build_meltano_definitions(other.save().root, prefix="crm", resources=resources)
    defs = dg.Definitions.merge(define(prepare=False, resources=resources), theirs)

    materialize(defs)

    assert [each.tap_calls()[0]["config"]["region"] for each in (project, other)] == ["eu", "us"]
    assert "'tap-crn'" in failure(materialize(defs, ok=False, settings={"tap-crn": {"a": 1}}))


def test_the_environment_may_be_an_env_var(project, define, monkeypatch):
    project.document["environments"].append({"name": "prod"})
    with pytest.raises(ConfigurationError, match="STAGE is not set"):
        define(prepare=False, environment=dg.EnvVar("STAGE"))

    monkeypatch.setenv("STAGE", "prod")
    materialize(define(prepare=False, environment=dg.EnvVar("STAGE")))
    assert project.bookmarks("prod:tap-shop-to-target-files") == {"users": 3, "orders": 5}


@pytest.fixture
def shop(tmp_path):
    """The model `staged` reads the users."""
    project = DbtProject(tmp_path / "shop")
    project.add_dbt()
    users = source("users")
    project.write_manifest(users, node("model", "staged", users))
    return project


@pytest.mark.parametrize("prefix", [None, "eu"])
def test_one_pair_is_your_own_beside_the_rest_and_lineage_stays_joined(shop, prefix):
    rest = shop.define(exclude=["tap-shop target-files"], prefix=prefix)
    defs = dg.Definitions.merge(rest, dg.Definitions(assets=[wrapped(shop, prefix=prefix)]))
    steps = [event.step_key for event in materialize(defs).get_step_success_events()]

    start = f"{prefix}/" if prefix else ""
    assert parents(defs, f"{start}staged") == {f"{start}{PAIR}/users"}
    assert [steps[0], len(steps)] == ["own", 2]


@pytest.mark.parametrize(
    ("exclude", "left"),
    [
        (["tap-shop"], {"tap_crm_to_target_files"}),
        ("tap-crm target-files", {"tap_shop_to_target_files"}),
        (["target-files"], set()),
    ],
)
def test_exclude_takes_plugins_and_pairs(project, define, exclude, left):
    project.document["plugins"]["extractors"].append(project.extractor("tap-crm"))
    defs = define(prepare=False, exclude=exclude)

    assert job_names(defs) == left
    assert len(asset_keys(defs)) == len(left)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("tap-shpo", "Did you mean 'tap-shop'"),
        ("target-files tap-shop", "target-files"),
        ("tap-shop hide target-files", "with no mappings"),
        ("", "neither a plugin nor a pair"),
    ],
)
def test_exclude_refuses_what_it_does_not_know(define, text, said):
    with pytest.raises(ConfigurationError, match=said):
        define(prepare=False, exclude=[text])


TEMPLATE_VARIABLES = """\
import dagster as dg
from dagster_dbt import DagsterDbtTranslator

class Grouping(DagsterDbtTranslator):
    def get_group_name(self, dbt_resource_props):
        return "from_python"

@dg.template_var
def grouping():
    return Grouping()
"""


def component(project, **attributes):
    with create_defs_folder_sandbox() as sandbox:
        folder = sandbox.scaffold_component(
            MeltanoProjectComponent,
            scaffold_params={"project_path": str(project.root)},
            defs_yaml_contents={
                "type": "meltano_dagster.MeltanoProjectComponent",
                "template_vars_module": ".variables",
                "attributes": {"project": str(project.root), **attributes},
            },
        )
        (folder / "variables.py").write_text(TEMPLATE_VARIABLES)
        with sandbox.build_all_defs() as defs:
            return defs


def groups(defs):
    return {"/".join(spec.key.path): spec.group_name for spec in defs.resolve_all_asset_specs()}


def test_the_component_takes_the_same_in_yaml(shop):
    translation = {"key": "raw/{{ stream.id }}", "group_name": "{{ spec.group_name }}_raw"}
    assert "raw/tap-shop" in asset_keys(component(shop, translation=translation))

    shop.cli("prepare")
    defs = component(
        shop,
        translation=translation,
        dbt_translator={"group_name": "{{ node.resource_type }}s"},
        resources={"meltano": {"state_id_suffix": "eu"}},
    )
    assert groups(defs) == {
        "raw/users": "tap_shop_raw",
        "raw/orders": "tap_shop_raw",
        "staged": "models",
    }
    assert parents(defs, "staged") == {"raw/users"}
    run_job(defs, "tap_shop_to_target_files")
    assert shop.bookmarks(f"{STATE_ID}:eu") == {"users": 3, "orders": 5}

    assert groups(component(shop, dbt_translator="{{ grouping }}"))["staged"] == "from_python"
    assert "staged" not in asset_keys(component(shop, exclude=["dbt-duckdb"]))
    with pytest.raises(Exception, match="Error while loading") as refused:
        component(shop, resources={"meltano": {"enviroment": "dev"}})
    assert "Did you mean 'environment'" in "".join(traceback.format_exception(refused.value))
