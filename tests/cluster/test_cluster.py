"""Real Redis, PostgreSQL, Dagster and two Celery workers, which take one step at a time each."""

import pytest

from tests.cluster.driving import WORKERS
from tests.support.dagster import config
from tests.support.dev_server import eventually
from tests.support.processes import is_alive

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("cluster")]

EVERY_ID = list(range(1, 21))


@pytest.mark.long
def test_pairs_and_the_steps_of_a_job_spread_over_both_workers(cluster):
    assert list(cluster.home.glob("worker-*/projects/*/.meltano/extractors")) == []

    chain = cluster.launch("chain")
    _, first = cluster.holder_of("tap-chained")
    assets = ["target-files/tap-east/a", "target-files/tap-west/b"]
    pairs = cluster.launch("__ASSET_JOB", assets=assets)
    early, second = cluster.holder_of("tap-east", "tap-west")
    # The other pair is ahead of the job's next step in the queue, so it takes the first worker.
    cluster.release("tap-chained")
    late, third = cluster.holder_of(*{"tap-east", "tap-west"} - {early})
    cluster.release(early)
    assert cluster.outcome(chain) == "SUCCESS"
    cluster.release(late)
    assert cluster.outcome(pairs) == "SUCCESS"

    assert first == third != second
    assert set(cluster.workers(pairs).values()) == WORKERS
    assert cluster.workers(chain) == {"tap_chained_target_files": first, "tool_one": second}
    assert (cluster.copy_of(second) / "calls.txt").read_text() == "first\n"
    assert not (cluster.copy_of(first) / "calls.txt").exists()
    for extractor, worker in [(early, second), (late, third)]:
        installed = (cluster.copy_of(worker) / ".meltano/extractors").glob("*/venv")
        assert [venv.parent.name for venv in installed] == [extractor]
    assert cluster.bookmarks("dev:tap-east-to-target-files") == {"a": 20}
    assert cluster.bookmarks("dev:tap-west-to-target-files") == {"b": 20}


@pytest.mark.long
def test_a_worker_killed_in_a_load_fails_its_step_and_loses_no_row(cluster):
    state_id = "dev:tap-sharded-to-target-sharded"
    # The first shard has `a` and `c`, and is held between them. The second has `b` and `d`.
    run = cluster.launch(
        "tap_sharded_to_target_sharded", tags={"meltano/worker_silence_seconds": "8"}
    )
    _, victim = cluster.holder_of("tap-sharded")
    eventually(lambda: cluster.bookmarks(state_id).get("a") == 20)
    worker = cluster.process_of(victim)
    descendants = worker.children(recursive=True)
    assert {"tap", "target"} <= {word for each in descendants for word in each.cmdline()}
    private_files = list(cluster.home.parent.rglob("config*.json"))
    assert private_files

    worker.kill()

    assert cluster.outcome(run) == "FAILURE"
    [(step, reason)] = cluster.failures(run).items()
    assert "no sign of life" in reason
    assert cluster.workers(run)[step] == victim
    assert set(cluster.workers(run).values()) == WORKERS
    assert [each for each in descendants if is_alive(each)] == []
    assert [path for path in private_files if path.exists()] == []
    assert cluster.ids("target-sharded") == dict.fromkeys("abd", EVERY_ID)
    assert cluster.bookmarks(state_id) == dict.fromkeys("abd", 20)

    cluster.release("tap-sharded")
    again = cluster.execute_again_from_failure(run)

    assert cluster.outcome(again) == "SUCCESS"
    assert list(cluster.workers(again)) == [step]
    assert cluster.ids("target-sharded") == dict.fromkeys("abcd", EVERY_ID)
    assert cluster.bookmarks(state_id) == dict.fromkeys("abcd", 20)


def test_terminating_a_run_stops_its_plugins(cluster):
    run = cluster.launch("tap_stopped_to_target_files")
    _, name = cluster.holder_of("tap-stopped")
    worker = cluster.process_of(name)
    plugins = [p for p in worker.children(recursive=True) if {"tap", "target"} & {*p.cmdline()}]
    assert len(plugins) == 2

    cluster.terminate(run)

    assert cluster.outcome(run) == "CANCELED"
    eventually(lambda: not any(map(is_alive, plugins)))
    assert is_alive(worker)


def test_state_that_workers_cannot_share_is_refused(cluster, tmp_path):
    places = {
        "MELTANO_DATABASE_URI": f"sqlite:///{tmp_path}/meltano.db",
        "MELTANO_STATE_BACKEND_URI": f"file://{tmp_path}/state",
    }
    runs = [cluster.launch("chain", config=config(env={k: v})) for k, v in places.items()]

    for run in runs:
        assert cluster.outcome(run) == "FAILURE"
        [reason] = cluster.failures(run).values()
        assert "cannot share this project's state and locks" in reason
        assert "Set database_uri to a PostgreSQL database" in reason
