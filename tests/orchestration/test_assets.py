import json

import dagster as dg
import pytest

from meltano_dagster import (
    DagsterMeltanoTranslator,
    MeltanoProject,
    MeltanoResource,
    MeltanoStateIOManager,
    build_meltano_definitions,
    meltano_assets,
)
from meltano_dagster.load.stored.memory import LoadMemory, Pace, remember
from meltano_dagster.orchestration.attributes import MeltanoProjectWarning
from meltano_dagster.orchestration.internals import AssetLayer
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.singer.catalog import Stream
from meltano_dagster.singer.likeness import match_sent_names
from tests.support.dagster import (
    ROWS,
    asset_keys,
    failure,
    materialize,
    materialized,
    rows,
    run_job,
)
from tests.support.project import STATE_ID

PAIR = "target-files/tap-shop"


def key(stream):
    return dg.AssetKey(["target-files", "tap-shop", stream])


def test_each_stream_is_an_asset_that_says_what_it_is(project, define):
    project.source(users={"rows": 1, "method": "INCREMENTAL"})
    project.tap["annotations"] = {
        "dagster": {"group": "raw-data", "owners": ["team:data"], "tags": {"tier": "gold"}}
    }
    [spec] = define().resolve_all_asset_specs()

    assert spec.key == key("users")
    assert (spec.group_name, list(spec.owners)) == ("raw_data", ["team:data"])
    assert spec.tags["tier"] == "gold"
    assert spec.kinds == {"meltano"}
    assert [(c.name, c.type) for c in spec.metadata["dagster/column_schema"].columns] == [
        ("id", "integer"),
        ("email", "string"),
    ]
    assert spec.metadata["meltano/key_properties"] == "id"
    assert spec.metadata["meltano/replication_method"] == "INCREMENTAL"
    [reference] = spec.metadata["dagster/code_references"].code_references
    assert "name: tap-shop" in project.lines("meltano.yml")[reference.line_number - 1]


def test_a_second_run_resumes_and_counts_only_its_own_rows(project, define):
    defs = define()
    first = materialize(defs)
    project.source(users=4, orders=5)
    second = run_job(defs, "tap_shop_to_target_files")

    assert rows(first) == {"users": 3, "orders": 5}
    assert rows(second) == {"users": 1, "orders": 0}
    users = materialized(second)[f"{PAIR}/users"]
    assert json.loads(users["meltano/bookmark"]) == {"offset": 4}
    assert users["meltano/state_id"] == STATE_ID
    assert users["meltano/duration_seconds"] > 0
    assert [row["id"] for row in project.rows("users")] == [1, 2, 3, 4]
    assert project.bookmarks() == {"users": 4, "orders": 5}


def test_any_subset_runs_alone_whatever_its_names_hold(project, define):
    names = [
        "a-b",
        "a_b",
        "with space",
        "$cost",
        "x/y",
        "café",
        "star*",
        "public.items",
        "",
        "顧客",
    ]
    project.source(dict.fromkeys(names, 1))
    defs = define()
    materialize(defs)
    project.source(dict.fromkeys(names, 2))

    result = materialize(defs, [key("a-b"), key("x/y"), key("star*")])

    assert rows(result) == {"a-b": 1, "x/y": 1, "star*": 1}
    assert project.bookmarks() == {**dict.fromkeys(names, 1), "a-b": 2, "x/y": 2, "star*": 2}


def test_log_based_streams_go_together(project, define):
    logged = {"rows": 1, "method": "LOG_BASED"}
    project.source(users=logged, orders=logged, rates=1)
    project.tap["annotations"] = {"dagster": {"independent_streams": True}}
    defs = define()

    refused = materialize(defs, [key("users"), key("rates")], ok=False)

    assert "without orders would skip" in failure(refused)
    assert project.tap_calls() == []
    assert rows(materialize(defs, [key("rates")])) == {"rates": 1}
    assert rows(materialize(defs, [key("users"), key("orders")])) == {"users": 1, "orders": 1}


def test_until_it_is_prepared_a_pair_is_one_asset(project, define):
    defs = define(prepare=False)

    assert asset_keys(defs) == {PAIR}
    assert not (project.root / ".meltano").exists()
    result = materialize(defs)
    assert materialized(result)[PAIR][ROWS] == 8
    assert materialized(result)[f"{PAIR}/users"][ROWS] == 3
    assert asset_keys(build_meltano_definitions(project.root)) == {PAIR}


def test_an_extractor_that_is_only_inherited_from_need_not_discover(project, define):
    project.write("bin/picky", '#!/bin/sh\ngrep -q source "$2" && exec bin/tap "$@"\n')
    project.tap["executable"] = "bin/picky"
    child = {"name": "tap-eu", "inherit_from": "tap-shop", "config": project.tap.pop("config")}
    project.document["plugins"]["extractors"].append(child)
    streams = {"target-files/tap-eu/users", "target-files/tap-eu/orders"}
    assert "`dagster: {loaders: []}`" in project.save().cli("prepare").stderr
    defs = define(prepare=False)
    assert asset_keys(defs) == {PAIR, *streams}
    assert set(materialized(materialize(defs))) == streams

    project.tap["annotations"] = {"dagster": {"loaders": ["target-files"]}}
    assert f"could not be prepared: {PAIR}" in project.save().cli("prepare", ok=False).stderr

    project.tap["annotations"] = {"dagster": {"loaders": []}}
    assert asset_keys(define()) == streams


def test_a_new_stream_loads_at_once_and_is_an_asset_after_prepare(project, define):
    defs = define()
    project.source(users=3, orders=5, refunds=2)

    assert "refunds" not in rows(materialize(defs, [key("users")]))
    assert rows(materialize(defs))["refunds"] == 2
    assert f"{PAIR}/refunds" not in asset_keys(build_meltano_definitions(project.root))
    assert f"{PAIR}/refunds" in asset_keys(define())


def rename_streams(project, sed):
    """Have the tap's messages differ from its catalog."""
    script = f'case "$*" in *--discover*) exec bin/tap "$@";; esac\nbin/tap "$@" | sed -E {sed}\n'
    project.write("bin/odd", f"#!/bin/sh\n{script}")
    project.tap["executable"] = "bin/odd"


@pytest.mark.parametrize("sent", ["public-users", "public_users", "users", "PUBLIC.USERS"])
def test_a_stream_sent_under_a_shorter_name_is_the_catalogs_asset(project, define, sent):
    project.source({"db-public-users": 3, "orders": 5})
    rename_streams(project, f"""'s/"stream": "db-public-users"/"stream": "{sent}"/'""")
    result = materialize(define())

    assert rows(result) == {"db-public-users": 3, "orders": 5}
    assert asset_keys(define()) == {f"{PAIR}/db-public-users", f"{PAIR}/orders"}


@pytest.mark.parametrize(
    ("silent", "sent", "expected"),
    [
        (["a-users", "b-users"], ["users"], {}),
        (
            ["db-a-users", "db-b-users"],
            ["b-users", "a-users"],
            {"db-a-users": "a-users", "db-b-users": "b-users"},
        ),
        (["users"], ["public-users"], {"users": "public-users"}),
        (["users"], ["a-users", "b-users"], {}),
        (["order_items"], ["items"], {}),
        (["a-users"], ["b-users"], {}),
    ],
)
def test_a_name_is_matched_only_when_nothing_else_fits(silent, sent, expected):
    assert match_sent_names([Stream(name, name) for name in silent], sent) == expected


def test_a_stream_that_the_catalog_lacks_is_an_asset_once_it_has_been_sent(project, define):
    rename_streams(project, """'/"stream": "orders"/{p;s/"orders"/"order_lines"/}'""")
    assert rows(materialize(define()))["order_lines"] == 5
    defs = define()
    assert f"{PAIR}/order_lines" in asset_keys(defs)

    project.source(users=3, orders=7)
    assert rows(materialize(defs, [key("order_lines")]))["order_lines"] == 2

    project.tap["executable"] = "bin/tap"
    assert rows(materialize(define()))["order_lines"] == 0
    materialize(define(), full_refresh=True)
    assert f"{PAIR}/order_lines" not in asset_keys(define())


def test_a_stream_that_has_vanished_is_an_asset_until_that_is_accepted(project, define):
    materialize(define())
    project.source(users=3)
    assert f"{PAIR}/orders" in asset_keys(define())

    project.cli("accept", "tap-shop", "target-files")
    assert asset_keys(define()) == {f"{PAIR}/users"}


def test_a_source_that_shows_nothing_keeps_its_assets(project, define):
    before = asset_keys(define())
    project.source()

    assert "has found no stream" in project.cli("prepare").stderr
    assert asset_keys(define(prepare=False)) == before


def test_dagsters_work_for_a_stream_does_not_grow_with_their_number(project, define, monkeypatch):
    lookups, look_up = [], AssetLayer.get_entity_key_for_node_output
    monkeypatch.setattr(
        AssetLayer,
        "get_entity_key_for_node_output",
        lambda *arguments: lookups.append(None) or look_up(*arguments),
    )

    def lookups_for_each(streams):
        project.source({f"s{number}": 1 for number in range(streams)})
        defs = define()
        lookups.clear()
        assert len(rows(materialize(defs))) == streams
        return len(lookups) / streams

    few = lookups_for_each(5)
    assert lookups_for_each(25) <= few


def test_a_source_that_is_down_keeps_its_assets(project, define):
    before = asset_keys(define())
    project.write("bin/tap", "#!/bin/sh\necho no route to host >&2\nexit 1\n")

    assert "no route to host" in project.cli("prepare", ok=False).stderr
    assert asset_keys(build_meltano_definitions(project.root)) == before


def test_keys_keep_the_taps_names_through_a_mapping(project, define):
    project.add_mappings(hide={"users": {"__alias__": "people", "email": None}, "orders": None})
    project.document["jobs"] = [{"name": "load", "tasks": ["tap-shop hide target-files"]}]
    defs = define()
    result = materialize(defs)

    assert asset_keys(defs) == {f"{PAIR}/users"}
    assert rows(result) == {"users": 3}
    assert materialized(result)[f"{PAIR}/users"]["dagster/table_name"] == "raw.people"
    assert project.rows("people")[0] == {"id": 1}


@pytest.mark.parametrize(
    "jobs",
    [[], [["tap-shop hide target-files"], ["tap-shop target-files"]]],
    ids=["implied", "jobs disagree"],
)
def test_a_mapping_is_never_skipped_on_a_guess(project, define, jobs):
    project.add_mappings(hide={"users": {"email": None}})
    project.document["jobs"] = [{"name": f"j{n}", "tasks": tasks} for n, tasks in enumerate(jobs)]
    defs = define()

    assert "which mappings (hide)" in failure(materialize(defs, ok=False))
    assert project.rows("users") == []
    materialize(defs, mappings={"tap-shop": ["hide"]})
    assert project.rows("users")[0] == {"id": 1}


def test_your_own_function_and_translator(project, define):
    define()
    order, odd = [], dg.AssetKey(["my files", "$cost"])

    @dg.asset
    def export() -> None:
        order.append("export")

    class Flat(DagsterMeltanoTranslator):
        def get_asset_spec(self, data):
            spec = super().get_asset_spec(data)
            return spec.replace_attributes(key=["raw", data.stream.id], deps=[export.key, odd])

    @meltano_assets(
        project=project.root, extractor="tap-shop", loader="target-files", translator=Flat()
    )
    def shop(context: dg.AssetExecutionContext, meltano: MeltanoResource):
        order.append("shop")
        yield from meltano.run(context=context)

    resources = {"meltano": MeltanoResource(), "meltano_state": MeltanoStateIOManager()}
    result = dg.materialize([shop, export], resources=resources)

    assert order == ["export", "shop"]
    assert materialized(result)["raw/orders"][ROWS] == 5
    assert project.bookmarks() == {"users": 3, "orders": 5}


def test_a_stream_whose_new_key_is_taken_keeps_its_own(project, define):
    class Careless(DagsterMeltanoTranslator):
        def get_asset_spec(self, data):
            return super().get_asset_spec(data).replace_attributes(key="raw")

    with pytest.warns(MeltanoProjectWarning, match="gives the key raw to two assets"):
        defs = define(translator=Careless())

    assert rows(materialize(defs)) == {"raw": 3, "orders": 5}


def test_shards_are_separate_steps_and_one_failure_spares_the_rest(project, define):
    project.source(a=1, b=2, c=3, d=4)
    project.tap["annotations"] = {"dagster": {"shards": 2, "independent_streams": True}}
    project.tap["config"]["fail_in"] = "d"

    failed = materialize(define(), ok=False)
    del project.tap["config"]["fail_in"]
    defs = define()
    project.source(a=1, b=2, c=3, d=4, new=5)
    resumed = run_job(defs, "tap_shop_to_target_files")

    assert rows(failed) == {"a": 1, "b": 2, "c": 3}  # `b` had landed before `d` failed.
    assert len(resumed.get_step_success_events()) == 2
    assert rows(resumed) == {"a": 0, "b": 0, "c": 0, "d": 3, "new": 5}
    assert project.bookmarks() == {"a": 1, "b": 2, "c": 3, "d": 4, "new": 5}


def test_prepare_deals_shards_by_their_last_durations_only_for_a_real_gain(project, define):
    project.source(a=1, b=1, c=1, d=1)
    project.tap["annotations"] = {"dagster": {"shards": 2, "independent_streams": True}}

    def shards_after(**seconds):
        memory = LoadMemory(pace={name: Pace(seconds=each) for name, each in seconds.items()})
        remember(Workspace(MeltanoProject(project.root)).storage.ledger, STATE_ID, lambda _: memory)
        return {"".join(sorted(k.path[-1] for k in each.keys)) for each in define().assets}

    assert shards_after(a=12, b=10, c=11, d=10) == {"ac", "bd"}
    assert shards_after(a=90, b=10, c=60, d=10) == {"a", "bcd"}
    assert shards_after(a=60, b=10, c=65, d=10) == {"a", "bcd"}


def test_a_tap_with_no_catalog_is_one_asset_that_still_reports_streams(project, define):
    project.tap["capabilities"] = ["state"]
    defs = define()

    assert asset_keys(defs) == {PAIR}
    assert materialized(materialize(defs))[f"{PAIR}/orders"][ROWS] == 5


def test_with_no_environment_dagster_still_keeps_state(project, define):
    del project.document["default_environment"]
    materialize(define())

    assert project.bookmarks("tap-shop-to-target-files") == {"users": 3, "orders": 5}
