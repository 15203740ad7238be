"""State where runs do not share a disk, and in a branch deployment."""

import dagster as dg
import pytest
from dagster._core.launcher.default_run_launcher import DefaultRunLauncher

from meltano_dagster import build_meltano_definitions
from tests.support.dagster import failure, materialize, rows

SHARED_DISK = {"dagster": {"shared_disk": True}}


class NomadRunLauncher(DefaultRunLauncher):
    """One that we have never heard of."""


@dg.executor
def ray_executor(context):
    return dg.in_process_executor.executor_creation_fn(
        context._replace(executor_config={"retries": {"enabled": {}}})
    )


def on_executor(root, name):
    executor = ray_executor if name == "ray" else dg.in_process_executor.configured({}, name=name)
    defs = build_meltano_definitions(root, executor=executor)
    return defs.resolve_job_def("tap_shop_to_target_files")


@pytest.mark.parametrize("backend", ["systemdb", "file"])
def test_dagster_plus_refuses_state_on_the_disk(project, define, monkeypatch, tmp_path, backend):
    monkeypatch.setenv("DAGSTER_CLOUD_DEPLOYMENT_NAME", "prod")
    if backend == "file":
        project.document["state_backend"] = {"uri": f"file://{tmp_path}/state"}

    reason = failure(materialize(define(prepare=False), ok=False))

    assert "Dagster+ may give each run a disk of its own" in reason
    assert "shared_disk: true" in reason
    assert project.tap_calls() == []
    project.document["annotations"] = SHARED_DISK
    assert rows(materialize(define(prepare=False)))["users"] == 3


@pytest.mark.parametrize("launcher", [NomadRunLauncher, DefaultRunLauncher])
def test_only_a_launcher_that_is_known_to_share_the_disk_may_use_it(define, launcher):
    chosen = {"run_launcher": {"module": __name__, "class": launcher.__name__}}
    is_known = launcher is DefaultRunLauncher

    with dg.instance_for_test(overrides=chosen) as instance:
        result = materialize(define(prepare=False), instance=instance, ok=is_known)

    assert ("NomadRunLauncher may give each run a disk" in failure(result)) != is_known


@pytest.mark.parametrize("name", ["ray", "my_docker_lookalike"])
def test_only_dagsters_own_executors_may_use_the_disk(project, name):
    job = dg.build_reconstructable_job(__name__, "on_executor", (str(project.root), name))

    with dg.instance_for_test() as instance, dg.execute_job(job, instance) as result:
        assert result.success == (name != "ray")
        assert ("ray_executor executor may run steps on" in failure(result)) == (name == "ray")


def test_a_branch_deployment_leaves_productions_bookmarks_alone(project, define, monkeypatch):
    project.document["annotations"] = SHARED_DISK
    defs = define()
    materialize(defs)
    project.source(users=4, orders=5)

    with monkeypatch.context() as branch:
        branch.setenv("DAGSTER_CLOUD_DEPLOYMENT_NAME", "4f2a")
        branch.setenv("DAGSTER_CLOUD_IS_BRANCH_DEPLOYMENT", "1")
        materialize(defs)
        assert rows(materialize(defs)) == {"users": 0, "orders": 0}

    assert rows(materialize(defs)) == {"users": 1, "orders": 0}
