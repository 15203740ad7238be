"""What a run says of its streams and its time, and how it notices that nothing moves."""

import json

import pytest

from meltano_dagster.load.plan.shards import balanced
from meltano_dagster.load.transfer import pace
from meltano_dagster.load.transfer.pace import bottleneck
from meltano_dagster.runtime.events import Notice, StreamProgress, Timing
from tests.support.loading import load
from tests.support.unruly import MAPPED, PAIR, assert_nothing_survives, rewrite

SCHEMA = "def schema(name): emit({'type': 'SCHEMA', 'stream': name, 'schema': {}})\n"


def summary(project, *words, ok=True):
    said = project.cli("--log-format=json", *(words or PAIR), ok=ok, timeout=60).stderr
    [found] = [record for record in map(json.loads, said.splitlines()) if "streams" in record]
    return {**found, "streams": {stream["stream"]: stream for stream in found["streams"]}}


def loaded(project, *words):
    streams = summary(project, *words, ok=False)["streams"]
    return [name for name, stream in streams.items() if stream["loaded"]]


def stall_after(project, seconds):
    project.tap["annotations"] = {"dagster": {"stall_seconds": seconds}}
    project.save()


def test_each_stream_has_its_own_seconds_bytes_and_requests(project):
    timer = {"type": "timer", "metric": "http_request_duration", "tags": {"stream": "orders"}}
    body = f"""
schema("users"); record(1); schema("orders"); state(users=1); wait_for("out")
for number in range(3):
    say("INFO METRIC: " + json.dumps({timer!r}) + "\\n")
    time.sleep(0.4)
    record(number, "orders")
"""
    rewrite(project, "tap", SCHEMA + body)
    users, orders = summary(project)["streams"].values()
    line = json.dumps({"type": "RECORD", "stream": "orders", "record": {"id": 1}})
    assert (orders["bytes"], orders["requests"]) == (3 * (len(line) + 1), 3)
    assert (users["bytes"], users["requests"]) == (len(line), None)
    assert orders["seconds"] > max(0.6, users["seconds"])


def test_a_run_says_whom_it_waited_for_and_what_each_plugin_used(project):
    body = """
    held = b"x" * 150_000_000
    while time.process_time() < 0.5: pass
    sys.stdin = iter(sys.stdin.readlines())
    time.sleep(1)
    target(config)
    """
    rewrite(project, "target", body)
    timing = summary(project)["timing"]
    tap, target = timing["usage"]["tap-shop"], timing["usage"]["target-files"]
    assert timing["loader_seconds"] >= 1
    assert target["cpu_seconds"] >= 0.5 > tap["cpu_seconds"] > 0
    assert target["peak_bytes"] > 150e6 > 25e6 > tap["peak_bytes"]


def test_a_stream_of_which_nothing_was_sent_is_named(project):
    project.source(users=1, orders=1, empty=0)
    rewrite(project, "tap", SCHEMA + "schema('users'); record(1); schema('empty')")
    said = project.cli(*PAIR).stderr
    assert "The extractor sent nothing, not even a schema, of: orders.\n" in said
    assert "waiting for the extractor" in said


@pytest.mark.parametrize("words", [PAIR, MAPPED], ids=["direct", "mapped"])
def test_a_stream_that_was_confirmed_before_another_failed_is_loaded(project, words):
    project.source(users=3, orders=5, later=2)
    project.tap["config"]["fail_in"] = "orders"
    project.add_mappings(mask={"users": {"__alias__": "people"}})
    assert loaded(project, *words) == ["users"]


def test_a_stream_is_loaded_if_the_loader_confirmed_it_and_then_failed(project):
    body = "sys.stdin = iter([l for l in sys.stdin if 'orders' not in l]); target(config)"
    rewrite(project, "target", f"{body}; sys.exit(1)")
    assert loaded(project) == ["users"]


@pytest.mark.parametrize(
    "sent",
    [
        "record(1); state(users=1)",
        "record(1); state(users=1); record(2); record(1, 'orders')",
        "record(1); record(1, 'orders'); record(2); state(users=2); record(1, 'third')",
    ],
    ids=["under way", "not confirmed", "taking turns"],
)
def test_a_stream_that_may_be_unfinished_is_not_loaded(project, sent):
    rewrite(project, "tap", f"{sent}; sys.exit(1)")
    assert loaded(project) == []


@pytest.mark.parametrize(("role", "name"), [("tap", "tap-shop"), ("target", "target-files")])
def test_a_run_in_which_nothing_moves_fails(project, role, name):
    rewrite(project, role, f"{role}(config); forever()")
    stall_after(project, 2)
    said = project.cli(*PAIR, ok=False, timeout=60).stderr
    assert f"nothing moved or was logged for 2 s, while it waited for '{name}'" in said
    assert_nothing_survives(project)


@pytest.mark.parametrize(
    ("role", "step"), [("tap", "say('paging\\n')"), ("target", "os.read(0, 1)")]
)
def test_a_plugin_that_only_logs_or_only_reads_has_not_stalled(project, role, step):
    end = "tap(config)" if role == "tap" else "sys.stdin.read()"
    rewrite(project, role, f"for _ in range(20): {step}; time.sleep(0.2)\n{end}")
    stall_after(project, 3)
    project.cli(*PAIR, timeout=60)


def test_progress_reads_as_a_sentence():
    assert str(StreamProgress(1500, 50.0)) == "1,500 rows, 50 a second"
    assert str(StreamProgress(1500, 50.0, 10_500)) == (
        "1,500 of about 10,500 rows, 50 a second, about 3 min left"
    )


def test_shards_are_dealt_by_time_and_children_stay_with_their_parents():
    seconds = {"a": 50, "b": 1, "c": 30, "child": 25, "d": 1}
    dealt = balanced([*seconds, "new"], {"child": "c"}, 2, seconds)
    assert dealt == {"c": 0, "a": 1, "new": 1, "b": 0, "d": 0}
    assert balanced("dcba", {}, 3, {}) == {"a": 0, "b": 1, "c": 2, "d": 0}


@pytest.mark.parametrize(
    ("waits", "facts", "words"),
    [
        ((2, 20), {}, None),
        ((50, 60), {}, None),
        ((90, 10), {"can_copy": True}, ("The tap was the bottleneck, 90%", "`shards`")),
        ((10, 90), {"can_copy": True}, ("The target was the bottleneck, 90%", "`use_copy: true`")),
        ((10, 90), {}, ("The target", "`shards`")),
        ((90, 10), {"stream_seconds": [88, 2]}, ("The tap", "of the time.")),
        ((90, 10), {"shares_a_file": True}, ("The tap", "of the time.")),
        ((90, 10), {"can_shard": False}, ("The tap", "of the time.")),
    ],
)
def test_a_bottleneck_is_named_with_a_lever_only_where_that_helps(waits, facts, words):
    usual = {"stream_seconds": [50, 40], "can_shard": True, "shares_a_file": False}
    line = bottleneck(Timing(0, *waits, {}), "tap", "target", **usual | {"can_copy": False} | facts)
    if words is None:
        assert line is None
    else:
        assert all(word in line for word in words)
        assert ("`" in line) == ("`" in words[1])


def test_a_stream_that_is_sent_under_a_shorter_name_is_one_stream(project):
    project.source({"db-public-users": 1})
    rewrite(project, "tap", "record(1, 'public-users'); state(**{'public-users': 1})")
    [stream] = summary(project)["streams"].values()
    assert (stream["stream"], stream["rows"], stream["silent"]) == ("db-public-users", 1, False)
    assert stream["bookmark"] == {"offset": 1}


def test_a_long_load_names_its_bottleneck(project, monkeypatch):
    monkeypatch.setattr(pace, "LONG_RUN_SECONDS", 1)
    body = """
for name in ("users", "orders"):
    schema(name); time.sleep(1.5); record(1, name)
"""
    rewrite(project, "tap", SCHEMA + body)
    rewrite(project, "target", "sys.stdin.read()")
    said = [event.text for event in load(project, PAIR) if isinstance(event, Notice)]
    [line] = [text for text in said if "bottleneck" in text]
    assert line.startswith("The extractor 'tap-shop' was the bottleneck")
    assert "`shards`" in line


def test_shards_are_dealt_by_the_last_durations(project):
    project.source(a=1, b=1, c=1, d=1)
    project.tap["annotations"] = {"dagster": {"shards": 2, "independent_streams": True}}
    body = """
names = [s["stream"] for s in option("--catalog")["streams"] if s["selected"]]
Path("dealt " + "".join(names)).touch()
for name in names:
    schema(name); time.sleep(2 if name == "a" else 0.1); record(1, name)
"""
    rewrite(project, "tap", SCHEMA + body)
    for expected in (["dealt ac", "dealt bd"], ["dealt a", "dealt bcd"]):
        project.save().cli(*PAIR)
        dealt = sorted(project.root.glob("dealt *"))
        assert [path.name for path in dealt] == expected
        for path in dealt:
            path.unlink()
