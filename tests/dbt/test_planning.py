"""What is worked out from a manifest alone: selections, the order of a build, and lineage."""

import random

import pytest

from meltano_dagster.dbt.columns import column_origins
from meltano_dagster.dbt.planning import BuildOrder
from meltano_dagster.dbt.selection import Selections
from tests.support.dbt import node, source

MICROBATCH = {"materialized": "incremental", "incremental_strategy": "microbatch"}


def order_of(nodes, built_by):
    sources = {each["unique_id"]: each for each in nodes if "source_name" in each}
    others = {each["unique_id"]: each for each in nodes if "source_name" not in each}
    return BuildOrder({"nodes": others, "sources": sources}, built_by)


@pytest.mark.parametrize("seed", range(30))
def test_no_call_comes_before_what_it_reads_or_gives_a_window_to_another_model(seed):
    draw, nodes, built_by, above, hidden = random.Random(seed), [], {}, {}, {}
    for number in range(14):
        parents = draw.sample(nodes, min(len(nodes), draw.randint(0, 2)))
        ids = [parent["unique_id"] for parent in parents]
        if ids and ids[0].startswith("model") and draw.random() < 0.4:
            new, ids = source(f"n{number}"), ids[:1]
            built_by[new["unique_id"]] = ids[0]
        else:
            new = node("model", f"n{number}", *parents, config=draw.choice([{}, MICROBATCH]))
        name = new["unique_id"]
        above[name] = set(ids).union(*(above[each] for each in ids))
        hidden[name] = {built_by.get(name)}.union(*(hidden[each] for each in ids))
        nodes.append(new)
    models = [each for each in nodes if each["resource_type"] == "model" and draw.random() < 0.8]
    chosen = {each["unique_id"] for each in models}
    windowed = {each["unique_id"] for each in models if draw.random() < 0.3}
    others = {each["unique_id"] for each in models if each["config"]} - windowed

    passes = order_of(nodes, built_by).passes(chosen, windowed)
    call = {name: number for number, names in enumerate(passes) for name in names}
    assert sorted(name for names in passes for name in names) == sorted(chosen)
    for name in chosen:
        assert all(call[each] <= call[name] for each in above[name] & chosen)
        assert all(call[each] < call[name] for each in hidden[name] & chosen)
    assert not any(names & windowed and names & others for names in passes)


def test_a_failed_test_stops_only_what_is_downstream_of_its_seed():
    seed, table = node("seed", "rates"), source("rates")
    nodes = [seed, table, node("test", "is_positive", seed), node("model", "prices", table)]
    order = order_of([*nodes, node("model", "other")], {table["unique_id"]: seed["unique_id"]})
    assert order.stopped_by(["test.shop.is_positive"]) == {each["unique_id"] for each in nodes}


@pytest.mark.parametrize(
    ("dialect", "users", "orders"),
    [
        ("snowflake", "DB.raw.users", 'DB.raw."Order Items"'),
        ("bigquery", "`my-db`.`raw`.`users`", "`my-db`.`raw`.`Order Items`"),
        ("postgres", '"db"."raw"."users"', '"db"."raw"."Order Items"'),
        ("clickhouse", "`raw`.`users`", "`raw`.`Order Items`"),
        (None, "db.raw.users", 'raw."Order Items"'),
    ],
)
def test_lineage_holds_however_a_warehouse_writes_names(dialect, users, orders):
    sql = f"""
        with spent as (select USER_ID, sum(total) as Total from {orders} group by 1)
        select users.*, spent.total from {users} join spent on users.id = spent.user_id
        union all select user_id, 'none', 0 from {orders}"""
    tables = [
        ({"unique_id": "u", "relation_name": users}, [["ID", "int"], ["Full Name", "text"]]),
        ({"unique_id": "o", "relation_name": orders}, [["user_id", "int"], ["TOTAL", "int"]]),
    ]
    assert column_origins(sql, tables, dialect) == {
        "id": {("u", "ID"), ("o", "user_id")},
        "full name": {("u", "Full Name")},
        "total": {("o", "TOTAL")},
    }


USERS, ORDERS = source("users"), source("orders")
NODES = [node("model", "people", USERS), node("model", "old", ORDERS), node("test", "t", USERS)]


@pytest.mark.parametrize(
    ("select", "exclude", "default", "expected"),
    [
        ("", "", "", None),
        ("people", "", "", "people t users"),
        ("people", "t", "", "people users"),
        ("people orders", "", "", "orders people"),
        ("", "", "people", "people users"),
        ("", "users", "people", "people"),
        ("old", "", "people", "old orders"),
    ],
)
def test_which_nodes_a_plugin_selects(select, exclude, default, expected):
    manifest = order_of([USERS, ORDERS, *NODES], {}).manifest

    def dbt_ls(arguments):
        names = arguments[1:] or default.split()
        return {each["unique_id"] for each in (USERS, ORDERS, *NODES) if each["name"] in names}

    selections = Selections(tuple(select.split()), tuple(exclude.split()), bool(default), {}, ())
    selected, _ = selections.resolve(manifest, dbt_ls)
    assert (selected and " ".join(sorted(n.rpartition(".")[2] for n in selected))) == expected
