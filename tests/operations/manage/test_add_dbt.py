import json

import duckdb
import pytest
import yaml
from jinja2.nativetypes import NativeEnvironment

from tests.support.hub import real_entries
from tests.support.project import Project

pytestmark = pytest.mark.slow

PINS = "dbt-core<1.12 dbt-duckdb==1.11.1 duckdb==1.2.2 meltano-dbt-ext==0.5.0"


def publish(hub, plugin_type, name, **changes):
    """The real definition, but not the bundle that it requires."""
    [entry] = [
        each
        for each in real_entries()
        if (each["type"], each["definition"]["name"]) == (plugin_type, name)
    ]
    hub.publish({**entry, "definition": {**entry["definition"], **changes}})


def answer(path, table):
    with duckdb.connect(path) as database:
        return database.sql(f"select * from {table}").fetchall()


@pytest.mark.long
def test_each_kind_of_dbt_runs_as_it_was_added(project, hub):
    added_dbt_runs(project, hub, "utilities", pip_url=PINS)
    sources_are_checked(project, hub)

    # The transformers get the dbt that is there, since a new one takes long to start.
    executable = project.root / ".meltano/utilities/dbt-duckdb/venv/bin/dbt"
    installed = {"pip_url": "", "executable": str(executable)}
    added_dbt_runs(Project(project.root.with_name("second")), hub, "transformers", **installed)
    plain_dbt_connects_as_its_loader(Project(project.root.with_name("third")), hub, **installed)


def added_dbt_runs(project, hub, plugin_type, **definition):
    publish(hub, plugin_type, "dbt-duckdb", **definition)
    project.cli("init", ".", "--force")
    project.cli("add", plugin_type, "dbt-duckdb")
    project.write("transform/models/answer.sql", "select 42")
    project.cli("run", "dbt-duckdb:run")
    assert answer(project.root / "output/warehouse.duckdb", "main.answer") == [(42,)]


def sources_are_checked(project, hub):
    sources = "version: 2\nsources:\n- name: raw\n  tables:\n  - name: users\n  - name: userz\n"
    project.write("transform/models/sources.yml", sources)
    hub.add("loaders", "target-disk", executable="bin/target", target_schema="raw")
    project.cli("add", "tap-crm", "target-disk")
    assert "has not been prepared" in project.cli("check").stdout
    project.cli("prepare")
    lines = project.cli("check").stdout.splitlines()
    assert lines[0].startswith("transform/models/sources.yml:6: warning: The dbt source raw.userz")
    assert lines[-1] == "0 errors, 1 warning."
    project.write("transform/models/sources.yml", sources.replace("userz", "orders"))
    assert "has changed since it was prepared" in project.cli("check", "--strict").stdout


def plain_dbt_connects_as_its_loader(project, hub, **definition):
    publish(hub, "transformers", "dbt", **definition)
    project.target["config"]["filepath"] = "shop.duckdb"
    project.target["namespace"] = "target_duckdb"
    project.save().cli("add", "transformer", "dbt")
    project.write("transform/models/answer.sql", "select 42")
    project.cli("elt", "tap-shop", "target-files", "--transform=run")
    assert answer(project.root / "shop.duckdb", "analytics.answer") == [(42,)]


def test_outdated_pins_are_lifted_unless_a_python_is_chosen(project, hub):
    publish(hub, "transformers", "dbt-postgres")
    project.cli("add", "dbt-postgres", "--no-install", "--python", "python3.10")
    assert "flags:" not in project.lines("transform/dbt_project.yml")
    publish(hub, "transformers", "dbt-snowflake")
    project.cli("add", "dbt-snowflake", "--no-install")
    assert [entry.get("pip_url") for entry in project.entries("transformers").values()] == [
        "dbt-core~=1.3.0 dbt-postgres~=1.3.0",
        "dbt-core<1.12 dbt-snowflake",
    ]


@pytest.mark.parametrize(
    ("adapter", "key", "given", "expected"),
    [
        ("bigquery", "keyfile", "key.json", "/shop/key.json"),
        ("snowflake", "private_key_path", "", None),
        ("athena", "lf_tags_database", '{"team": "data"}', {"team": "data"}),
    ],
)
def test_a_setting_reaches_the_profile(project, hub, adapter, key, given, expected):
    publish(hub, "utilities", f"dbt-{adapter}")
    project.cli("add", f"dbt-{adapter}", "--no-install")
    profiles = project.root / f"transform/profiles/{adapter}/profiles.yml"
    template = yaml.safe_load(profiles.read_text())["meltano"]["outputs"][adapter][key]
    env = {"MELTANO_PROJECT_ROOT": "/shop", f"DBT_{adapter}_{key}".upper(): given}
    value = NativeEnvironment().from_string(template).render(env_var=env.get, fromjson=json.loads)
    assert value == expected


def test_a_dbt_project_that_is_there_gains_only_a_profile(project, hub):
    publish(hub, "utilities", "dbt-postgres")
    project.write("transform/dbt_project.yml", "name: shop\nprofile: ours\n")
    project.cli("add", "dbt-postgres", "--no-install")
    assert project.entries("utilities")["dbt-postgres"]["pip_url"].startswith("dbt-core<1.12 ")
    profiles = project.root / "transform/profiles/postgres/profiles.yml"
    assert {path.name for path in project.files() if "transform" in path.parts} == {
        "dbt_project.yml",
        profiles.name,
    }
    assert list(yaml.safe_load(profiles.read_text())) == ["ours"]
    profiles.write_text("mine")
    project.cli("add", "dbt-postgres", "--no-install")
    assert profiles.read_text() == "mine"
