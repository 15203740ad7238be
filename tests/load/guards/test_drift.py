"""A change at the source is reported until it is accepted, and what is new can be held back."""

import json
import logging
import uuid

import dagster as dg
import pytest

from meltano_dagster import build_meltano_definitions
from meltano_dagster.load.request import LoadOptions, LoadRequest, Overridden, StateKey
from meltano_dagster.operations.run import run_block
from meltano_dagster.processes.cancellation import Cancellation
from meltano_dagster.project.blocks import parse_blocks
from meltano_dagster.project.project import MeltanoProject
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.workspace import Workspace
from tests.support.dagster import materialize
from tests.support.personal_data import EMAIL, set_source, stream, users
from tests.support.project import STATE_ID
from tests.support.unruly import MAPPED, PAIR

ACCEPT = ("accept", *PAIR[1:])
ORDERS = stream(total=5)


@pytest.fixture
def project(project):
    set_source(project, orders=ORDERS, users=users())
    return project


def annotated(project, **annotations):
    project.tap["annotations"] = {"dagster": annotations}
    return project.save()


def run(project, *more, **options):
    return project.cli(*PAIR, *more, **options).stderr


def test_what_has_vanished_or_been_retyped_is_reported_until_it_is_accepted(project):
    assert "warning" not in run(project)
    set_source(project, users=users(ssn=78, email_address=None))
    changes = [
        "users: `email_address` has vanished.",
        "users: `ssn` has changed from string to integer.",
        "orders: The extractor no longer has this stream.",
    ]
    for words in (PAIR, (*PAIR, "--dry-run", "--accept-changes"), (*ACCEPT, "--dry-run"), PAIR):
        stderr = project.cli(*words).stderr
        assert all(change in stderr for change in changes)
    assert "`meltano-dagster accept tap-shop target-files`" in stderr
    assert changes[0] in project.cli(*ACCEPT).stderr
    assert "warning" not in run(project)


def test_each_destination_and_state_id_accepts_for_itself(project):
    project.target.update(name="target-jsonl", variant="andyh1203")
    project.target["config"]["destination_path"] = "${FOLDER}"
    words = ("run", "tap-shop", "target-jsonl")
    project.save().cli(*words, env={"FOLDER": "raw"})
    set_source(project, orders=stream(), users=users())
    assert "vanished" in project.cli(*words, env={"FOLDER": "scratch"}).stderr
    project.cli(*words, "--accept-changes", env={"FOLDER": "scratch"})
    project.cli(*words, "--accept-changes", "--state-id-suffix=b", env={"FOLDER": "raw"})
    assert "vanished" not in project.cli(*words, env={"FOLDER": "scratch"}).stderr
    assert "vanished" in project.cli(*words, env={"FOLDER": "raw"}).stderr


@pytest.mark.parametrize(
    ("streams", "message"),
    [
        ({}, "has lost all of its streams"),
        ({"other": ORDERS}, "has lost all of its streams"),
        ({"orders": ORDERS}, "has lost the stream 'users', which its `select` names"),
        ({"orders": ORDERS, "users": users(id=None)}, "has lost the key of 'users' (id)"),
        ({"orders": ORDERS, "users": users(key=())}, "has lost the key of 'users' (id)"),
    ],
)
def test_a_broken_catalog_fails_the_run_until_it_is_accepted(project, streams, message):
    project.tap["select"] = ["users.*", "o*.*"]
    run(project.save())
    set_source(project, **streams)
    for attempt in (1, 2):
        assert message in run(project, ok=False)
        assert len(project.rows("users")) == 1
        assert len(project.rows("orders")) == (1 + attempt if "orders" in streams else 1)
    project.cli(*ACCEPT)
    run(project)


def test_accept_lifts_its_hold_although_another_stream_stays_held(project):
    project.add_mappings(mask={"orders": {"total": None}}).cli(*MAPPED)
    set_source(project, orders=stream(sum=5), users=users(key=()))
    accept = ("accept", *MAPPED[1:])
    assert f"`meltano-dagster {' '.join(accept)}`" in project.cli(*MAPPED, ok=False).stderr
    assert "accepted as they are now, but for orders" in project.cli(*accept, ok=False).stderr
    stderr = project.cli(*MAPPED, ok=False).stderr
    assert ("[renamed]" in stderr, "[key-lost]" in stderr) == (True, False)
    assert (len(project.rows("users")), len(project.rows("orders"))) == (2, 1)


@pytest.mark.parametrize("streams", [{}, {"orders": ORDERS}])
def test_with_nothing_remembered_a_bookmark_shows_that_a_stream_is_lost(project, streams):
    project.tap["select"] = ["users.*", "o*.*"]
    set_source(project.save(), **streams)
    state = {"singer_state": {"bookmarks": {"users": {"at": 1}}}}
    project.cli("state", "set", "--force", STATE_ID, json.dumps(state))
    for _ in range(2):
        assert "has lost" in run(project, ok=False)
    run(project, "--state-id-suffix=new")


def test_losing_all_that_a_run_is_for_fails_it_although_other_streams_remain(project):
    project.tap["select"] = ["u*.*", "s*.*"]
    set_source(project.save(), orders=ORDERS, users=users(), staff=users())
    run(project)
    set_source(project, orders=ORDERS, staff=users())
    el = ("el", *PAIR[1:], "--state-id", STATE_ID, "--select", "users")
    assert "such as the stream 'users'" in project.cli(*el, ok=False).stderr
    set_source(project, orders=ORDERS)
    assert "has lost all of its streams" in run(project, ok=False)


def test_a_first_load_with_no_column_of_the_source_fails(project):
    set_source(project, users=stream(id=None, _sdc_source_file="a.csv"))
    assert "not even its key" in run(project, ok=False)


@pytest.mark.parametrize(("policy", "is_said"), [("allow", False), (None, True)])
def test_what_is_new_is_loaded_and_said_once(project, policy, is_said):
    run(
        annotated(
            project, **dict.fromkeys(("new_columns", "new_streams") if policy else (), policy)
        )
    )
    set_source(project, orders=stream(total=5, card="4111"), users=users(), staff=users())
    project.tap["config"]["exit"] = 1
    run(project.save(), ok=False)
    del project.tap["config"]["exit"]
    stderr = run(project.save())
    assert ("orders: `card` is new." in stderr, "staff: It is new." in stderr) == (is_said,) * 2
    assert project.rows("orders")[-1]["card"] == "4111"
    assert project.rows("staff")
    assert "warning" not in run(project)
    set_source(project, orders=ORDERS, users=users(), staff=users())
    assert "`card` has vanished" in run(project)


@pytest.mark.parametrize("shards", [1, 2])
def test_block_loads_the_rest_and_leaves_the_new_out_until_it_is_accepted(project, shards):
    sharded = {"shards": shards, "independent_streams": True}
    run(annotated(project, new_columns="block", new_streams="block", **sharded))
    assert project.rows("users")[0]["email_address"] == EMAIL
    set_source(project, orders=stream(total=5, cárd="4111"), users=users(), staff=users())
    narrowed = {"TAP_SHOP__SELECT": '["users.*", "orders.total"]'}
    for words, env in [(PAIR, narrowed), (("el", *PAIR[1:]), {}), (PAIR, {})]:
        stderr = project.cli(*words, env=env).stderr
    assert "orders: `cárd` is new, and is left out." in stderr
    assert "staff: It is new, and is left out." in stderr
    assert project.rows("orders") == [{"id": 1, "total": 5}] * 4
    assert not project.rows("staff")

    run(project, "--accept-changes")
    assert project.rows("orders")[-1]["cárd"] == "4111"
    assert project.rows("staff")
    assert "warning" not in run(project)


def test_what_is_blocked_stops_waiting_once_it_is_excluded(project):
    run(annotated(project, new_columns="block", new_streams="block"))
    set_source(project, orders=stream(total=5, card="4111"), users=users(), staff=users())
    stderr = run(project)
    assert "To accept this, and load what is left out, run `meltano-dagster accept" in stderr
    assert "exclude it in the extractor's `select`" in stderr

    project.tap["select"] = ["*.*", "!orders.card", "!staff.*"]
    assert "warning" not in run(project.save())
    assert project.rows("orders")[-1] == {"id": 1, "total": 5}
    assert not project.rows("staff")


def test_a_blocked_column_is_deselected_for_a_tap_that_heeds_its_catalog(project):
    run(annotated(project, new_columns="block"))
    set_source(project, orders=stream(total=5, card="4111"), users=users())
    run(project)
    [orders, _] = json.loads((project.root / "given.json").read_text())["streams"]
    selected = {
        m["breadcrumb"][-1]: m["metadata"]["selected"]
        for m in orders["metadata"]
        if m["breadcrumb"]
    }
    assert selected == {"id": True, "total": True, "card": False}


def with_objects(**inner):
    """A stream with an object and a list of objects, each with these properties."""
    schema, key, record = stream()
    types = {name: stream(value=value)[0]["properties"]["value"] for name, value in inner.items()}
    each = {"type": "object", "properties": types, "required": list(inner)}
    schema["properties"] |= {"buyer": each, "lines": {"type": "array", "items": each}}
    return schema, key, {**record, "buyer": inner, "lines": [inner]}


@pytest.mark.parametrize("capabilities", [["discover", "catalog"], []])
def test_a_change_inside_an_object_is_reported_and_blocked(project, capabilities):
    project.tap["capabilities"] = capabilities
    set_source(project, orders=with_objects(city="Oslo", zip=1, fax="1"))
    run(annotated(project, new_columns="block"))
    set_source(project, orders=with_objects(city="Oslo", zip="1", ssn="078", home={"phone": "5"}))
    stderr = run(project)
    assert "`buyer.fax` has vanished" in stderr
    assert "`lines.zip` has changed from integer to string" in stderr
    assert "`buyer.ssn` is new, and is left out" in stderr
    assert "home.phone" not in stderr
    kept = {"city": "Oslo", "zip": "1"}
    assert project.rows("orders")[-1] == {"id": 1, "buyer": kept, "lines": [kept]}


def test_a_column_that_a_cached_catalog_lacks_is_new_too(project):
    project.tap["use_cached_catalog"] = True
    set_source(project, {"orders": ("orders", stream(sent_at="now"))}, orders=stream())
    assert "warning" not in run(annotated(project, new_columns="block"))
    set_source(project, orders=stream(sent_at="now", card="4111"))
    assert "`card` is new, and is left out" in run(project)
    assert project.rows("orders")[-1] == {"id": 1, "sent_at": "now"}
    assert "`card` is new, and is left out" in run(project)
    assert "`card` is new" in run(project, "--accept-changes")

    set_source(project, orders=stream(sent_at="now", card="4111", note="a"))
    stderr = run(annotated(project, new_columns="warn"))
    assert ("`note` is new." in stderr, "`card`" in stderr) == (True, False)
    assert project.rows("orders")[-1].keys() == {"id", "sent_at", "card", "note"}


def test_a_catalog_with_a_secret_in_a_description_is_not_cached(project):
    project.tap["use_cached_catalog"] = True
    project.tap["config"]["dsn"] = "host=db password=Zebra42Quokka"
    schema, key, record = stream(more={"description": "Read with Zebra42Quokka"})
    set_source(project, orders=(schema, key, record))
    run(project.save())
    stored = [path for path in project.root.glob(".meltano/**/*") if path.is_file()]
    assert not [path for path in stored if b"Zebra42Quokka" in path.read_bytes()]


def test_a_load_with_overrides_from_the_launchpad_is_compared_and_accepts_nothing(project):
    run(project)
    set_source(project, orders=stream(), users=users())
    usual, events = Workspace(MeltanoProject(project.root)), []
    [pair] = parse_blocks(usual.project, PAIR[1:])
    options = LoadOptions(accept_changes=True)
    overridden = Overridden(frozenset({("tap-shop", "region")}), frozenset())
    request = LoadRequest(pair, StateKey(STATE_ID), options, overridden=overridden)
    launched = usual.with_settings("tap-shop", {"region": "eu"})
    started = {"run_id": uuid.uuid4(), "trigger": "test"}
    with RunContext.start(launched, events.append, Cancellation(), **started) as context:
        run_block(context, request)
    assert "for this run alone" in str(events)
    assert "`total` has vanished" in run(project)


def test_a_change_of_select_and_a_subset_are_no_change_at_the_source(project):
    project.tap["select"] = ["users.*", "!users.ssn"]
    run(project.save())
    project.tap["select"] = ["*.*", "!users.profile"]
    assert "warning" not in run(project.save())

    set_source(project, orders=stream(), users=users())
    only_users = {"TAP_SHOP__SELECT_FILTER": '["users"]'}
    assert "vanished" not in run(project, "--accept-changes", env=only_users)
    assert "`total` has vanished" in run(project)


def test_a_catalog_or_a_select_for_one_run_reports_nothing_and_forgets_nothing(project):
    run(project)
    given = json.loads((project.root / "given.json").read_text())
    project.write("orders.json", json.dumps({"streams": given["streams"][:1]}))
    el = ("el", *PAIR[1:], "--state-id", STATE_ID)
    for words, env in [
        ((*el, "--catalog", "orders.json", "--accept-changes"), {}),
        (PAIR, {"TAP_SHOP__CATALOG": "orders.json"}),
        (PAIR, {"TAP_SHOP__SELECT": '["orders.id"]'}),
    ]:
        assert "has changed" not in project.cli(*words, env=env).stderr
    set_source(project, orders=stream())
    stderr = run(project)
    assert "`total` has vanished" in stderr
    assert "users: The extractor no longer has this stream." in stderr


def test_prepare_leaves_out_what_is_blocked_and_the_secret_in_a_description(project):
    project.tap["config"]["dsn"] = "host=db password=Zebra42Quokka"
    run(annotated(project, new_columns="block", new_streams="block"))
    schema, key, record = stream(total=5, card="4111")
    schema["properties"]["total"] = {"type": "integer", "description": "Read with Zebra42Quokka"}
    set_source(project, orders=(schema, key, record), staff=users())

    def prepared():
        project.cli("prepare")
        [path] = project.root.glob(".meltano/**/prepared.json")
        assert "Read with *****" in path.read_text()
        [pair] = json.loads(path.read_text())["pairs"].values()
        return {each["id"]: len(each["columns"]) for each in pair["streams"]}

    assert prepared() == {"orders": 2, "users": 4}
    project.cli(*ACCEPT)
    assert prepared() == {"orders": 3, "staff": 4}


def test_a_dry_run_stores_nothing(project):
    run(project, "--dry-run")
    assert not list(project.root.glob(".meltano/*.db"))


def test_the_command_that_a_warning_names_accepts_for_a_schedule(project):
    schedule = {"name": "nightly", "interval": "@daily", "extractor": "tap-shop"}
    project.save(schedules=[{**schedule, "loader": "target-files", "transform": "skip"}])
    project.cli("schedule", "run", "nightly")
    set_source(project, orders=stream(), users=users())
    assert "`meltano-dagster accept nightly`" in project.cli("schedule", "run", "nightly").stderr
    project.cli("accept", "nightly")
    assert "vanished" not in project.cli("schedule", "run", "nightly").stderr


def test_a_tap_with_no_catalog_is_compared_as_it_sends(project):
    project.tap["capabilities"] = ["state"]
    run(annotated(project, new_columns="block", new_streams="block"))
    set_source(project, orders=stream(card="4111"))
    stderr = run(project)
    for change in (
        "`total` has vanished",
        "`card` is new, and is left out",
        "users: The extractor",
    ):
        assert change in stderr
    assert project.rows("orders")[-1] == {"id": 1}
    assert "--accept-changes" in project.cli(*ACCEPT, ok=False).stderr

    set_source(project, staff=users())
    assert "the new stream 'staff'" in run(project, ok=False)
    assert not project.rows("staff")
    run(project, "--accept-changes")
    assert "warning" not in run(project)


@pytest.mark.parametrize("capabilities", [["discover", "catalog", "state"], ["state"]])
def test_a_variable_stream_may_be_empty_gone_or_shaped_otherwise(project, capabilities):
    project.tap["capabilities"] = capabilities
    set_source(project, users=users(), log_1=ORDERS, log_2=ORDERS, log_3=ORDERS)
    run(annotated(project, variable_streams=["log_*"]))
    empty = ({"type": "object", "properties": {}}, ["id"], {})
    set_source(project, users=users(), log_2=empty, log_3=stream(total="5", a=1), log_4=stream())
    assert "warning" not in run(project)
    assert project.rows("log_3")[-1] == {"id": 1, "total": "5", "a": 1}
    assert project.rows("log_4")
    if "catalog" in capabilities:
        assert len(project.rows("log_2")) == 1

    set_source(project, users=users(ssn=None), log_2=ORDERS)
    stderr = run(project)
    assert "`ssn` has vanished" in stderr
    assert not [line for line in stderr.splitlines() if "warning" in line and "log_" in line]


@pytest.mark.parametrize("away", [{}, {"log": stream(id=None)}])
def test_a_day_away_lifts_no_block_of_a_variable_stream(project, away):
    set_source(project, users=users(), log=ORDERS)
    run(annotated(project, variable_streams="log", new_columns="block", new_streams="block"))
    set_source(project, users=users(), **away)
    assert "warning" not in run(project)
    project.cli(*ACCEPT)
    set_source(project, users=users(), log=stream(total=5, card="4111"))
    assert "`card` is new, and is left out" in run(project)
    assert project.rows("log") == [{"id": 1, "total": 5}] * 2


@pytest.mark.parametrize("columns", [{}, {"_sdc_source_file": "a.csv"}])
def test_a_stream_that_has_lost_all_its_columns_is_not_to_be_accepted(project, columns):
    run(project)
    set_source(project, orders=stream(id=None, **columns), users=users())
    for stderr in (run(project, ok=False), run(project, ok=False), project.cli("prepare").stderr):
        assert "orders: It has no columns" in stderr
        assert "`variable_streams`" in stderr
        assert "accept" not in stderr.replace(str(project.root), "")
    assert (len(project.rows("users")), len(project.rows("orders"))) == (3, 1)


def test_a_column_that_is_null_all_day_has_not_changed(project):
    run(project)
    schema, key, record = users()
    schema["properties"] |= {"ssn": {"type": "null"}, "profile": {"type": "null"}}
    nulls = (schema, key, {**record, "ssn": None, "profile": None})
    for source in (nulls, users()):
        set_source(project, orders=ORDERS, users=source)
        assert "warning" not in run(project)

    set_source(project, orders=ORDERS, users=nulls)
    project.cli(*ACCEPT)
    set_source(project, orders=ORDERS, users=users())
    assert "has changed" not in run(project)
    set_source(project, orders=ORDERS, users=users(ssn=78))
    assert "`ssn` has changed from string to integer" in run(project)


def test_a_column_that_earlier_rows_lack_names_the_resync(project):
    project.tap["metadata"] = {"users": {"replication-key": "id"}}
    project.tap["select"] = ["*.*", "!users.ssn", "!orders.total"]
    run(project.save())
    project.tap["select"] = ["*.*"]
    stderr = run(project.save())
    assert "users: `ssn` is now selected." in stderr
    assert "`meltano-dagster resync tap-shop target-files users`" in stderr
    assert "`total`" not in stderr
    assert "warning" not in run(project)

    project.cli(*PAIR, env={"TAP_SHOP__SELECT": '["*.*", "!users.ssn"]'})
    assert "users: `ssn` is now selected." in run(project)
    assert "warning" not in run(project)

    set_source(project, orders=stream(total=5, tax=1), users=users(plan="free"))
    stderr = run(project)
    assert "`meltano-dagster resync tap-shop target-files users`" in stderr
    assert "all of this is loaded" in stderr


def test_a_new_state_id_takes_in_nothing_of_a_stream_that_it_holds_back(project):
    project.add_mappings(mask={"users": {"email_address": None}})
    project.cli(*MAPPED)
    set_source(project, orders=ORDERS, users=users(email_address=None, contact=EMAIL))
    for _ in range(2):
        project.cli(*MAPPED, "--state-id-suffix=new", ok=False)
    assert (len(project.rows("orders")), len(project.rows("users"))) == (3, 1)


def test_a_stream_that_the_first_load_held_back_is_not_new_once_it_is_mended(project):
    set_source(project, orders=ORDERS, users=stream(id=None, _sdc_source_file="a.csv"))
    run(annotated(project, new_columns="block", new_streams="block"), ok=False)
    set_source(project, orders=ORDERS, users=users())
    assert "warning" not in run(project)
    assert project.rows("users")[0]["email_address"] == EMAIL


def test_in_dagster_a_variable_stream_that_is_away_is_passed_over(project):
    set_source(project, users=users(), log_1=ORDERS, log_2=ORDERS)
    annotated(project, variable_streams=["log_*"]).cli("prepare")
    defs = build_meltano_definitions(project.root)
    materialize(defs)
    set_source(project, users=users(), log_2=stream(id=None))
    for _ in range(2):
        with dg.instance_for_test() as instance:
            result = materialize(defs, instance=instance)
            logged = instance.all_logs(result.run_id)
        assert [each.user_message for each in logged if each.level >= logging.WARNING] == []
    assert len(project.rows("users")) == 3
