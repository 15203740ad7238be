import os
import shutil

import pytest

from meltano_dagster.dbt.fingerprints import manifest_fingerprint, packages_fingerprint
from meltano_dagster.dbt.project import packages_directory, project_name
from tests.support.environment import REPOSITORY

LOCAL = "packages: [{local: ../common}]"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")


def fingerprint(project, **env):
    return manifest_fingerprint(project, project / "profiles", env)


def counts(project, name, **env):
    """Whether both a new file and an edit to it change the manifest's fingerprint."""
    seen = {fingerprint(project, **env)}
    for text in ("# one", "# two"):
        write(project, {name: text})
        seen.add(fingerprint(project, **env))
    assert len(seen) != 2
    return len(seen) == 3


def reads(project, variable):
    return fingerprint(project, **{variable: "a"}) != fingerprint(project, **{variable: "b"})


@pytest.fixture
def project(tmp_path):
    write(tmp_path / "transform", {"dbt_project.yml": "name: shop", "models/a.sql": "select 1"})
    return tmp_path / "transform"


@pytest.mark.parametrize(
    "name",
    [
        *("dbt_project.yml", "packages.yml", "dependencies.yml", "selectors.yml", ".dbtignore"),
        *("models/deep/b.SQL", "models/b.py", "models/b.yaml", "models/b.md", "models/logs/b.sql"),
        *("seeds/b.csv", "macros/b.sql", "tests/generic/b.sql", "snapshots/b.sql"),
        *("analyses/b.sql", "profiles/profiles.yml", "dbt_packages/utils/macros/b.sql"),
    ],
)
def test_what_dbt_reads_counts(project, name):
    assert counts(project, name)


@pytest.mark.parametrize(
    "name",
    [
        *("target/compiled/a.sql", "logs/dbt.log", "dev.duckdb", "models/dev.duckdb", "README.md"),
        *("models/.#a.sql", "profiles/.user.yml", "dbt_packages/utils/target/a.sql"),
    ],
)
def test_what_dbt_does_not_read_does_not_count(project, name):
    write(project, {"dbt_packages/utils/dbt_project.yml": "name: utils"})
    assert not counts(project, name)


def test_a_renamed_model_counts(project):
    before = fingerprint(project)
    (project / "models/a.sql").rename(project / "models/b.sql")
    assert fingerprint(project) != before


@pytest.mark.parametrize(
    "setting",
    [
        "model-paths: [sql]",
        "\ufeffsource-paths:\r\n- sql\r\n",
        """model-paths: ["{{ env_var('FOLDER') }}"]""",
        """model-paths: ["{{ env_var('UNSET', 'sql') }}"]""",
    ],
)
def test_named_folders_replace_the_default_ones(project, setting):
    write(project, {"dbt_project.yml": setting})
    assert counts(project, "sql/b.sql", FOLDER="sql")
    assert not counts(project, "models/b.sql", FOLDER="sql")


@pytest.mark.parametrize("folder", [".", "{{ 'SQL' | lower }}"])
def test_searching_the_whole_project_leaves_out_what_dbt_writes(project, folder):
    write(project, {"dbt_project.yml": f'model-paths: ["{folder}"]'})
    assert counts(project, "sql/b.sql")
    assert not counts(project, "target/run/b.sql")


def test_local_packages_count_even_when_they_name_each_other(project):
    write(project, {"packages.yml": LOCAL})
    write(project, {"../common/packages.yml": "packages: [{local: ../transform}, {local: ../b}]"})
    assert counts(project, "../common/models/b.sql")
    assert counts(project, "../b/macros/b.sql")


@pytest.mark.parametrize(
    "text",
    [
        "{{ env_var('APP_SCHEMA') }}",
        '{{ env_var (\n"APP_SCHEMA", "raw") }}',
        r'schema: "{{ env_var(\"APP_SCHEMA\") }}"',
        "schema: '{{ env_var(''APP_SCHEMA'') }}'",
        "{{ env_var('APP_' ~ kind | upper) }}",
        "{% set name = 'APP_SCHEMA' %}{{ env_var(name) }}",
    ],
)
def test_only_the_variables_that_are_read_count(project, text):
    write(project, {"models/b.yml": text})
    assert reads(project, "APP_SCHEMA")
    assert fingerprint(project, APP_SCHEMA="") != fingerprint(project)
    assert not reads(project, "UNRELATED")


def test_only_the_options_that_change_a_manifest_count(project):
    write(project, {"profiles/profiles.yml": "{{ env_var('DBT_ENV_SECRET_KEY') }}"})
    options = ["DBT_TARGET", "DBT_PROFILE", "DBT_ENGINE_TARGET"]
    others = ["DBT_TARGET_PATH", "DBT_PROFILES_DIR", "DBT_LOG_FORMAT", "DBT_ENV_SECRET_KEY"]
    assert [name for name in options + others if reads(project, name)] == options


def test_neither_place_nor_file_times_count(tmp_path):
    def of_copy(root, database):
        project = root / "transform"
        shutil.copytree(REPOSITORY / "example/transform", project)
        os.utime(project / "dbt_project.yml", (len(root.name), len(root.name)))
        env = {"MELTANO_PROJECT_ROOT": str(root), "DBT_DUCKDB_PATH": str(root / database)}
        return manifest_fingerprint(project, project / "profiles/duckdb", env)

    first = of_copy(tmp_path / "a", "dev.duckdb")
    assert of_copy(tmp_path / "mon café", "dev.duckdb") == first
    assert of_copy(tmp_path / "b", "prod.duckdb") != first


@pytest.mark.parametrize(
    "text", ["name: [", "- a list", "name: 1\nmodel-paths: 2", "on: 2024-13-45", "- " * 2000]
)
def test_a_broken_project_file_is_left_for_dbt_to_report(project, text):
    write(project, {"dbt_project.yml": text})
    (project / "models/gone.sql").symlink_to("nowhere")
    assert counts(project, "models/b.sql")
    assert project_name(project) is None
    assert packages_directory(project) == project / "dbt_packages"


def test_a_missing_project_differs_from_a_present_one(project):
    assert fingerprint(project / "missing") != fingerprint(project)
    assert (project_name(project / "missing"), project_name(project)) == (None, "shop")


def test_packages_are_looked_for_where_the_project_installs_them(project):
    write(project, {"dbt_project.yml": "packages-install-path: ../.meltano/packages"})
    assert packages_directory(project) == project / "../.meltano/packages"
    assert counts(project, "../.meltano/packages/utils/macros/b.sql")


@pytest.mark.parametrize(
    ("files", "declared"),
    [
        ({}, False),
        ({"packages.yml": "# None yet."}, False),
        ({"packages.yml": "packages: []"}, False),
        ({"dependencies.yml": "projects: [{name: other}]"}, False),
        ({"dependencies.yml": LOCAL}, True),
        ({"packages.yml": "packages: ["}, True),
    ],
)
def test_only_declared_packages_have_a_fingerprint(project, files, declared):
    write(project, files)
    assert (packages_fingerprint(project) is not None) is declared


@pytest.mark.parametrize(
    ("files", "changes"),
    [
        ({"packages.yml": "packages: [{package: a/b, version: 1.0.0}]"}, True),
        ({"package-lock.yml": "sha1_hash: abc"}, True),
        ({"../common/packages.yml": "packages: [{package: a/b}]"}, True),
        ({"../common/dbt_project.yml": "name: renamed"}, True),
        ({"../common/models/b.sql": "select 2"}, False),
        ({"models/b.sql": "select 2"}, False),
        ({"dbt_packages/common/dbt_project.yml": "name: common"}, False),
    ],
)
def test_what_makes_packages_stale(project, files, changes):
    write(project, {"packages.yml": LOCAL, "../common/dbt_project.yml": "name: common"})
    before = packages_fingerprint(project)
    write(project, files)
    assert (packages_fingerprint(project) != before) is changes


def test_a_variable_may_choose_a_package(project):
    write(project, {"packages.yml": """packages: [{revision: "{{ env_var('TAG') }}"}]"""})
    first, second = (packages_fingerprint(project, {"TAG": tag}) for tag in ("v1", "v2"))
    assert first != second
