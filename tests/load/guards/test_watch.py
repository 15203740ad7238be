"""What only a tap's messages show: batch files, ignored maps, and streams with no catalog."""

import json

import pytest

from tests.support.masks import list_as_asked
from tests.support.personal_data import EMAIL, loaded, set_source, stream, users
from tests.support.unruly import MAPPED, PAIR, rewrite

HIDE = {"email_address": None}


def send_batches(project):
    source = json.loads((project.root / "source.json").read_text())
    for name, messages in source["messages"].items():
        messages[1] = {"type": "BATCH", "stream": name, "manifest": ["rows.gz"]}
    project.write("source.json", json.dumps(source))
    project.write("bin/target", "#!/bin/sh\ncat > received\n")


@pytest.mark.parametrize(
    ("stream_maps", "is_safe"),
    [
        ({"users": HIDE}, False),
        ({"users": None}, False),
        ({"us*": {"__filter__": "id > 1"}}, False),
        ({"users": {"__alias__": "people"}}, True),
    ],
)
def test_batch_files_are_refused_if_the_loaders_maps_would_change_rows(
    project, stream_maps, is_safe
):
    set_source(project, users=users())
    send_batches(project)
    project.target["config"]["stream_maps"] = stream_maps
    stderr = project.save().cli(*PAIR, ok=is_safe).stderr
    assert ("as batch files" in stderr) != is_safe
    assert any("BATCH" in line for line in project.lines("received")) == is_safe


def test_batch_files_are_refused_if_they_hold_a_blocked_column(project):
    set_source(project, users=users(ssn=None))
    project.save(annotations={"dagster": {"new_columns": "block"}}).cli(*PAIR)
    set_source(project, users=users())
    send_batches(project)
    assert "as batch files" in project.cli(*PAIR, ok=False).stderr
    assert not any("BATCH" in line for line in project.lines("received"))


def test_a_blocked_column_is_left_out_of_a_stream_that_is_sent_under_another_name(project):
    set_source(project, {"db-users": ("users", stream())}, **{"db-users": stream()})
    project.save(annotations={"dagster": {"new_columns": "block"}}).cli(*PAIR)
    set_source(project, {"db-users": ("users", users())}, **{"db-users": users()})
    project.cli(*PAIR)
    assert project.rows("users") == [{"id": 1}] * 2


@pytest.mark.parametrize(
    ("setting", "capabilities", "message"),
    [
        ("stream_maps", ["discover", "catalog"], "It seems to ignore them"),
        ("stream_maps", [], "has no catalog to check"),
        ("stream_map", ["discover", "catalog"], "Did you mean `stream_maps`?"),
    ],
)
def test_an_extractors_maps_that_do_nothing_are_refused(project, setting, capabilities, message):
    set_source(project, users=users())
    project.tap["capabilities"] = capabilities
    project.tap["config"][setting] = {"users": HIDE}
    assert message in project.save().cli(*PAIR, ok=False).stderr
    assert loaded(project) == ""


def test_an_extractors_own_key_must_match_the_name_that_it_sends(project):
    set_source(project, {"db-users": ("users", users())}, **{"db-users": users()})
    source = json.loads((project.root / "source.json").read_text())
    source["catalog"][0]["stream"] = "users"
    project.write("source.json", json.dumps(source))
    project.tap["config"]["stream_maps"] = {"db-users": HIDE}
    assert "Did you mean 'users'?" in project.save().cli(*PAIR, ok=False).stderr
    assert loaded(project) == ""


def test_a_rule_for_a_column_that_an_open_schema_lacks_must_be_listed(project):
    set_source(project, users=({"properties": {}}, [], {"id": 1, "phone": "555"}))
    stderr = project.add_mappings(mask={"users": {"phone": None}}).cli(*MAPPED, ok=False).stderr
    assert loaded(project) == ""
    list_as_asked(project.tap, stderr)
    project.save().cli(*MAPPED)
    assert project.rows("users") == [{"id": 1}]


def test_an_extractors_alias_needs_no_catalog(project):
    set_source(project, {"users": ("people", users())}, users=users())
    project.tap["capabilities"] = []
    project.tap["config"]["stream_maps"] = {"users": {"__alias__": "people"}}
    project.save().cli(*PAIR)
    assert project.rows("people")


def test_a_run_of_other_streams_does_not_let_a_rename_through(project):
    project.target["config"]["stream_maps"] = {"user*": HIDE}
    set_source(project, users=users(), user_logs=users())
    project.save().cli(*PAIR)
    filtered = {"TAP_SHOP__SELECT_FILTER": '["user_logs"]'}
    for renamed, message in [
        ({"users": users(email_address=None, contact="a")}, "Did you mean 'contact'?"),
        ({"people": users()}, "'people' is new"),
    ]:
        set_source(project, user_logs=users(), **renamed)
        project.cli(*PAIR, env={"TAP_SHOP__SELECT": '["user_logs.*", "*ers.id"]'})
        project.cli(*PAIR, env=filtered)
        assert message in project.cli(*PAIR, ok=False).stderr


def test_a_catalog_for_one_run_may_lack_a_stream_that_a_key_matches(project):
    project.target["config"]["stream_maps"] = {"users": HIDE, "staff": HIDE}
    set_source(project, users=users(), staff=users())
    project.save().cli(*PAIR)
    given = json.loads((project.root / "given.json").read_text())
    project.write("users.json", json.dumps({"streams": given["streams"][:1]}))
    project.cli("el", *PAIR[1:], "--catalog", "users.json")
    assert (len(project.rows("users")), len(project.rows("staff"))) == (2, 1)


def test_with_no_catalog_what_has_matched_before_stops_only_what_is_new(project):
    project.tap["capabilities"] = []
    project.target["config"]["stream_maps"] = {"users": {"ssn": "'redacted'"}, "staff": HIDE}
    set_source(project, users=users(), staff=users(), orders=stream())
    project.save().cli(*PAIR)
    set_source(project, orders=stream(), users=users(ssn=None))
    project.cli(*PAIR)
    set_source(project, users=users(ssn=None, tax_id="078"))
    assert "the rule 'ssn' under 'users'" in project.cli(*PAIR, ok=False).stderr
    assert len(project.rows("users")) == 2


def test_maps_that_stand_beside_the_config_are_refused(project):
    project.target["stream_maps"] = {"users": {"email": None}}
    assert "Move them under `config`" in project.save().cli(*PAIR, ok=False).stderr


def test_with_no_catalog_a_stream_is_judged_before_any_other_has_come(project):
    body = """
    record(1, "orders")
    state(orders=1)
    wait_for("out/target-files/orders.jsonl")
    record(1, "users", email_address="ann@example.com")
    """
    rewrite(project, "tap", body)
    project.tap["capabilities"] = []
    stderr = project.add_mappings(mask={"users": None}).cli(*MAPPED, ok=False).stderr
    assert "matches no stream so far" in stderr
    assert loaded(project) == ""

    list_as_asked(project.tap, stderr)
    project.save().cli(*MAPPED)
    assert (project.rows("orders"), project.rows("users")) == ([{"id": 1}], [])


def test_with_no_catalog_a_key_whose_stream_never_came_warns(project):
    set_source(project, users=users())
    project.tap["capabilities"] = []
    stderr = project.add_mappings(mask={"users": HIDE, "staff": HIDE}).cli(*MAPPED).stderr
    assert "the key 'staff' of the mapping 'mask' matches no stream" in stderr


@pytest.mark.parametrize("capabilities", [["discover", "catalog", "state"], ["state"]])
def test_a_rename_at_the_source_stops_the_run_even_if_it_is_accepted(project, capabilities):
    project.tap["capabilities"] = capabilities
    stream_maps = {"orders": {"total": None}, "users": HIDE}
    set_source(project, orders=stream(total=5), users=users())
    project.add_mappings(mask=stream_maps).cli(*MAPPED)

    for renamed, message in [
        ({"users": users(email_address=None, contact=EMAIL)}, "Did you mean 'contact'?"),
        ({"people": users()}, "'people' is new"),
    ]:
        set_source(project, **renamed, orders=stream(total=5))
        for options in ([], ["--accept-changes"]):
            assert message in project.cli(*MAPPED, *options, ok=False).stderr
    assert (len(project.rows("users")), project.rows("people")) == (1, [])

    project.add_mappings(mask={"orders": stream_maps["orders"], "people": HIDE}).cli(*MAPPED)
    assert project.rows("people")
    assert EMAIL not in loaded(project)
