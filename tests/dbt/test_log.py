import json

from meltano_dagster.dbt.log import LogReader
from meltano_dagster.masking.masker import Masker
from meltano_dagster.runtime.events import masked


def logged(name, node, node_status, message="a line", **data):
    about = {"node_info": {"unique_id": node, "node_status": node_status}, **data}
    return json.dumps({"info": {"name": name, "msg": message}, "data": about})


def read(lines, results=None, path=None):
    """Return the text, and the nodes that were reported while dbt ran and after it."""
    events, masker = [], Masker(["hunter2"])
    reader = LogReader(lambda event: events.append(masked(event, masker)))
    text = masker.mask(reader.read("\n".join(lines).encode()))
    live = len(events)
    if results is not None:
        path.write_text(json.dumps({"metadata": {}, "results": results}))
    reader.finish(path)
    nodes = [(event.unique_id, event.status, event.message) for event in events]
    return text, nodes[:live], nodes[live:]


def test_successes_are_reported_at_once_and_failures_when_dbt_has_said_why(tmp_path):
    lines = [
        logged("LogModelResult", "model.a.hunter2", "success", "\x1b[32mOK\x1b[0m hunter2"),
        logged("LogTestResult", "test.a.one", "fail"),
        logged("LogModelResult", "model.a.batches", "None", status="PARTIAL SUCCESS (2/3)"),
    ]
    results = [
        {"unique_id": "model.a.hunter2", "status": "success"},
        {"unique_id": "test.a.one", "status": "fail", "message": "Got hunter2"},
        {"unique_id": "model.a.later", "status": "skipped"},
    ]
    text, live, late = read(lines, results, tmp_path / "run_results.json")

    assert text == "OK *****\na line\na line\n"
    assert live == [("model.a.hunter2", "success", "OK *****")]
    assert late == [
        ("test.a.one", "fail", "Got *****"),
        ("model.a.batches", "partial success", "a line"),
    ]


def test_a_failure_is_reported_though_dbt_was_cut_short(tmp_path):
    _, _, late = read([logged("LogSeedResult", "seed.a.b", "error")], path=tmp_path / "none.json")
    assert late == [("seed.a.b", "error", "a line")]


def test_a_freshness_status_with_a_capital_keeps_its_threshold(tmp_path):
    result = {
        "unique_id": "source.a.raw.users",
        "status": "Warn",
        "criteria": {"warn_after": {"count": 1, "period": "hour"}},
        "max_loaded_at": "2024-01-01T00:00:00Z",
        "max_loaded_at_time_ago_in_s": 7200,
    }
    [(_, status, message)] = read([], [result], tmp_path / "sources.json")[2]
    assert (status, message) == (
        "warn",
        "The newest row is 2 hours old, and `warn_after` is 1 hour.",
    )


def test_a_retried_compilation_builds_nothing(tmp_path):
    run = {"args": {"which": "compile"}, "metadata": {}}
    run["results"] = [{"unique_id": "model.a.b", "status": "success"}]
    (tmp_path / "run_results.json").write_text(json.dumps(run))
    assert read([], path=tmp_path / "run_results.json")[2] == []


def test_of_many_failures_the_first_are_named_and_no_warning():
    reader = LogReader(lambda _: None)
    lines = [logged("LogTestResult", "test.a.mild", "warn")]
    lines += [logged("LogTestResult", f"test.a.n{n}", "fail", "Got 1") for n in range(12)]
    reader.read("\n".join(lines).encode())
    reader.finish(None)

    assert reader.faults().startswith("test.a.n0:\n    Got 1\n")
    assert reader.faults().endswith("test.a.n9:\n    Got 1\nAnd 2 more.")


def test_other_lines_and_those_of_an_old_dbt_are_text():
    old = json.dumps({"log_version": 2, "code": "Q012", "msg": "1 of 1 OK", "data": {}})
    assert read([old, "plain hunter2", "[1]", '{"info": 1}']) == (
        '1 of 1 OK\nplain *****\n[1]\n{"info": 1}\n',
        [],
        [],
    )


def test_a_model_whose_batch_failed_says_why(tmp_path):
    lines = [logged("GenericExceptionOnRun", "model.a.days", "executing", "No such column")]
    result = {"unique_id": "model.a.days", "status": "partial success"}
    results = [{**result, "message": "PARTIAL SUCCESS (1/2)"}]
    [(_, _, message)] = read(lines, results, tmp_path / "run_results.json")[2]
    assert message == "PARTIAL SUCCESS (1/2)\nNo such column"
