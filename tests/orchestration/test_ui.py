"""Dagster's UI in a browser, as `meltano-dagster dev` serves it."""

import signal

import psutil
import pytest
from playwright.sync_api import expect

from tests.support.browser import browser_page
from tests.support.dev_server import dev_server, eventually

pytestmark = pytest.mark.slow


def test_the_example_is_materialized_and_a_model_that_fails_in_its_job_turns_red(example):
    rates = example.write("rates.txt", "rate\n1\n")
    example.write("transform/models/rates.sql", f"select count(*) as n from read_csv('{rates}')")

    with dev_server(example) as server, browser_page() as page:
        page.goto(f"{server.url}/asset-groups")
        expect(page.get_by_text("dbt_duckdb").last).to_be_visible()
        page.get_by_role("button", name="Materialize all").click()
        assert server.latest_run("SUCCESS", "FAILURE")["status"] == "SUCCESS"

        page.goto(f"{server.url}/assets/customer_revenue?view=lineage&lineageDepth=2")
        for asset in ("customers", "stg_customers", "orders", "stg_orders"):
            expect(page.get_by_text(asset, exact=True).first).to_be_visible()
        expect(page.get_by_text("3 / 3 Passed")).to_be_visible()

        page.goto(f"{server.url}/assets/target-duckdb/tap-spreadsheets/orders")
        for name, value in {"meltano/rows_sent": "20", "meltano/verified": "true"}.items():
            fact = page.get_by_role("row", name=name)
            expect(fact.get_by_role("cell").last).to_have_text(value, ignore_case=True)
        expect(page.get_by_role("link", name="refresh_shop").first).to_be_visible()
        page.get_by_role("tab", name="Checks").click()
        expect(page.get_by_text("has NULL for empty text").first).to_be_visible()

        rates.unlink()
        page.goto(f"{server.url}/locations/meltano/jobs/refresh_shop")
        page.get_by_role("button", name="Materialize all").click()
        assert server.latest_run("FAILURE")["jobName"] == "refresh_shop"
        page.goto(f"{server.url}/assets/rates?view=lineage")
        expect(page.get_by_text("Failed", exact=True).first).to_be_visible()
        page.goto(f"{server.url}/assets/customer_revenue?view=lineage&lineageDepth=0")
        expect(page.get_by_text("Materialized", exact=True).first).to_be_visible()
        expect(page.get_by_text("Failed", exact=True)).to_have_count(0)

    warnings = [line for line in example.lines("output.txt") if "Warning: " in line]
    # The SDK in a plugin warns by the calendar, once the Python that runs the tests grows old.
    assert [line for line in warnings if "SingerSDKPythonEOLWarning" not in line] == []


def test_the_command_lines_runs_show_on_the_assets(example):
    [dbt] = example.document["plugins"]["utilities"]
    dbt["annotations"] = {
        "dagster": {
            "automation": "on_new_rows",
            "include_metadata": ["row_count", "column_metadata"],
        }
    }
    orders = (example.root / "data/orders.csv").read_text()
    example.save().write("data/orders.csv", orders.replace("note\n", "note,gift\n", 1))
    load = ("run", "tap-spreadsheets", "hash-emails", "target-duckdb", "--refresh-catalog")

    def fact(name):
        return page.get_by_role("row", name=name).get_by_role("cell").last

    def has_checked(asset, status):
        fields = "name executionForLatestMaterialization { status }"
        checks = f"assetChecksOrError {{ ... on AssetChecks {{ checks {{ {fields} }} }} }}"
        nodes = server.query(f"{{ assetNodes {{ assetKey {{ path }} {checks} }} }}")
        [node] = [each for each in nodes if each["assetKey"]["path"][-1] == asset]
        ended = [
            c["executionForLatestMaterialization"] for c in node["assetChecksOrError"]["checks"]
        ]
        return {"status": status} in ended

    def idle_ticks():
        skipped = "Sensor default_automation_condition_sensor skipped"
        return sum(skipped in line for line in example.lines("output.txt"))

    with dev_server(example) as server, browser_page() as page:
        stream = f"{server.url}/assets/target-duckdb/tap-spreadsheets/orders"
        example.cli("run", "refresh-shop")
        eventually(lambda: has_checked("customer_revenue", "SUCCEEDED"))
        ticks_before = idle_ticks()
        page.goto(stream)
        expect(fact("meltano/verified")).to_have_text("true", ignore_case=True)
        expect(page.get_by_text("Row count").locator("..")).to_contain_text("20")
        page.goto(f"{server.url}/assets/customer_revenue")
        expect(
            page.get_by_text("target-duckdb/tap-spreadsheets/products.price").first
        ).to_be_visible()
        page.goto("about:blank")
        eventually(lambda: idle_ticks() > ticks_before)
        assert server.runs() == [], "automation has built the models again"

        example.write("data/orders.csv", f"{orders}21,2,3,1,,placed,2024-07-04 09:00:00,\n")
        example.cli(*load)
        built = server.latest_run("SUCCESS")
        assert {"key": "dagster/from_automation_condition", "value": "true"} in built["tags"]
        assert has_checked("orders", "FAILED")
        page.goto(stream)
        expect(page.get_by_text("Row count").locator("..")).to_contain_text("21")
        page.get_by_role("tab", name="Checks").click()
        expect(page.get_by_text("gift").first).to_be_visible()
        page.goto("about:blank")

        (example.root / "output/dev.duckdb").unlink()
        example.cli(*load, ok=False)
        failed = server.latest_run("FAILURE")
        page.goto(f"{stream}?view=lineage")
        expect(page.get_by_text("Failed", exact=True).first).to_be_visible()
        page.goto(f"{server.url}/runs/{failed['runId']}")
        expect(page.get_by_text("meltano-dagster resync").first).to_be_visible()


def test_a_slow_load_shows_progress_and_its_schedule_outlasts_ctrl_c(project):
    project.write(".env", "REGION=from-dotenv\n")
    project.tap["config"] |= {"hold": "release", "hold_after": "users", "region": "$REGION"}
    often = {"name": "often", "interval": "* * * * *", "job": "load", "env": {"REGION": "eu"}}
    retried = {"dagster": {"retries": 3}}  # Stopping is no cause to try again.
    project.save(
        jobs=[{"name": "load", "tasks": ["tap-shop target-files"], "annotations": retried}],
        schedules=[often],
    )

    def launch_and_watch():
        for mark in project.root.glob("release.*"):
            mark.unlink()
        page.goto(f"{server.url}/locations/meltano/jobs/load")
        page.get_by_role("button", name="Materialize all").click()
        [tap] = project.held()
        page.goto(f"{server.url}/runs/{server.latest_run('STARTED')['runId']}")
        return tap

    with browser_page() as page:
        with dev_server(project) as server:
            tap = launch_and_watch()
            watching = page.url
            page.goto(f"{server.url}/assets/target-files/tap-shop/orders?view=lineage")
            expect(page.get_by_text("Materializing").first).to_be_visible()
            page.goto(watching)
            expect(page.get_by_text("users: 3 rows")).to_be_visible()
            page.get_by_role("button", name="Terminate").click()
            page.get_by_role("dialog").get_by_role("button", name="Terminate").click()
            server.latest_run("CANCELED")
            assert not psutil.pid_exists(tap)

            project.source(users=4, orders=5)
            launch_and_watch()
            server.process.send_signal(signal.SIGINT)
            assert server.process.wait() == 0
        assert project.bookmarks() == {"users": 4}

        project.write("release", "")
        with dev_server(project) as server:
            assert [run["status"] for run in server.runs()] == ["CANCELED", "CANCELED"]
            page.goto(f"{server.url}/locations/meltano/schedules/often")
            expect(page.get_by_text("The Meltano schedule 'often'.")).to_be_visible()
            page.goto("about:blank")  # It would keep the server busy for up to a minute.
            server.switch_on("schedule", "often")
            run = server.latest_run("SUCCESS")
            page.goto(f"{server.url}/locations/meltano/schedules/often")
            expect(page.get_by_text(run["runId"][:8]).first).to_be_visible()

    assert {"key": "dagster/schedule_name", "value": "often"} in run["tags"]
    assert project.bookmarks() == {"users": 4, "orders": 5}
    regions = [call["config"]["region"] for call in project.tap_calls()]
    assert regions[:3] == ["from-dotenv", "from-dotenv", "eu"]
