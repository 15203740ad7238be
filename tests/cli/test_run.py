import json
import uuid

import pytest

from tests.support.project import STATE_ID

PAIR = ("tap-shop", "target-files")


@pytest.mark.parametrize("command", ["run", "el"])
def test_a_timeout_stops_the_run(project, command):
    project.tap["config"]["hold"] = "release"
    result = project.save().cli(command, "--timeout", "1", *PAIR, ok=False)
    assert result.returncode == 1
    assert "timeout" in result.stderr


@pytest.mark.parametrize("seconds", ["0", "-1", "nan", "soon"])
def test_a_timeout_is_a_positive_number(project, seconds):
    assert project.cli("run", f"--timeout={seconds}", "tool", ok=False).returncode == 2


def test_every_line_of_a_json_log_is_json(project):
    project.tap["config"]["say"] = ["hello"]
    project.target["config"]["exit"] = 3
    result = project.save(unknown=1).cli("--log-format", "json", "run", *PAIR, ok=False)
    records = [json.loads(line) for line in result.stderr.splitlines()]
    assert {record["level"] for record in records} == {"info", "warning", "error"}
    assert [r["name"] for r in records if r["event"] == "hello"] == ["tap-shop", "tap-shop"]
    [summary] = [record for record in records if "streams" in record]
    assert {each["stream"]: each["rows"] for each in summary["streams"]} == {
        "users": 3,
        "orders": 5,
    }


def test_logs(project):
    project.tap["config"]["say"] = ["hello"]
    run_id = str(uuid.uuid4())
    project.save().cli("run", "--run-id", run_id, *PAIR)
    [run] = json.loads(project.cli("logs", "list", "--format=json").stdout)["runs"]
    assert (run["log_id"], run["job_name"], run["state"]) == (run_id, STATE_ID, "SUCCESS")
    assert run_id in project.cli("logs", "list").stdout

    directory = project.cli("logs", "dir").stdout.strip()
    lines = project.lines(f"{directory}/{STATE_ID}/{run_id}/elt.log")
    assert any(line.endswith("hello") for line in lines)
    assert project.cli("logs", "show", run_id).stdout.splitlines() == lines
    assert project.cli("logs", "show", run_id, "--tail=1").stdout.splitlines() == lines[-1:]
    assert "There is no run" in project.cli("logs", "show", uuid.uuid4(), ok=False).stderr


def test_test_runs_every_test_and_fails_if_one_does(project):
    tests = {"test": "meltano.yml", "test_more": "fine", "other": "never"}
    project.document["plugins"]["utilities"][0]["commands"] = tests
    result = project.save().cli("test", "--all", ok=False)
    assert project.lines("calls.txt") == ["meltano.yml", "fine"]
    outcomes = dict(line.split() for line in result.stdout.splitlines()[1:])
    assert outcomes == {"tool:test": "failed", "tool:test_more": "passed"}


def test_the_specifications_spelling_of_transform(project):
    project.cli("elt", *PAIR, "--transform:skip")
    assert len(project.rows("users")) == 3
    assert "no dbt" in project.cli("elt", *PAIR, "--transform:only", ok=False).stderr


def test_a_job_from_the_command_line_to_its_schedule(project):
    project.cli("job", "add", "demo", "--tasks", "[tap-shop target-files tool:one, tool:two]")
    project.cli("schedule", "add", "sync", "--job", "demo", "--interval", "@daily")
    project.cli("schedule", "run", "sync", "--dry-run")
    assert project.lines("calls.txt") == []
    project.cli("run", "demo", *PAIR)
    assert project.lines("calls.txt") == ["first", "second"]
    assert (len(project.tap_calls()), len(project.rows("users"))) == (2, 3)


def test_a_dry_run_shows_the_plan_and_moves_nothing(project):
    project.source(users=1, orders=1, audit=1)
    project.tap["annotations"] = {"dagster": {"shards": 2, "independent_streams": True}}
    project.add_mappings(mask={"users": {"__alias__": "people"}, "audit": None})
    plan = project.cli("--log-format=plain", "run", "--dry-run", "tap-shop", "mask", PAIR[1]).stderr
    assert plan.splitlines() == [
        "Dry run: step 1 would run tap-shop mask target-files, with the state ID "
        "dev:tap-shop-to-target-files.",
        "  tap-shop mask target-files (shard 1 of 2):",
        "    users -> raw.people",
        "    audit -> dropped by a mapping",
        "  tap-shop mask target-files (shard 2 of 2):",
        "    orders -> raw.orders",
    ]
    assert (project.tap_calls(), project.cli("state", "list").stdout) == ([], "")


def test_a_dry_run_passes_where_the_source_is_out_of_reach(project):
    project.write("bin/tap", "#!/bin/sh\necho no route >&2; exit 1")
    assert "streams are not known" in project.cli("run", "--dry-run", *PAIR).stderr


def test_a_dumped_state_can_be_started_from(project):
    project.cli("elt", *PAIR, "--state-id=shop")
    dumped = project.cli("elt", *PAIR, "--state-id=shop", "--dump=state").stdout
    project.write("extract/state.json", dumped)
    project.source(users=4, orders=5)
    project.cli("elt", *PAIR, "--state", "extract/state.json")
    assert [row["id"] for row in project.rows("users")] == [1, 2, 3, 4]


def test_a_cached_catalog_is_used_only_on_request(project):
    def streams(*options):
        listing = json.loads(project.cli("select", "tap-shop", "--json", *options).stdout)
        return {entry["stream"] for entry in listing["streams"]}

    assert streams() == {"users", "orders"}
    project.source(users=1)
    assert streams() == {"users"}
    project.tap["use_cached_catalog"] = True
    project.save()
    assert streams() == {"users"}
    project.source(orders=1)
    assert streams() == {"users"}
    assert streams("--refresh-catalog") == {"orders"}


@pytest.fixture
def masked(project):
    project.document["jobs"] = [{"name": "sync", "tasks": ["tap-shop mask target-files"]}]
    pair = {"extractor": "tap-shop", "loader": "target-files"}
    project.document["schedules"] = [{"name": "nightly", "interval": "@daily", **pair}]
    return project.add_mappings(mask={"users": {"email": None}}, other={"orders": {"email": None}})


@pytest.mark.parametrize(
    "command",
    [
        ("run", *PAIR),
        ("el", *PAIR, "--select", "users", "--full-refresh"),
        ("elt", *PAIR),
        ("schedule", "run", "nightly"),
    ],
    ids=lambda command: command[0],
)
def test_a_pair_keeps_the_mappings_that_it_always_has_unless_asked(masked, command):
    assert "Applying mask" in masked.cli(*command).stderr
    masked.cli(*command, "--full-refresh", "--skip-mappings")
    assert ["email" in row for row in masked.rows("users")] == [False] * 3 + [True] * 3


def test_a_resync_drops_no_mapping_that_was_only_named_by_hand(project):
    project.add_mappings(mask={"users": {"email": None}})
    project.cli("run", PAIR[0], "mask", PAIR[1])
    for command in (("resync", *PAIR, "users"), ("verify", *PAIR, "--repair")):
        assert "[unsettled-mappings]" in project.cli(*command, ok=False).stderr
    project.cli("resync", *PAIR, "users", "--mapping=mask")
    assert not any("email" in row for row in project.rows("users"))

    project.cli("run", *PAIR)
    project.cli("resync", *PAIR, "users")


def test_mappings_that_are_missing_or_in_doubt_are_refused(masked):
    assert "'mask'" in masked.cli("run", "tap-shop", "other", PAIR[1], ok=False).stderr
    masked.document["jobs"].append({"name": "second", "tasks": ["tap-shop other target-files"]})
    assert "--skip-mappings" in masked.save().cli("run", *PAIR, ok=False).stderr
    assert "--mapping" in masked.cli("resync", *PAIR, "users", ok=False).stderr
    assert masked.tap_calls() == []
    masked.cli("run", "second")
