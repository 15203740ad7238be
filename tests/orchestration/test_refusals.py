"""How a refusal reads in Dagster, and that its remedy works as it is printed."""

import dagster as dg

from meltano_dagster import MeltanoResource, meltano_assets
from tests.support.dagster import RESOURCES, failure, materialize, pasted, rows, run_job

JOB = "tap_shop_to_target_files"


def test_a_refusal_shows_its_code_and_its_remedy_and_no_stack(project, define, instance):
    project.document["environments"].append({"name": "prod"})
    defs, launch = define(), {"environment": "prod", "state_id_suffix": "eu"}
    run_job(defs, JOB, instance, **launch)
    project.source(users={"rows": 4, "columns": {"email": "string"}}, orders=5)

    result = run_job(defs, JOB, instance, ok=False, **launch)

    [event] = result.get_step_failure_events()
    data = event.step_failure_data
    code = data.user_failure_data.metadata["meltano/code"].value
    assert data.user_failure_data.description.startswith(f"[{code}] ")
    assert data.error.stack == []
    assert data.error.context is data.error.cause is None
    remedy = pasted(data.user_failure_data.description)
    assert launch.items() < remedy["resources"]["meltano"]["config"].items()
    assert defs.resolve_job_def(JOB).execute_in_process(remedy, instance=instance).success
    assert rows(run_job(defs, JOB, instance, **launch)) == {"users": 0, "orders": 0}
    assert project.inline("state", "list").split() == ["prod:tap-shop-to-target-files:eu"]


def test_a_failure_that_was_retried_has_no_stack_either(project, define):
    project.tap["config"]["fail_in"] = "users"
    project.tap["annotations"] = {"dagster": {"retries": 1}}

    text = failure(materialize(define(), ok=False))

    assert "the source broke in users" in text
    assert "meltano_dagster/orchestration" not in text


def test_the_users_own_failure_keeps_its_stack(project, define):
    define()

    @meltano_assets(project=project.root, extractor="tap-shop", loader="target-files")
    def shop(context: dg.AssetExecutionContext, meltano: MeltanoResource):
        yield from meltano.run(context=context)
        raise dg.Failure("Mine.")

    assert __file__ in failure(materialize(dg.Definitions([shop], resources=RESOURCES), ok=False))


def test_a_warning_shows_its_code_and_a_routine_one_of_the_sdk_is_left_out(
    project, define, instance
):
    project.tap["config"]["say"] = [
        "WARNING Stream is assumed to be unsorted, progress is not resumable if interrupted",
        "WARNING The API is slow",
    ]
    defs = define()
    materialize(defs)
    project.source(users=3)

    result = materialize(defs, instance=instance, resync={"tap-shop": ["users"]})

    log = "\n".join(entry.user_message for entry in instance.all_logs(result.run_id))
    assert "[streams-not-loaded] These streams were not loaded" in log
    assert "Resyncing users from scratch." in log
    assert "The API is slow" in log
    assert "unsorted" not in log
