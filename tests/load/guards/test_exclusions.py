"""An exclusion of `select` that misses does not load what it was to keep out."""

import json
import shlex
import sys

import pytest

from tests.support.environment import SUPPORT
from tests.support.masks import list_as_asked
from tests.support.unruly import MAPPED, PAIR


def source(project, personal="email_address"):
    users = {"rows": 1, "columns": {"id": "integer", personal: "string", "ssn_seen_at": "string"}}
    project.source({"public-users": users, "public-orders_2024": 1})


def selecting(project, *exclusions):
    project.tap["select"] = ["*.*", *exclusions]
    return project.save()


def meant(project, *exclusions):
    project.tap["annotations"] = {"dagster": {"unmatched": list(exclusions)}}
    return selecting(project, *exclusions)


@pytest.mark.parametrize(
    ("exclusion", "code", "holds_orders"),
    [
        ("!public-users.email", "unmatched", False),
        ("!*.emailAdress", "unmatched", True),
        ("!*.EMAIL*", "unmatched", True),
        ("!public-usres.email_address", "unmatched", False),
        ("!email_address", "unmatched", False),
        ("!public.users.email_address", "unmatched", True),
        ("!users.email_address", "misspelt-name", False),
        ("!*.emailAddress", "misspelt-name", False),
        ("!users.*", "misspelt-name", False),
    ],
)
def test_a_slip_holds_back_the_streams_that_it_may_be_for(project, exclusion, code, holds_orders):
    source(project)
    stderr = selecting(project, exclusion).cli(*PAIR, ok=False).stderr
    assert f"[{code}]" in stderr
    assert f"'{exclusion}'" in stderr
    assert "meltano.yml:" in stderr
    assert not project.rows("public-users")
    assert bool(project.rows("public-orders_2024")) != holds_orders


def test_exclusions_of_streams_that_this_source_lacks_only_warn(project):
    source(project)
    sound = ["!public-orders_2023.*", "!crm-users.*", "!public-users_*.*", "!public-usres.*"]
    stderr = selecting(project, *sound).cli(*PAIR).stderr
    assert stderr.count("matches nothing") == len(sound)


@pytest.mark.parametrize("capabilities", [["discover", "catalog"], []])
def test_exclusions_of_columns_that_this_source_lacks_are_listed_once(project, capabilities):
    source(project)
    project.tap["capabilities"] = capabilities
    stderr = selecting(project, "!*.ssn", "!*.secret_*").cli(*PAIR, ok=False).stderr
    list_as_asked(project.tap, stderr)
    assert "matches no" not in project.save().cli(*PAIR).stderr


def test_an_allow_list_needs_nothing_listed(project):
    source(project)
    project.tap["select"] = ["public-orders_2024.email", "!*.ssn"]
    project.save().cli(*PAIR)
    project.add_mappings(mask={"*": {"id": "id", "__else__": None}})
    selecting(project, "!*.ssn").cli(*MAPPED)


@pytest.mark.parametrize("capabilities", [["discover", "catalog"], []])
@pytest.mark.parametrize("exclusion", ["!public-users.id", "!*.id", "!*.i?"])
def test_an_excluded_key_holds_its_stream_back(project, exclusion, capabilities):
    source(project)
    project.tap["capabilities"] = capabilities
    assert "[excluded-key]" in selecting(project, exclusion).cli(*PAIR, ok=False).stderr
    assert not project.rows("public-users")


def test_an_excluded_replication_key_holds_back_only_its_stream(project):
    source(project)
    project.tap["metadata"] = {"public-users": {"replication-key": "ssn_seen_at"}}
    assert "public-users: ssn_seen_at" in selecting(project, "!*.ssn*").cli(*PAIR, ok=False).stderr
    assert not project.rows("public-users")
    assert project.rows("public-orders_2024")


def test_a_slip_in_a_stream_that_is_not_loaded_only_warns(project):
    source(project)
    selecting(project, "!public-users.*", "!public-users.email").cli(*PAIR)


def test_an_excluded_column_that_the_source_renames_stops_the_run(project):
    source(project)
    selecting(project, "!public-users.email_address").cli(*PAIR)
    project.source({"public-users": {"rows": 1, "columns": {"id": "integer"}}})
    project.cli(*PAIR)
    source(project, "contact")
    assert "'public-users.contact' is new" in project.cli(*PAIR, ok=False).stderr
    selecting(project, "!public-users.contact").cli(*PAIR)


@pytest.mark.parametrize("capabilities", [["discover", "catalog"], ["discover"], []])
def test_a_column_that_the_tap_sends_all_the_same_is_taken_out(project, capabilities):
    source(project)
    project.tap["capabilities"] = capabilities
    selecting(project, "!*.email_*").cli(*PAIR)
    [row] = project.rows("public-users")
    assert row.keys() == {"id", "ssn_seen_at"}
    assert project.rows("public-orders_2024")[0].keys() == {"id", "email"}


def test_a_column_that_metadata_selects_again_is_loaded(project):
    source(project)
    project.tap["metadata"] = {"public-users": {"email_address": {"selected": True}}}
    selecting(project, "!*.email*").cli(*PAIR)
    assert "email_address" in project.rows("public-users")[0]
    assert "email" not in project.rows("public-orders_2024")[0]


def test_an_excluded_stream_of_a_tap_without_a_catalog_is_not_loaded(project):
    source(project)
    project.tap["capabilities"] = []
    stderr = selecting(project, "!public-users.*").cli(*PAIR, ok=False).stderr
    assert "`public-users: __NULL__` in a mapping" in stderr
    assert not project.rows("public-users")
    project.add_mappings(mask={"public-users": None}).cli(*MAPPED)
    assert project.rows("public-orders_2024")


def nested(project):
    """A tap that ignores its catalog's choice of columns, and sends JSON."""
    tap = shlex.join([sys.executable, str(SUPPORT / "shop_tap.py")])
    project.write("bin/tap", f'#!/bin/sh\nexec {tap} "$@"\n')
    phone = {"type": "object", "properties": {"number": {}, "kind": {}}}
    columns = {"id": {}, "phones": {"type": "array", "items": phone}}
    columns |= {"extra": {"type": "object"}, "raw": {"type": "object"}}
    row = {"id": 1, "phones": [{"number": "1", "kind": "a"}], "extra": {"dob": 1, "k": 2}}
    project.source(users={"columns": columns, "rows": [row | {"raw": {"a": 1}}]})


def test_an_exclusion_reaches_into_lists_and_json_columns(project):
    nested(project)
    selecting(project, "!users.phones.number", "!*.extra.dob", "!users.raw.*")
    assert "matches nothing" not in project.cli(*PAIR).stderr
    assert project.rows("users") == [{"id": 1, "phones": [{"kind": "a"}], "extra": {"k": 2}}]

    project.tap["config"] |= {"flattening_enabled": True, "flattening_max_depth": 1}
    assert "flattens its records" in project.save().cli(*PAIR, ok=False).stderr
    stderr = selecting(project, "!users.extra.d*").cli(*PAIR, ok=False).stderr
    assert "'!users.extra.d*' matches no column" in stderr


def sending(project, *records, listed=("id",), stream="users"):
    """A tap whose catalog has `users` with these columns, and whose schema has only `id`."""
    catalog = {"tap_stream_id": "users", "schema": {"properties": {name: {} for name in listed}}}
    schema = {"type": "SCHEMA", "stream": stream, "schema": {"properties": {"id": {}}}}
    lines = [json.dumps(schema | {"key_properties": ["id"]}), *records]
    project.write("catalog.json", json.dumps({"streams": [catalog]}))
    project.write("sent.jsonl", "".join(f"{line}\n" for line in lines))
    script = 'case "$*" in *--discover*) cat catalog.json;; *) cat sent.jsonl;; esac'
    project.write("bin/tap", f"#!/bin/sh\n{script}\n")


@pytest.mark.parametrize(
    ("listed", "stream"), [(["id"], "users"), (["id", "ssn"], "users"), (["id"], "guests")]
)
def test_a_column_that_no_schema_announces_is_taken_out(project, listed, stream):
    row = {"id": 1, "ssn": "1", "api_token": "t", "more": {"dob": 1, "ssn": 2, "a_token": 3}}
    usual = {"type": "RECORD", "stream": stream, "record": row}
    reordered = {"record": row | {"id": 2}, "stream": stream, "type": "RECORD"}
    sending(project, json.dumps(usual), json.dumps(reordered), listed=listed, stream=stream)
    meant(project, "!*.ssn", "!*.*_token", "!*.more.dob").cli(*PAIR)
    more = {"ssn": 2, "a_token": 3}
    assert project.rows(stream) == [{"id": 1, "more": more}, {"id": 2, "more": more}]


@pytest.mark.parametrize("exclusion", ["!users.ssn", "!users.more.ssn", "!users.[s]*"])
def test_a_record_with_no_excluded_column_passes_as_the_bytes_that_it_was(project, exclusion):
    line = '{"type": "RECORD", "stream": "users", "record": {"id": 1.50,  "a": NaN, "b": "ssn"}}'
    sending(project, line, "")
    project.write("bin/target", "#!/bin/sh\ncat > received.jsonl\n")
    meant(project, exclusion).cli(*PAIR)
    assert project.lines("received.jsonl")[1] == line


def test_a_batch_file_may_hold_a_column_that_its_schema_lacks(project):
    catalog = {"tap_stream_id": "users", "schema": {"properties": {"id": {}, "email": {}}}}
    schema = {"type": "SCHEMA", "stream": "users", "schema": {"properties": {"id": {}}}}
    batch = {"type": "BATCH", "stream": "users", "manifest": []}
    project.write("sent.jsonl", f"{json.dumps(schema)}\n{json.dumps(batch)}\n")
    script = 'case "$*" in *--discover*) cat catalog.json;; *) cat sent.jsonl;; esac'
    project.write("bin/tap", f"#!/bin/sh\n{script}\n")
    selecting(project, "!users.email").write("catalog.json", json.dumps({"streams": [catalog]}))
    assert "as batch files" in project.cli(*PAIR, ok=False).stderr
    project.write("catalog.json", json.dumps({"streams": [catalog | {"table_name": "users"}]}))
    project.cli(*PAIR)


def test_a_rule_that_reads_an_excluded_column_is_named(project):
    source(project)
    project.add_mappings(mask={"public-users": {"digest": "md5(email_address)"}})
    stderr = selecting(project, "!*.email_address").cli(*MAPPED, ok=False).stderr
    assert "the rule for 'digest' in `stream_maps` reads it" in stderr


def test_a_renamed_column_that_is_blocked_as_new_stops_nothing(project):
    source(project, "email")
    project.tap["annotations"] = {"dagster": {"new_columns": "block"}}
    selecting(project, "!public-users.email").cli(*PAIR)
    source(project)
    assert "`email_address` is new, and is left out" in project.cli(*PAIR).stderr
