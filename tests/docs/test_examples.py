"""The Python and YAML in the manual and in docstrings, beside a prepared copy of the example."""

import doctest
import importlib.util
import inspect
import json
import os
import re
import textwrap
from pathlib import Path

import dagster as dg
import pytest
import yaml
from dagster.components.testing import create_defs_folder_sandbox
from dagster_celery import celery_executor

import meltano_dagster
from meltano_dagster import MeltanoProject, MeltanoProjectComponent, build_meltano_definitions
from tests.docs.pages import blocks
from tests.support.dagster import asset_keys, materialize, materialized, rows
from tests.support.examples import Example

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("docs"),
    pytest.mark.filterwarnings("error::UserWarning"),
]

API = {name: getattr(meltano_dagster, name) for name in meltano_dagster.__all__}
# What an excerpt, which has no imports, takes for granted.
IMPORTED = {"dg": dg, "os": os, "celery_executor": celery_executor, **API}
DOCSTRINGS = [
    found
    for name, value in API.items()
    for found in doctest.DocTestFinder().find(value, name)
    if found.examples
] + doctest.DocTestFinder(recurse=False).find(meltano_dagster)
ORDERS = ["target-duckdb", "tap-spreadsheets", "orders"]


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    example = Example(tmp_path_factory.mktemp("docs") / "example", tmp_path_factory)
    example.cli("prepare")
    return example


@pytest.fixture(autouse=True)
def _beside_the_example(prepared, monkeypatch):
    monkeypatch.chdir(prepared.root.parent)


def definitions_in(block):
    names = {} if re.search(r"^(import|from) ", block.text, re.MULTILINE) else dict(IMPORTED)
    exec(compile(block.text, block.place, "exec", dont_inherit=True), names)
    return names["defs"]


def python_with(words):
    (block,) = [block for block in blocks("python") if words in block.text]
    return block


@pytest.mark.parametrize("block", blocks("python"), ids=str)
def test_python(block, prepared, monkeypatch):
    monkeypatch.setenv("MELTANO_PROJECT_ROOT", str(prepared.root))
    defs = definitions_in(block)
    dg.Definitions.validate_loadable(defs)
    assert any(key.endswith("/orders") for key in asset_keys(defs))


def test_a_function_of_your_own_loads_a_stream():
    result = materialize(definitions_in(python_with("@meltano_assets")), [ORDERS])
    assert list(rows(result)) == ["orders"]


def test_an_asset_of_your_own_takes_a_stream():
    result = materialize(definitions_in(python_with("StreamReference")), ["orders_report"])
    assert list(materialized(result)) == ["orders_report"]


@pytest.mark.parametrize("docstring", DOCSTRINGS, ids=lambda found: found.name)
def test_a_docstring(docstring):
    docstring.globs = dict(IMPORTED)
    assert doctest.DocTestRunner().run(docstring, clear_globs=False).failed == 0
    if "defs" in docstring.globs:
        dg.Definitions.validate_loadable(docstring.globs["defs"])


def test_the_components_docstring():
    text = inspect.getdoc(MeltanoProjectComponent)
    document = yaml.safe_load(textwrap.dedent(re.search(r"```yaml\n(.*)```", text, re.DOTALL)[1]))
    assert "/".join(ORDERS) in component_keys(document)


def check_component(document, _):
    assert any(key.endswith("/orders") for key in component_keys(document))


def component_keys(document):
    with create_defs_folder_sandbox() as sandbox:
        (sandbox.project_root / "meltano").symlink_to(Path("example").resolve())
        sandbox.scaffold_component(
            MeltanoProjectComponent,
            scaffold_params={"project_path": "example"},
            defs_yaml_contents=document,
        )
        with sandbox.build_all_defs() as defs:
            return asset_keys(defs)


def check_project(document, folder):
    (folder / "meltano.yml").write_text(yaml.safe_dump(document))
    project = MeltanoProject(folder)
    assert not project.warnings
    assert not [plugin.problem for plugin in project.plugins if plugin.problem]
    dg.Definitions.validate_loadable(build_meltano_definitions(project))


def check_extractors(document, folder):
    extractors = [{"namespace": "tap", **entry} for entry in document["extractors"]]
    loaders = [{"name": "target-a", "namespace": "target"}]
    check_project({"plugins": {"extractors": extractors, "loaders": loaders}}, folder)


def check_launchpad(document, _):
    job = build_meltano_definitions("example").resolve_job_def("refresh_shop")
    dg.validate_run_config(job, document)


def check_dbt_sources(document, _):
    tables = [table for source in document["sources"] for table in source["tables"]]
    keys = {"/".join(table["config"]["meta"]["dagster"]["asset_key"]) for table in tables}
    assert keys <= asset_keys(build_meltano_definitions("example"))


def check_helm_values(document, _):
    for deployment in document["dagster-user-deployments"]["deployments"]:
        _, module = deployment["dagsterApiGrpcArgs"]
        assert importlib.util.find_spec(module)


# By a key that tells what kind of file an example is part of.
CHECKS = {
    "attributes": check_component,
    "plugins": check_project,
    "extractors": check_extractors,
    "resources": check_launchpad,
    "sources": check_dbt_sources,
    "dagster-user-deployments": check_helm_values,
}


@pytest.mark.parametrize("block", blocks("yaml"), ids=str)
def test_yaml(block, tmp_path):
    document = yaml.safe_load(block.text)
    if document.keys() == {"annotations"}:  # A dbt plugin's on that page, or else the project's.
        dbt = {"name": "dbt-duckdb", "namespace": "dbt_duckdb", "executable": "dbt"}
        is_dbts = block.place.startswith("docs/dbt.md")
        plugins = {"plugins": {"utilities": [dbt | document] if is_dbts else []}}
        document = plugins if is_dbts else plugins | document
    (kind,) = CHECKS.keys() & document.keys()
    CHECKS[kind](document, tmp_path)


def test_the_report_of_check_has_the_form_shown(project):
    (shown,) = [json.loads(block.text) for block in blocks("json") if '"errors"' in block.text]
    project.save(
        jobs=[{"name": "sync", "tasks": ["tool"]}],
        schedules=[{"name": "nightly", "job": "snyc", "interval": "@daily"}],
    )
    report = json.loads(project.cli("check", "--no-discover", "--format", "json", ok=False).stdout)
    report["errors"][0]["line"] = shown["errors"][0]["line"]
    assert {**report, "notes": []} == shown
