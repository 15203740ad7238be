import dagster as dg
from dagster_celery import celery_executor

from meltano_dagster import build_meltano_definitions
from tests.support.dagster import asset_keys

BROKER = "redis://127.0.0.1:9/0"


def test_two_projects_on_one_celery_executor_merge(project):
    executor = celery_executor.configured({"broker": BROKER, "backend": BROKER}, name="ours")
    parts = [build_meltano_definitions(project.root, prefix=p, executor=executor) for p in "ab"]

    merged = dg.Definitions.merge(*parts)

    assert asset_keys(merged) == {"a/target-files/tap-shop", "b/target-files/tap-shop"}
    assert {job.executor_def.name for job in merged.resolve_all_job_defs()} == {"celery"}


def test_another_executor_is_used_as_it_is(project):
    defs = build_meltano_definitions(project.root, executor=dg.multiprocess_executor)

    assert defs.executor is dg.multiprocess_executor
