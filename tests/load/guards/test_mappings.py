"""A slip in a mapping stops the run before any personal data moves."""

import pytest

from tests.support.unruly import MAPPED, rewrite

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
def test_a_slip_stops_the_run_before_the_tap_starts(project, stream_maps, message):
    stderr = project.add_mappings(mask=stream_maps).cli(*MAPPED, ok=False).stderr
    assert message in stderr
    assert "meltano.yml:" in stderr
    assert not project.tap_calls()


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


def test_another_unmatched_key_is_a_warning(project):
    stderr = project.add_mappings(mask={"us*": HIDE, "invoices": HIDE}).cli(*MAPPED).stderr
    assert "the key 'invoices' of the mapping 'mask' matches no stream" in stderr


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
    if "--discover" in sys.argv:
        emit({"streams": [{"tap_stream_id": "public-users", "stream": "users", "schema": {}}]})
    else:
        record(1, "public-users", email="a@example.com")
    """
    rewrite(project, "tap", body, discovers=False)
    project.add_mappings(mask={key: HIDE}).cli(*MAPPED, ok=is_sound)
    assert project.rows("public-users") == ([{"id": 1}] if is_sound else [])
