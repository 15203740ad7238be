"""Sources that change from day to day, as published taps report them."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

pytestmark = pytest.mark.slow


def alarms(stderr):
    return [line for line in stderr.splitlines() if line.split()[1:2] in (["warning"], ["error"])]


@pytest.fixture
def api():
    """A server that answers each path with the rows that are put under it."""
    endpoints = {}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(endpoints[self.path.partition("?")[0]]).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield endpoints, f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_schema_that_is_inferred_from_the_rows_of_the_day(warehouse, api):
    def run(ok=True):
        return warehouse.save().cli("run", "tap-rest-api-msdk", warehouse.name, ok=ok).stderr

    endpoints, url = api
    streams = [{"name": n, "path": f"/{n}", "primary_keys": ["id"]} for n in ("users", "alerts")]
    warehouse.tap.clear()
    warehouse.tap.update(
        name="tap-rest-api-msdk",
        namespace="tap_rest_api_msdk",
        pip_url="tap-rest-api-msdk==1.4.2 setuptools<81",  # It needs pkg_resources.
        executable="tap-rest-api-msdk",
        capabilities=["discover", "catalog", "state"],
        config={"api_url": url, "streams": streams},
    )
    endpoints |= {"/users": [{"id": 1, "team": "a"}], "/alerts": [{"id": 1, "ack_by": "ann"}]}
    run()

    endpoints |= {"/users": [{"id": 2, "team": None}], "/alerts": []}
    stderr = run(ok=False)
    assert "alerts: It has no columns" in stderr
    assert ("accept" in stderr, "`team`" in stderr, warehouse.count("users")) == (False, False, 2)

    warehouse.annotate(warehouse.tap, variable_streams=["alerts"])
    assert alarms(run()) == []
    endpoints["/alerts"] = [{"id": 2, "level": "high"}]
    assert alarms(run()) == []
    assert warehouse.count("alerts") == 2


@pytest.mark.parametrize("replica", ["duckdb"], indirect=True)
def test_a_table_that_gains_and_loses_a_partition_each_day(replica):
    def add_partition(day):
        replica.source.query(
            f"CREATE TABLE events_{day} PARTITION OF events FOR VALUES IN ({day});"
            f"INSERT INTO events VALUES ({day})"
        )

    replica.source.query(
        "CREATE TABLE events (day int PRIMARY KEY, note text) PARTITION BY LIST (day)"
    )
    add_partition(1)
    replica.annotate(replica.tap, variable_streams=["public-events_*"])
    replica.run()
    replica.source.query("DROP TABLE events_1")
    add_partition(2)
    assert alarms(replica.run()) == []
    assert replica.count("events_2") == 1


def test_a_misspelt_path_shows_what_the_tap_said_of_it(example):
    pair = ("run", "tap-spreadsheets", "target-duckdb")
    example.cli(*pair)
    [*_, orders] = example.document["plugins"]["extractors"][0]["config"]["files"]
    orders["path"] = "data/ordrs.csv"
    (example.root / "data/products.csv").touch()
    summary, _, error = example.save().cli(*pair, ok=False).stderr.partition("Error: ")
    assert "No csv files found for data/ordrs.csv" in error
    assert "accept" not in error
    assert ["products", "8"] in [line.split()[:2] for line in summary.splitlines()]
