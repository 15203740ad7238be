"""Dagster's UI in a browser, as `meltano-dagster dev` serves it."""

import signal

import dagster as dg
import psutil
import pytest
from playwright.sync_api import expect

from tests.support.browser import browser_page, look_away, visit
from tests.support.dev_server import dev_server, eventually

pytestmark = pytest.mark.slow


ORDERS = "assets/target-duckdb/tap-spreadsheets/orders"


@pytest.mark.timeout(1200)
@pytest.mark.long
def test_the_examples_runs_show_on_its_assets_wherever_they_were_started(example):
    [dbt] = example.document["plugins"]["utilities"]
    metadata = ["row_count", "column_metadata"]
    dbt["annotations"] = {"dagster": {"automation": "on_new_rows", "include_metadata": metadata}}
    rates = example.save().write("rates.txt", "rate\n1\n")
    example.write("transform/models/rates.sql", f"select count(*) as n from read_csv('{rates}')")
    orders = (example.root / "data/orders.csv").read_text()
    example.write("data/orders.csv", orders.replace("note\n", "note,gift\n", 1))

    with dev_server(example) as server, browser_page() as page:
        materialize_all(server, page)
        load_and_build_outside(example, server, page)
        lose_a_column_outside(example, server, page)
        rates.unlink()
        fail_in_a_job_and_outside(example, server, page)

    warnings = [line for line in example.lines("output.txt") if "Warning: " in line]
    # The SDK in a plugin warns by the calendar, once the Python that runs the tests grows old.
    assert [line for line in warnings if "SingerSDKPythonEOLWarning" not in line] == []


def materialize_all(server, page):
    visit(page, f"{server.url}/asset-groups")
    expect(page.get_by_text("dbt_duckdb").last).to_be_visible()
    assert launch(server, page, "SUCCESS", "FAILURE")["status"] == "SUCCESS"

    visit(page, f"{server.url}/assets/customer_revenue?view=lineage&lineageDepth=2")
    for asset in ("customers", "stg_customers", "orders", "stg_orders"):
        expect(page.get_by_text(asset, exact=True).first).to_be_visible()
    expect(page.get_by_text("3 / 3 Passed")).to_be_visible()
    visit(page, f"{server.url}/{ORDERS}")
    expect_load(page, sent="20", total="20")
    expect(page.get_by_role("link", name="refresh_shop").first).to_be_visible()
    look_away(page)


def load_and_build_outside(example, server, page):
    with (example.root / "data/orders.csv").open("a") as file:
        file.write("21,2,3,1,0.00,placed,2024-07-04 09:00:00,Late\n")
    example.cli("run", "refresh-shop")
    eventually(lambda: server.runs()[0]["jobName"] == "outside_dagster")
    eventually(lambda: "SUCCEEDED" in checks_of(server, "customer_revenue"))
    ticks = idle_ticks(example)
    eventually(lambda: idle_ticks(example) > ticks + 1 or len(server.runs()) > 2)
    assert len(server.runs()) == 2, "automation has built the models again"

    visit(page, f"{server.url}/assets/customer_revenue")
    expect(page.get_by_text("target-duckdb/tap-spreadsheets/products.price").first).to_be_visible()
    visit(page, f"{server.url}/runs/{server.runs()[0]['runId']}")
    expect(page.get_by_text("Outside Dagster, by the run").first).to_be_visible()
    look_away(page)


def lose_a_column_outside(example, server, page):
    orders = (example.root / "data/orders.csv").read_text().replace("note,gift", "note")
    example.write("data/orders.csv", f"{orders}22,2,3,1,0.00,placed,2024-07-05 09:00:00,Late\n")
    example.cli("run", "tap-spreadsheets", "hash-emails", "target-duckdb", "--refresh-catalog")
    eventually(lambda: len(server.runs()) == 3)
    built = server.latest_run("SUCCESS")
    assert {"key": "dagster/from_automation_condition", "value": "true"} in built["tags"]
    assert "FAILED" in checks_of(server, "orders")

    visit(page, f"{server.url}/{ORDERS}")
    expect_load(page, total="22")
    page.get_by_role("tab", name="Checks").click()
    expect(page.get_by_text("gift").first).to_be_visible()


def fail_in_a_job_and_outside(example, server, page):
    visit(page, f"{server.url}/locations/meltano/jobs/refresh_shop")
    assert launch(server, page, "FAILURE")["jobName"] == "refresh_shop"
    (example.root / "output/dev.duckdb").unlink()
    example.cli("run", "tap-spreadsheets", "hash-emails", "target-duckdb", ok=False)
    eventually(lambda: server.runs()[0]["jobName"].endswith("outside_dagster"))
    failed = server.latest_run("FAILURE")

    visit(page, f"{server.url}/assets/customer_revenue?view=lineage&lineageDepth=0")
    expect(page.get_by_text("Materialized", exact=True).first).to_be_visible()
    expect(page.get_by_text("Failed", exact=True)).to_have_count(0)
    for asset in ("assets/rates", ORDERS):
        visit(page, f"{server.url}/{asset}?view=lineage&lineageDepth=0")
        expect(page.get_by_text("Failed", exact=True).first).to_be_visible()
        visit(page, f"{server.url}/runs/{failed['runId']}")
        expect(page.get_by_text("meltano-dagster resync").first).to_be_visible()


def launch(server, page, *statuses):
    """Click on "Materialize all", and wait until its run has one of these."""
    before = len(server.runs())
    page.get_by_role("button", name="Materialize all").click()
    eventually(lambda: len(server.runs()) > before)
    look_away(page)
    return server.latest_run(*statuses)


def expect_load(page, total, sent=None):
    def fact(name):
        return page.get_by_role("row", name=name).get_by_role("cell").last

    expect(page.get_by_text("Row count").locator("..")).to_contain_text(total)
    expect(fact("meltano/verified")).to_have_text("true", ignore_case=True)
    if sent:
        expect(fact("meltano/rows_sent")).to_have_text(sent)


def checks_of(server, asset):
    """How those of an asset's checks have ended that are of its latest materialization."""
    fields = "checks { executionForLatestMaterialization { status } }"
    checks = f"assetChecksOrError {{ ... on AssetChecks {{ {fields} }} }}"
    nodes = server.query(f"{{ assetNodes {{ assetKey {{ path }} {checks} }} }}")
    [node] = [each for each in nodes if each["assetKey"]["path"][-1] == asset]
    ended = (c["executionForLatestMaterialization"] for c in node["assetChecksOrError"]["checks"])
    return [each["status"] for each in ended if each]


def idle_ticks(example):
    idle = "Tick produced 0 runs"
    return sum(idle in line for line in example.lines("output.txt"))


def test_a_slow_load_shows_progress_and_stops_on_terminate_and_on_ctrl_c(project):
    project.write(".env", "REGION=from-dotenv\n")
    project.tap["config"] |= {"hold": "release", "hold_after": "users", "region": "$REGION"}
    retried = {"dagster": {"retries": 3}}  # Stopping is no cause to try again.
    project.save(
        jobs=[{"name": "load", "tasks": ["tap-shop target-files"], "annotations": retried}],
        schedules=[{"name": "often", "interval": "* * * * *", "job": "load"}],
    )

    def launch_and_hold():
        for mark in project.root.glob("release.*"):
            mark.unlink()
        visit(page, f"{server.url}/locations/meltano/jobs/load")
        page.get_by_role("button", name="Materialize all").click()
        [tap] = project.held()
        return tap

    with browser_page() as page, dev_server(project) as server:
        visit(page, f"{server.url}/locations/meltano/schedules/often")
        expect(page.get_by_text("The Meltano schedule 'often'.")).to_be_visible()
        tap = launch_and_hold()
        expect(page.get_by_text("Materializing").first).to_be_visible()
        visit(page, f"{server.url}/runs/{server.latest_run('STARTED')['runId']}")
        expect(page.get_by_text("users: 3 rows").first).to_be_visible()
        page.get_by_role("button", name="Terminate").click()
        page.get_by_role("dialog").get_by_role("button", name="Terminate").click()
        server.latest_run("CANCELED")
        assert not psutil.pid_exists(tap)

        project.source(users=4, orders=5)
        launch_and_hold()
        look_away(page)
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait() == 0

    with dg.DagsterInstance.from_config(str(project.root / ".meltano/dagster/home")) as instance:
        assert [run.status.name for run in instance.get_runs()] == ["CANCELED", "CANCELED"]
    assert project.bookmarks() == {"users": 4}
    assert [call["config"]["region"] for call in project.tap_calls()] == ["from-dotenv"] * 2
