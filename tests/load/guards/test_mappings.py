"""A slip in a mapping stops the run before any personal data moves."""

import pytest

from tests.support.masks import list_as_asked
from tests.support.unruly import MAPPED, PAIR, rewrite

HIDE = {"email": None}


@pytest.mark.parametrize(
    ("stream_maps", "message"),
    [
        ({"people": HIDE}, "the key 'people' of the mapping 'mask' matches no stream"),
        ({"orders": {}, "usres": HIDE}, "Did you mean 'users'?"),
        ({"users": {"emial": None}}, "Did you mean 'email'?"),
        ({"users": HIDE, "*": {}}, "the later key '*' replaces it"),
    ],
)
def test_a_slip_is_refused_with_its_place(project, stream_maps, message):
    stderr = project.add_mappings(mask=stream_maps).cli(*MAPPED, ok=False).stderr
    assert message in stderr
    assert "meltano.yml:" in stderr
    assert not project.rows("users")


def test_the_other_streams_load_while_one_is_held_back(project):
    project.tap["annotations"] = {"dagster": {"independent_streams": True}}
    project.add_mappings(mask={"users": {"mail": None}, "orders": HIDE})
    assert "[unmatched]" in project.cli(*MAPPED, ok=False).stderr
    assert (project.rows("users"), project.rows("orders")[0]) == ([], {"id": 1})

    project.add_mappings(mask={"users": HIDE, "orders": HIDE}).cli(*MAPPED)
    assert (len(project.rows("users")), len(project.rows("orders"))) == (3, 5)


def test_a_held_stream_stops_a_tap_that_sends_it_unasked(project):
    rewrite(project, "tap", 'record(1, "users", email="a@example.com")')
    project.add_mappings(mask={"users": {"mail": None}, "orders": HIDE}).cli(*MAPPED, ok=False)
    assert not project.rows("users")


@pytest.mark.parametrize("place", ["mapping", "loader"])
def test_a_variable_that_is_not_set_stops_the_run(project, place):
    project.add_mappings(mask={"users": HIDE})
    [mapping] = project.document["plugins"]["mappers"][0]["mappings"]
    config = (mapping if place == "mapping" else project.target)["config"]
    config["stream_map_config"] = {"seed": "$SEED"}
    assert "$SEED, which is not set" in project.save().cli(*MAPPED, ok=False).stderr
    assert not project.tap_calls()
    project.write(".env", "SEED=${FROM_THE_VAULT}")
    assert "$SEED, which is empty" in project.cli(*MAPPED, ok=False).stderr
    config["stream_map_config"]["suffix"] = "$SUFFIX"
    project.save().write(".env", "SEED=s3cret\nSUFFIX=")
    project.cli(*MAPPED)


@pytest.mark.parametrize("place", ["mapper", "extractor"])
def test_one_line_lists_all_that_is_meant(project, place):
    project.add_mappings(mask={"us*": HIDE, "invoices": HIDE}, label={"*": {"tenant": "'acme'"}})
    words = ("run", "tap-shop", "mask", "label", "target-files")
    stderr = project.cli(*words, ok=False).stderr
    assert 'unmatched: ["invoices", "*.tenant"]' in stderr
    [mapper] = project.document["plugins"]["mappers"]
    list_as_asked(mapper if place == "mapper" else project.tap, stderr)
    assert "warning" not in project.save().cli(*words).stderr


def test_a_field_that_is_absent_for_a_day_stops_nothing(project):
    def alerts(**columns):
        project.source(alerts={"rows": 1, "columns": {"id": "integer", **columns}})

    alerts(ack_by="string")
    project.add_mappings(mask={"alerts": {"ack_by": None}}).cli(*MAPPED)
    alerts()
    project.cli(*MAPPED)
    project.cli("accept", *MAPPED[1:])
    project.cli(*MAPPED)
    project.save(jobs=[{"name": "daily", "tasks": [" ".join(MAPPED[1:])]}]).cli("check")

    alerts(acknowledger="string")
    stderr = project.cli(*MAPPED, ok=False).stderr
    assert "Did you mean 'acknowledger'?" in stderr
    assert "Did you mean 'acknowledger'?" in project.cli("check", ok=False).stdout
    list_as_asked(project.tap, stderr)
    project.save().cli(*MAPPED)


def test_nothing_but_an_edit_lets_a_renamed_column_through(project):
    project.add_mappings(mask={"users": HIDE}).cli(*MAPPED)
    project.source(users={"rows": 4, "columns": {"id": "integer", "contact": "string"}}, orders=6)
    project.cli(*MAPPED, ok=False)
    assert len(project.rows("orders")) == 6
    project.cli("accept", *MAPPED[1:], ok=False)
    project.cli("accept", *PAIR[1:])
    for options in ([], ["--state-id-suffix", "b"], ["--state-id-suffix", "b"]):
        assert "Did you mean 'contact'?" in project.cli(*MAPPED, *options, ok=False).stderr
    assert len(project.rows("users")) == 3


def test_an_alias_added_to_an_earlier_mapping_is_not_taken_for_an_absence(project):
    words = ("run", "tap-shop", "rename", "mask", "target-files")
    mask = {"users": HIDE, "orders": HIDE}
    project.add_mappings(rename={}, mask=mask).cli(*words)
    project.source(users=4, orders=6)
    project.add_mappings(rename={"users": {"__alias__": "people"}}, mask=mask)
    assert "the key 'users' of the mapping 'mask'" in project.cli(*words, ok=False).stderr
    assert (project.rows("people"), len(project.rows("orders"))) == ([], 6)


def test_a_mapper_of_another_kind_is_said_to_be_unchecked(project):
    project.add_mappings(mask={})
    project.document["plugins"]["mappers"][0]["mappings"][0]["config"] = {"hide": ["email"]}
    project.save(jobs=[{"name": "daily", "tasks": [" ".join(MAPPED[1:])]}])
    assert "the mapping 'mask' is unchecked" in project.cli(*MAPPED).stderr
    assert "the mapping 'mask' is unchecked" in project.cli("check").stdout


@pytest.mark.parametrize("select", [["orders.*"], ["*.*", "!users.email"]])
def test_keys_are_compared_with_what_is_not_selected_too(project, select):
    columns = {"id": "integer", "email": "string", "emails": "integer"}
    project.source(users={"rows": 1, "columns": columns}, orders=1)
    body = """
    from standins import schema_of
    streams = json.loads(Path("source.json").read_text())
    described = [{"breadcrumb": ["properties", "email"], "metadata": {"inclusion": "available"}}]
    if "--discover" in sys.argv:
        entries = [{"stream": name, "schema": schema_of(s)} for name, s in streams.items()]
        emit({"streams": [{**entry, "metadata": described} for entry in entries]})
    """
    rewrite(project, "tap", body, discovers=False)
    project.tap["select"] = select
    assert "warning" not in project.add_mappings(mask={"users": HIDE}).cli(*MAPPED).stderr


def test_a_later_mapping_is_compared_with_the_aliases_of_an_earlier_one(project):
    project.add_mappings(rename={"users": {"__alias__": "people"}}, mask={"people": HIDE})
    project.cli("run", "tap-shop", "rename", "mask", "target-files")
    assert project.rows("people")[0] == {"id": 1}
    project.cli("run", "tap-shop", "mask", "rename", "target-files", ok=False)


def test_without_a_catalog_a_near_miss_stops_the_run_at_that_stream(project):
    project.tap["capabilities"] = ["state"]
    project.add_mappings(mask={"users": HIDE, "order": HIDE})
    assert "Did you mean 'orders'?" in project.cli(*MAPPED, ok=False).stderr
    assert not project.rows("orders")


@pytest.mark.parametrize(("key", "is_sound"), [("public-users", True), ("users", False)])
def test_a_key_must_match_the_name_that_the_tap_really_sends(project, key, is_sound):
    body = """
    SCHEMA = {"properties": {"id": {}, "email": {}}}
    if "--discover" in sys.argv:
        emit({"streams": [{"tap_stream_id": "public-users", "stream": "users", "schema": SCHEMA}]})
    else:
        record(1, "public-users", email="a@example.com")
    """
    rewrite(project, "tap", body, discovers=False)
    project.add_mappings(mask={key: HIDE}).cli(*MAPPED, ok=is_sound)
    assert project.rows("public-users") == ([{"id": 1}] if is_sound else [])
