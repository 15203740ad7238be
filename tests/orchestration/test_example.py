"""Definitions that need real plugins: the job that verifies, and programs from the manual."""

import re
import subprocess

import dagster as dg
import duckdb
import pytest

from meltano_dagster import MeltanoProject, build_meltano_definitions
from tests.docs.pages import blocks
from tests.support.dagster import failure, job_names, materialize, materialized, observed, run_job
from tests.support.environment import REPOSITORY, missing, program
from tests.support.examples import Example

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("definitions-example")]

VERIFY = "tap_spreadsheets_to_target_duckdb_verify"
ORDERS = "target-duckdb/tap-spreadsheets/orders"


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    example = Example(tmp_path_factory.mktemp("definitions") / "example", tmp_path_factory)
    example.cli("prepare")
    return example


@pytest.mark.long
def test_the_manuals_own_dbt_assets_are_built_after_the_streams(example, monkeypatch):
    monkeypatch.chdir(example.root.parent)
    monkeypatch.setenv("DBT_DUCKDB_PATH", str(example.root / "output/dev.duckdb"))
    monkeypatch.setenv("DBT_DUCKDB_SCHEMA", "main")
    [recipe] = [block for block in blocks("python") if "@dbt_assets" in block.text]
    exec(compile(recipe.text, recipe.place, "exec", dont_inherit=True), names := {})

    result = materialize(names["defs"])

    steps = [event.step_key for event in result.get_step_success_events()]
    assert steps == ["load_tap_spreadsheets_to_target_duckdb", "models"]
    assert {ORDERS, "customer_revenue"} < set(materialized(result))


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_programs_in_the_first_releases_manual_still_run(example, monkeypatch, tmp_path):
    show = [program("git"), "show", "cbfcbb6:docs/api.md"]
    page = subprocess.run(show, cwd=REPOSITORY, capture_output=True, text=True).stdout
    if not page:
        missing("this checkout lacks the first release")
    monkeypatch.chdir(example.root.parent)
    *programs, annotated = re.findall(r"```(?:python|yaml)\n(.*?)```", page, re.DOTALL)

    for text, key in zip(programs, ["orders_report", "raw/orders", ORDERS], strict=True):
        exec(compile(text, "api.md", "exec", dont_inherit=True), names := {})
        dg.Definitions.validate_loadable(names["defs"])
        assert list(materialized(materialize(names["defs"], [key.split("/")], checks=[]))) == [key]

    (tmp_path / "meltano.yml").write_text(annotated)
    defs = build_meltano_definitions(MeltanoProject(tmp_path))
    assert {"load_events", "tap_events_to_target_warehouse_backfill"} < job_names(defs)
    assert defs.resolve_sensor_def("load_events_on_files").job_name == "load_events"


def test_the_verify_job_fails_once_the_destination_has_lost_a_row(example):
    defs = build_meltano_definitions(example.root)
    run_job(defs, "tap_spreadsheets_to_target_duckdb")
    assert observed(run_job(defs, VERIFY))[ORDERS]["meltano/verify/missing"] == 0

    with duckdb.connect(example.root / "output/dev.duckdb") as connection:
        connection.execute("DELETE FROM raw.orders WHERE id = (SELECT min(id) FROM raw.orders)")
    result = run_job(defs, VERIFY, ok=False)

    assert observed(result)[ORDERS]["meltano/verify/missing"] == 1
    assert "verify:\n          tap-spreadsheets:\n          - orders" in failure(result)
