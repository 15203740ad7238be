"""What a mask could leave in clear beside the rows: in a log, a bookmark or an old column."""

import os
import pty
import re
import subprocess
from contextlib import suppress

import pytest

from meltano_dagster import build_meltano_definitions
from tests.support.commands import run_command
from tests.support.dagster import failure, materialize, materialized
from tests.support.environment import CLI
from tests.support.personal_data import EMAIL, set_source, users
from tests.support.published_mapper import with_published_mapper
from tests.support.unruly import MAPPED, PAIR, elt_log, rewrite

RAISING = {"users": {"ssn": "md5(ssn)", "email_address": "str(int(email_address))"}}
REPORT = "the rule 'email_address' for 'users' of the mapping 'mask' (ValueError)"


@pytest.fixture
def raising(project, published):
    with_published_mapper(project, published)
    set_source(project, users=users())
    project.mapper["mappings"] = [{"name": "mask", "config": {"stream_maps": RAISING}}]
    return project.save(jobs=[{"name": "daily", "tasks": [" ".join(MAPPED[1:])]}])


def stored(project):
    paths = [*project.root.glob(".meltano/logs/**/elt.log"), *project.root.glob(".meltano/*.db*")]
    return b"".join(path.read_bytes() for path in paths).decode(errors="replace")


@pytest.mark.slow
def test_a_value_that_a_rule_raises_on_is_shown_on_a_terminal_only(raising):
    stderr = raising.cli(*MAPPED, ok=False).stderr
    assert REPORT in stderr
    assert REPORT in elt_log(raising)
    assert EMAIL not in stderr

    ours, theirs = pty.openpty()
    with subprocess.Popen([CLI, *MAPPED], cwd=raising.root, stderr=theirs):
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # Linux has no other way to say that the other end has closed.
            while chunk := os.read(ours, 65536):
                shown += chunk
    os.close(ours)
    assert EMAIL in shown.decode()
    assert EMAIL not in stored(raising)


@pytest.mark.slow
def test_nor_does_dagster_get_that_value(raising, capfd):
    raising.inline("prepare")
    result = materialize(build_meltano_definitions(raising.root), ok=False)
    assert REPORT in failure(result)
    assert EMAIL not in repr(result.all_events) + "".join(capfd.readouterr()) + stored(raising)


@pytest.mark.slow
def test_a_mapper_that_refuses_its_config_says_why(raising):
    raising.mapper["mappings"][0]["config"] = {"stream_maps": {"users": {"id": None}}}
    raising.save().cli(*MAPPED, ok=False)
    assert "Removing key property 'id' is not permitted" in elt_log(raising)


@pytest.mark.slow
def test_nor_is_a_value_stored_that_an_extractors_or_a_loaders_own_rule_raises_on(replica):
    replica.source.query(
        f"""create table users (id int primary key, email text);
        insert into users values (1, '{EMAIL}')"""
    )
    [loader] = replica.document["plugins"]["loaders"]
    for plugin in (replica.tap, loader):
        plugin["config"]["stream_maps"] = {"public-users": {"email": "str(int(email))"}}
        stderr = replica.run(ok=False)
        assert "the rule 'email' for 'public-users' of its maps (ValueError)" in stderr
        assert EMAIL not in stderr + stored(replica)
        del plugin["config"]["stream_maps"]

    # An error that no rule raised is shown.
    replica.tap["config"]["stream_maps"] = {"public-users": {"email": "md5(email)"}}
    replica.tap["config"]["stream_options"] = {"public-users": {"custom_where_clauses": ["nope"]}}
    replica.save()
    failed = run_command(["run", *replica.pair], replica.root, dict(os.environ))
    assert 'column "nope" does not exist' in failed.stderr.partition("Error: ")[2]
    assert "not stored" not in failed.stderr


def test_an_extractor_whose_rules_cannot_be_watched_is_treated_as_a_mapper(project):
    rewrite(project, "tap", f"sys.exit('cannot convert {EMAIL}')")
    assert EMAIL in project.cli(*PAIR, ok=False).stderr
    for path in project.root.glob(".meltano/logs/**/elt.log"):
        path.unlink()
    project.tap["config"]["stream_maps"] = {"users": {"email": "int(email)"}}
    stderr = project.save().cli(*PAIR, ok=False).stderr
    assert "it is not stored" in stderr
    assert EMAIL not in stderr + elt_log(project)


def test_what_a_mapper_prints_is_logged_if_it_ends_well_or_had_no_row(project):
    project.add_mappings(mask={"users": {}})
    rewrite(project, "mapper", "say('all is well\\n'); mapper(config)")
    project.cli(*MAPPED)
    assert "all is well" in elt_log(project)

    rewrite(project, "tap", "forever()")
    rewrite(project, "mapper", "sys.exit('no such option')")
    assert "no such option" in project.cli(*MAPPED, ok=False).stderr.partition("Error:")[2]


@pytest.mark.parametrize(
    ("rules", "bookmark", "is_hidden"),
    [
        ({"email": "md5(email)"}, {"replication_key": "email", "value": EMAIL}, True),
        ({"id": "id", "__else__": None}, {"replication_key": "email", "value": EMAIL}, True),
        ({"email": None}, {"last_row": {"email": EMAIL}}, True),
        ({"email": "email"}, {"replication_key": "email", "value": EMAIL}, False),
        ({"id": "id", "__else__": None}, {"page": EMAIL}, False),
    ],
)
def test_a_bookmark_is_not_shown_if_its_column_is_masked(project, rules, bookmark, is_hidden):
    state = {"bookmarks": {"users": bookmark}}
    rewrite(project, "tap", f"record(1); emit({ {'type': 'STATE', 'value': state} })")
    stderr = project.add_mappings(mask={"users": rules}).cli(*MAPPED).stderr
    assert (EMAIL not in stderr) == is_hidden
    assert project.state() == state


@pytest.mark.slow
def test_nor_is_it_in_the_metadata_of_an_asset(project):
    state = {"bookmarks": {"users": {"value": EMAIL}}}
    rewrite(project, "tap", f"record(1); emit({ {'type': 'STATE', 'value': state} })")
    project.tap["metadata"] = {"users": {"replication-key": "email"}}
    project.tap["annotations"] = {"dagster": {"mappings": ["mask"]}}
    project.add_mappings(mask={"users": {"email": "md5(email)"}}).inline("prepare")
    result = materialize(build_meltano_definitions(project.root))
    assert "*****" in repr(materialized(result))
    assert EMAIL not in repr(result.all_events)


def with_a_loaded_email(replica):
    replica.source.query(
        """create table users (id int primary key, name text, email text, fax text);
        insert into users values (1, 'Ann', 'ann@example.com', null)"""
    )
    replica.run()


@pytest.mark.slow
def test_values_from_before_a_mask_are_reported_until_they_are_removed(replica):
    with_a_loaded_email(replica)
    replica.with_mapping({"public-users": {"email": None, "fax": None, "name": "md5(name)"}})
    [statement] = re.findall(r"ALTER TABLE .*", replica.run())
    assert '"email"' in statement
    replica.sql(statement)
    assert "unmasked-leftovers" not in replica.run()


@pytest.mark.slow
@pytest.mark.parametrize("replica", ["duckdb"], indirect=True)
def test_values_from_before_an_exclusion_are_reported_by_a_resync(replica):
    with_a_loaded_email(replica)
    replica.tap["select"] = ["*.*", "!public-users.email"]
    assert "unmasked-leftovers" not in replica.run()
    resync = replica.cli("resync", *replica.pair, "public-users")
    [statement] = re.findall(r"UPDATE .*", resync.stderr)
    replica.sql(statement)
    assert replica.sql("SELECT name, email FROM raw.users") == [("Ann", None)]
