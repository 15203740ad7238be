"""The classic `dbt` transformer, and `transform` plugins."""

import json

import pytest
import yaml

from tests.support.dagster import materialize, materialized, run_job
from tests.support.dbt import DbtProject, asset, node, parents

PROJECT_FILE = "# Ours.\nname: my_meltano_project  # As Meltano names it.\nprofile: shop\n"
ELT = ("elt", "tap-shop", "target-files", "--transform")
SOURCES = """\
sources:
- {name: shop, schema: "{{ env_var('DBT_SOURCE_SCHEMA') }}", tables: [{name: users}]}
"""


def add_transform(project, pip_url, **keys):
    transform = {"name": "tap-shop", "namespace": "tap_shop", "pip_url": pip_url, **keys}
    project.document["plugins"]["transforms"] = [transform]
    project.save()
    return transform


def schedule(name, extractor="tap-shop", transform="run"):
    keys = {"extractor": extractor, "loader": "target-files", "transform": transform}
    return {"name": name, "interval": "@manual", **keys}


def variables(project):
    return json.loads((project.root / "transform/variables.json").read_text())


@pytest.fixture
def shop(tmp_path):
    project = DbtProject(tmp_path / "shop")
    project.add_classic_dbt()
    return project


@pytest.mark.slow
@pytest.mark.long
def test_a_local_package_is_built_by_elt_and_as_assets(tmp_path, real_dbt):
    shop = DbtProject(tmp_path / "shop", real_dbt)
    shop.add_classic_dbt()
    shop.write("transform/dbt_project.yml", PROJECT_FILE)
    shop.write("transform/packages.yml", "# None yet.\npackages: []\n")
    shop.write("transform/models/own.sql", "select count(*) as n from {{ ref('shop_users') }}")
    shop.write("packages/shop/dbt_project.yml", "name: tap_shop\n")
    shop.write("packages/shop/models/sources.yml", SOURCES)
    model = shop.write(
        "packages/shop/models/shop_users.sql",
        "select id, '{{ var('place') }}' as place from {{ source('shop', 'users') }}",
    )
    add_transform(shop, "packages/shop", vars={"place": "NO {{ env_var('DBT_SOURCE_SCHEMA') }}"})
    shop.query("create schema raw; create table raw.users as select 7 as id")

    shop.cli(*ELT, "run")
    assert shop.calls() == ["clean", "deps", "run --models tap_shop tap_shop my_meltano_project"]
    assert len(shop.rows("users")) == 3
    assert shop.query("from analytics.shop_users, analytics.own") == [(7, "NO raw", 1)]
    assert (shop.root / "transform/dbt_project.yml").read_text().startswith(PROJECT_FILE)
    assert shop.lines("transform/packages.yml")[0] == "# None yet."

    defs = shop.define()
    assert shop.subcommands() == ["parse"]
    assert "has changed since" not in shop.cli("check", ok=None).stdout
    assert parents(defs, "shop_users") == {"target-files/tap-shop/users"}
    [reference] = asset(defs, "shop_users").metadata["dagster/code_references"].code_references
    assert reference.file_path == str(model)
    shop.query("drop schema analytics cascade")
    assert set(materialized(materialize(defs, ["shop_users"]))) == {"shop_users"}
    assert shop.query("from analytics.shop_users") == [(7, "NO raw")]


@pytest.mark.slow
@pytest.mark.parametrize(("transform", "rows"), [("run", 3), ("only", 0)])
def test_a_schedule_transforms_with_what_its_pair_implies(shop, transform, rows):
    shop.write_manifest(node("model", "people"))
    add_transform(shop, "https://git.example/shop.git", package_name="shop_models")
    shop.document["schedules"] = [schedule("nightly", transform=transform)]
    defs = shop.define()
    shop.calls()

    assert "people" in materialized(run_job(defs, "nightly"))
    assert shop.calls() == ["clean", "deps", "run --models shop_models tap_shop my_meltano_project"]
    assert len(shop.rows("users")) == rows
    told = variables(shop)
    assert (told["DBT_TARGET"], told["DBT_SOURCE_SCHEMA"]) == ("local", "raw")


def test_assets_are_told_only_what_the_pairs_agree_on(shop):
    shop.write_manifest(node("model", "people"))
    shop.document["plugins"]["extractors"].append(shop.extractor("tap-crm"))
    shop.target["config"]["default_target_schema"] = "$MELTANO_EXTRACT__LOAD_SCHEMA"
    shop.save().cli("prepare")
    assert variables(shop)["DBT_TARGET"] == "local"
    assert "DBT_SOURCE_SCHEMA" not in variables(shop)

    shop.save(schedules=[schedule("one", "tap-crm"), schedule("two", transform="skip")])
    shop.write_manifest(node("model", "leads"))
    shop.cli("prepare")
    assert variables(shop)["DBT_SOURCE_SCHEMA"] == "tap_crm"


def test_elt_prefers_the_classic_transformer(tmp_path):
    shop = DbtProject(tmp_path / "shop")
    shop.add_dbt("dbt-duckdb")
    shop.add_classic_dbt()
    shop.cli(*ELT, "only")
    assert shop.calls()[-1].startswith("run --models")


def test_files_are_rewritten_only_when_a_transform_changes(shop):
    values = {"no": "no", "day": "2024-01-02", "time": "12:30", "zip": "010", "flag": True}
    values |= {"limits": {"most": 3, "kinds": ["a", "b"]}}
    transform = add_transform(shop, "https://git.example/shop.git@1.10", vars=values)
    files = [shop.root / "transform" / name for name in ("packages.yml", "dbt_project.yml")]

    def transformed():
        shop.save().cli(*ELT, "only")
        return [(path.stat().st_ino, path.stat().st_mtime_ns) for path in files]

    assert transformed() == transformed()
    packages, project = (yaml.safe_load(path.read_text()) for path in files)  # As dbt reads them.
    assert packages["packages"] == [{"git": "https://git.example/shop.git", "revision": "1.10"}]
    assert project["vars"] == {"tap_shop": values}

    transform |= {"pip_url": "https://git.example/shop.git@2.0", "vars": {"zip": "020"}}
    transformed()
    packages, project = (yaml.safe_load(path.read_text()) for path in files)
    assert packages["packages"] == [{"git": "https://git.example/shop.git", "revision": "2.0"}]
    assert project["vars"]["tap_shop"]["zip"] == "020"


@pytest.mark.parametrize(
    ("pip_url", "package"),
    [
        ("git@git.example:a/b.git", {"git": "git@git.example:a/b.git"}),
        ("git@git.example:b.git@v1", {"git": "git@git.example:b.git", "revision": "v1"}),
        ("git+ssh://git@git.example/b", {"git": "ssh://git@git.example/b"}),
        ("https://git.example/b@fix/it", {"git": "https://git.example/b", "revision": "fix/it"}),
        ("https://$TOKEN@git.example/b", {"git": "https://{{ env_var('TOKEN') }}@git.example/b"}),
        ("${MELTANO_PROJECT_ROOT}/own", {"local": "../own"}),
    ],
)
def test_a_pip_url_becomes_a_package(shop, pip_url, package):
    shop.write("own/dbt_project.yml", "name: own\n")
    add_transform(shop, pip_url)
    shop.cli("invoke", "dbt:deps", env={"TOKEN": "never-written"})
    assert yaml.safe_load((shop.root / "transform/packages.yml").read_text()) == {
        "packages": [package]
    }


def test_a_package_that_the_user_has_listed_is_left_alone(shop):
    shop.write("own/dbt_project.yml", "name: own\n")
    listed = shop.write("transform/dependencies.yml", "packages:\n- local: ./../own/\n")
    add_transform(shop, "own")
    shop.cli("invoke", "dbt:deps")
    assert listed.read_text() == "packages:\n- local: ./../own/\n"
    assert not (shop.root / "transform/packages.yml").exists()


@pytest.mark.parametrize("command", [(*ELT, "run"), ("invoke", "dbt:deps")])
def test_a_secret_is_not_written_to_the_dbt_project(shop, command):
    shop.tap["settings"] = [{"name": "token", "sensitive": True}]
    add_transform(shop, "https://git.example/shop.git", vars={"key": "$TAP_SHOP_TOKEN"})
    result = shop.cli(*command, env={"TAP_SHOP_TOKEN": "hunter2-token"}, ok=False)
    assert "would put a secret in a dbt file" in result.stderr
    assert "hunter2" not in (shop.root / "transform/dbt_project.yml").read_text()
