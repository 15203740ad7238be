"""An exclusion of `select` that misses does not load what it was to keep out."""

import pytest

from tests.support.unruly import PAIR


def source(project, personal="email_address"):
    users = {"rows": 1, "columns": {"id": "integer", personal: "string", "ssn_seen_at": "string"}}
    project.source({"public-users": users, "public-orders_2024": 1})


def selecting(project, *exclusions):
    project.tap["select"] = ["*.*", *exclusions]
    return project.save()


@pytest.mark.parametrize(
    ("exclusion", "meant"),
    [
        ("!public-users.email", "public-users.email_address"),
        ("!*.emailAdress", "public-users.email_address"),
        ("!*.EMAIL*", "public-users.email_address"),
        ("!users.email_address", "public-users.email_address"),
        ("!public-usres.*", "public-users"),
        ("!users", "public-users"),
    ],
)
def test_a_slip_stops_the_run(project, exclusion, meant):
    source(project)
    stderr = selecting(project, exclusion).cli(*PAIR, ok=False).stderr
    assert f"'{meant}' would be loaded" in stderr
    assert "meltano.yml:" in stderr
    assert not project.tap_calls()


def test_exclusions_for_what_this_source_lacks_only_warn(project):
    source(project)
    sound = ["!*.ssn", "!public-orders_2023.*", "!crm-users.*", "!users.phone", "!*.secret_*"]
    stderr = selecting(project, *sound).cli(*PAIR).stderr
    assert stderr.count("matches nothing") == len(sound)


def test_a_slip_in_a_stream_that_is_not_loaded_only_warns(project):
    source(project)
    selecting(project, "!public-users.*", "!public-users.email").cli(*PAIR)


def test_an_excluded_column_that_the_source_renames_stops_the_run(project):
    source(project)
    selecting(project, "!public-users.email_address").cli(*PAIR)
    source(project, "contact")
    assert "'public-users.contact' would be loaded" in project.cli(*PAIR, ok=False).stderr
    selecting(project, "!public-users.contact").cli(*PAIR)


def test_a_column_that_the_tap_always_sends_is_taken_out_but_not_the_key(project):
    source(project)
    selecting(project, "!*.email_*", "!public-users.id").cli(*PAIR)
    [row] = project.rows("public-users")
    assert row.keys() == {"id", "ssn_seen_at"}
