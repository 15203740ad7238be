import psutil
import pytest
from playwright.sync_api import expect

from tests.support.browser import browser_page
from tests.support.dev_server import dev_server, eventually

pytestmark = pytest.mark.slow


def test_materializing_the_example_and_terminating_a_run(example):
    example.write("bin/wait", "#!/bin/sh\ntouch waiting.$$\nexec sleep 600\n")
    example.document["plugins"]["utilities"].append(example.plugin("wait", "wait"))
    retried = {"dagster": {"retries": 3}}
    example.document["jobs"].append({"name": "endless", "tasks": ["wait"], "annotations": retried})
    example.save()

    def status_is(*wanted):
        runs = server.runs()
        return runs and runs[0]["status"] in wanted and runs[0]

    with dev_server(example) as server, browser_page() as page:
        page.goto(f"{server.url}/asset-groups")
        expect(page.get_by_text("dbt_duckdb").last).to_be_visible()
        page.get_by_role("button", name="Materialize all").click()
        assert eventually(lambda: status_is("SUCCESS", "FAILURE"))["status"] == "SUCCESS"

        page.goto(f"{server.url}/assets/customer_revenue?view=lineage&lineageDepth=2")
        for asset in ("customers", "stg_customers", "orders", "stg_orders"):
            expect(page.get_by_text(asset, exact=True).first).to_be_visible()
        expect(page.get_by_text("3 / 3 Passed")).to_be_visible()

        page.goto(f"{server.url}/assets/target-duckdb/tap-spreadsheets/orders")
        rows_sent = page.get_by_role("row", name="meltano/rows_sent")
        expect(rows_sent.get_by_role("cell").last).to_have_text("20")
        page.get_by_role("tab", name="Checks").click()
        expect(page.get_by_text("No column has vanished or changed its type.")).to_be_visible()

        page.goto(f"{server.url}/locations/meltano/jobs/endless/playground")
        page.get_by_role("button", name="Launch Run").click()
        [plugin] = example.held("waiting")
        page.get_by_role("button", name="Terminate").click()
        page.get_by_role("dialog").get_by_role("button", name="Terminate").click()
        eventually(lambda: status_is("CANCELED"))
        assert not psutil.pid_exists(plugin)
