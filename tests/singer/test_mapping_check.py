"""What the rules of masking make of some maps, for streams that they are given directly."""

import sys

import pytest
import yaml

from meltano_dagster.singer.catalog import Column
from meltano_dagster.singer.likeness import Twins
from meltano_dagster.singer.stream_maps import Globs, Shape, StreamMaps
from tests.support.environment import shared
from tests.support.masks import judged, stages

HIDE = {"email": None}
NAMES = ("id", "email", "start_date", "tags")
COLUMNS = tuple(Column(name, "string") for name in NAMES)


def maps(setting):
    return StreamMaps({"stream_maps": setting})


def shape(name, columns=NAMES, **more):
    return Shape(
        name, name, {column: {"type": "string"} for column in columns}, keys=["id"], **more
    )


SHOP = (shape("users"), shape("orders"))


def refusals(*settings, shapes=SHOP, **evidence):
    return judged(stages(*map(maps, settings), **evidence), shapes)


def held(*settings, **options):
    return {stream for each in refusals(*settings, **options) for stream in each.streams}


def after_a_load(setting, shapes):
    """What is remembered of a load of these streams."""
    [stage] = stages(maps(setting))
    assert judged([stage], shapes) == []
    return stage.evidence.now


@pytest.mark.parametrize(
    ("setting", "outputs"),
    [
        ({"other": None}, ["a-users"]),
        ({"a-*": "__NULL__"}, []),
        ({"__else__": None}, []),
        ({"__else__": None, "a-users": {}}, ["a-users"]),
        ({"*": None, "a-users": {}}, ["a-users"]),
        ({"a-users": {"__alias__": "b"}, "*": {}}, ["a-users"]),
        ({"copy": {"__source__": "a-users"}}, ["a-users", "copy"]),
        ({"copy": {"__source__": "a-*", "__alias__": "x"}, "a-users": None}, ["copy"]),
        ({"*": {"__alias__": "public-people"}}, ["public-people"]),
        ({"*": {"__alias__": "'two words'"}}, ["two words"]),
    ],
)
def test_streams_leave_under_the_names_that_the_sdk_gives_them(setting, outputs):
    assert maps(setting).outputs("a-users") == outputs


def test_only_the_last_matching_key_shapes_the_columns():
    setting = {"*": HIDE, "users": {"tags": None, "key": "id", "hash": "md5(id)"}}
    columns = {column.name: column.type for column in maps(setting).columns("users", COLUMNS)}
    assert list(columns) == ["id", "email", "start_date", "key", "hash"]
    assert (columns["key"], columns["hash"]) == ("string", "computed")


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ([{"people": HIDE}], "people"),
        ([{"orders": {}, "Users": HIDE}], "Users"),
        ([{"orders": {}, "USER*": HIDE}], "USER*"),
        ([{"orders": {}, "public-users": HIDE}], "public-users"),
        ([{"orders": {}, "public_users": HIDE}], "public_users"),
        ([{"orders": {}, "copy": {"__source__": "usres"}}], "copy"),
        ([{"copy": {"__source__": "users"}, "user": HIDE}], "user"),
        ([{"*": {"at": "1"}, "usres": HIDE}], "usres"),
        ([{"users": {"__alias__": "people"}}, {"users": HIDE}], "users"),
        ([{"users": {"__alias__": "people"}, "people": HIDE}], "people"),
        # Rules that match no column.
        ([{"users": {"e_mail": "__NULL__"}}], "e_mail"),
        ([{"users": {"phone": None}}], "phone"),
        ([{"users": {"emails": None, "email": "email"}}], "emails"),
        ([{"users": {"tags.name": None}}], "tags.name"),
        ([{"users": {"tags": {"name": None}}}], "tags"),
        ([{"users": {"Email": "'someone'"}}], "Email"),
        ([{"users": {"email_address": "fake.email()"}}], "email_address"),
        ([{"users": {"date": "'***'"}}], "date"),
        ([{"users": {"date_strat": "None"}}], "date_strat"),
        ([{"users": {"e_mail_address": "'nobody@example.com'"}}], "e_mail_address"),
        ([{"users": {"date": "'0000-00-00'"}}], "date"),
        ([{"users": {"tags.name": "'someone'"}}], "tags.name"),
        ([{"*": {"phone": "md5(_['phone']) if 'phone' in _ else None"}}], "phone"),
        ([{"users": {"phone": "sha256(record.get('phone', ''))"}}], "phone"),
        ([{"*": {"emial": None}}], "emial"),
        ([{"*": {"ssn": None}}], "ssn"),
        ([{"users": {"contact": "email", "email": None}}, {"users": HIDE}], "email"),
        ([{"users": {"mail": "'withheld'"}}], "mail"),
        ([{"users": {"contact": "fake.email()"}}], "contact"),
        ([{"users": {"startDate": "md5(start_date)"}}], "startDate"),
        ([{"users": {"tenant": "'acme'"}}], "tenant"),
        ([{"users": {"mail": None}, "orders": {"mail": "md5(email)"}}], "mail"),
        # Directives.
        *(([{"users": {"id": "id", typo: None}}], typo) for typo in ("__else_", "_else_", "else")),
        ([{"users": {"id": "id", "__ELSE__": None}}], "__ELSE__"),
        ([{"users": {"__fliter__": "id > 1"}}], "__fliter__"),
        ([{"users": {"__else__": "NULL"}}], "__else__"),
        ([{"users": {}, "__else_": None}], "__else_"),
        ([{"users": {}, "_else": None}], "_else"),
        ([{"users": "NULL"}], "users"),
        ([{"copy": {"__source__": "users", "__alias__": "'x'"}}], "__alias__"),
        # Rules that another key cancels.
        ([{"users": HIDE, "*": {"at": "1"}}], "email"),
        ([{"*": HIDE, "users": {"tags": None}}], "email"),
        ([{"*": HIDE, "users": {}}], "email"),
        ([{"*s": HIDE, "us*": {"tags": None}}], "email"),
        ([{"*": {"id": "id", "__else__": None}, "users": HIDE}], "__else__"),
        ([{"*": {"__filter__": "id > 1"}, "users": HIDE}], "__filter__"),
        ([{"*": {"tenant": "'acme'"}, "users": HIDE}], "tenant"),
        ([{"*": {"__alias__": "'raw_' + __stream_name__"}, "users": HIDE}], "__alias__"),
        ([{"users": None, "*": {"at": "1"}}], "users"),
        ([{"us*": None, "*": {"at": "1"}}], "us*"),
        ([{"*": HIDE, "copy": {"__source__": "users"}}], "copy"),
        ([{"users": {"__source__": "users", **HIDE}}], "users"),
        ([{"*": HIDE, "users": None, "copy": {"__source__": "users"}}], "copy"),
        # An `__else__` beside the keys, which drops no column and no stream that a glob matches.
        ([{"users": {"id": "id"}, "__else__": None}], "users"),
        ([{"users": {"id": "id", "tags": "tags", "h": "md5(email)"}, "__else__": None}], "users"),
        ([{"*": HIDE, "users": HIDE, "__else__": None}], "__else__"),
    ],
)
def test_a_slip_is_refused(settings, name):
    found = refusals(*settings)
    assert any(f"'{name}'" in each.reason for each in found), found


@pytest.mark.parametrize(
    "settings",
    [
        [{}],
        [{"__else__": None, "users": HIDE}],
        [{"__else__": None, "u*": HIDE, "users": {"email": "email"}, "orders": {}}],
        [{"*": {"email": "md5(_['email']) if 'email' in _ else None"}}],
        [{"users": {"_id": "str(id) + 'a'", "_start_date": "datetime.date.today()"}}],
        [{"users": {"hint": "email[0] + '***'", "first": "record.get('tags', [])[0]"}}],
        [{"users": {"label": "md5(tags['label'])", "user": "md5('user' + _.id)", "tags": None}}],
        [{"users": {"payload": "json.dumps(record)", "email": "md5(self)"}}],
        [{"*": HIDE, "__else__": None}],
        [{"*": None, "users": HIDE, "ord*": {}}],
        [{"*": HIDE, "users": {"email": "email"}}],
        [{"*": HIDE, "users": {"id": "id", "tenant": "'acme'", "ssn": None, "__else__": None}}],
        [{"*": HIDE, "users": None}],
        [{"users": HIDE, "*": {**HIDE, "_at": "1"}}],
        [{"*": {"code": "str(id)"}, "users": {**HIDE, "code": None}, "orders": {}}],
        [{"users": HIDE}, {"users": HIDE}],
        [{"users": {"email2": "email", "tag": "tags[0]", "date_start": "str(start_date)"}}],
        [{"users": {"Email": "email", "email_hash": "md5(email)", "hash_id": "md5(str(id))"}}],
        [{"users": {"_source": "'crm'", "__loaded_at": "1", "_sdc_deleted_at": None}}],
        [{"users": {"__filter__": "id > 1", "__key_properties__": ["id"]}}],
        [{"copy": {"__source__": "users", "emails": "id"}}, {"copy": {"emails": None}}],
        [{"users": None, "active": {"__source__": "users", "__filter__": "id > 1"}}],
        [{"users": HIDE, "pii": {"__source__": "users", "email": "email", "__else__": None}}],
        [{"*": {"id": "id", "__else__": None}, "people": HIDE}],
    ],
)
def test_a_sound_mapping_passes(settings):
    assert refusals(*settings) == []


@pytest.mark.parametrize("name", ["emial", "emaill", "mail"])
def test_a_hash_under_a_misspelt_name_holds_its_stream_back(name):
    assert held({"users": {name: "md5(email)"}}) == {"users"}


def test_likeness_stops_nothing():
    users = shape("users", ["id", "contact", "emails", "email"])
    setting = {"users": {"contract": "md5(str(id))", "email": None}}
    assert refusals(setting, shapes=[users, shape("user"), shape("users_2")]) == []


@pytest.mark.parametrize(
    "setting",
    [
        {"users": HIDE, "invoices": HIDE},
        {"*": {"tenant": "'acme'", "ssn": None}},
        {"Users": HIDE, "orders": {"startDate": "'never'"}},
    ],
)
def test_what_a_refusal_asks_to_have_listed_ends_it(setting):
    entries = [entry for each in refusals(setting) for entry in each.entries]
    assert refusals(setting, listed=entries) == []
    for needed in entries:
        assert refusals(setting, listed=set(entries) - {needed})


def test_only_the_streams_that_it_may_have_been_meant_for_are_held():
    shapes = [shape("people"), shape("orders", ["id", "total"]), shape("logs", ["id"])]
    totals = {"orders": {"total": None}}
    assert held({"users": HIDE, **totals}, shapes=shapes) == {"people", "logs"}
    assert held({"People": HIDE}, shapes=shapes) == {"people"}
    assert held({"people": {"mail": None}, **totals}, shapes=shapes) == {"people"}
    assert held({"people": {}, "logs": {}, "users": HIDE, **totals}, shapes=shapes) == {"people"}
    assert held({"users": HIDE, **totals}, shapes=shapes[1:2]) == {"orders"}


def test_an_allow_list_does_not_excuse_a_key_that_would_hide_more():
    allowed = {"id": "id", "email": "email", "__else__": None}
    assert held({"*": allowed, "usres": {**allowed, "email": "md5(email)"}}) == {"users", "orders"}


def test_a_glob_needs_its_column_in_one_stream_and_spelt_alike_in_all():
    shapes = [shape("orders", ["id", "email_sent"]), shape("users")]
    assert refusals({"*": HIDE}, shapes=shapes) == []
    [refusal] = refusals({"*": HIDE}, shapes=[*shapes, shape("staff", ["id", "E-Mail"])])
    assert (refusal.code, list(refusal.streams)) == ("misspelt-name", ["staff"])


def test_a_listed_key_or_rule_is_still_a_slip_beside_its_twin():
    assert held({"users": HIDE}, shapes=[shape("public-users")], listed=["users"])
    assert held({"*": HIDE}, shapes=[shape("users", ["Email"])], listed=["*.email"])


def test_a_column_may_be_named_like_a_directive():
    users = shape("users", ["__index_level_0__"])
    assert refusals({"users": {"__index_level_0__": None}}, shapes=[users]) == []


def test_a_stream_that_is_not_selected_cannot_leak():
    shapes = [shape("users", is_selected=False), shape("orders")]
    assert refusals({"users": {"emial": None}}, shapes=shapes) == []


def test_a_column_that_has_gone_stops_nothing_unless_a_new_one_passes():
    setting = {"*": HIDE}
    before = after_a_load(setting, SHOP)
    lacking = [shape("users", ["id"]), shape("orders", ["id"])]
    assert refusals(setting, shapes=lacking, before=before) == []
    renamed = [shape("users", ["id", "contact"], new_columns=frozenset({"contact"})), SHOP[1]]
    assert held(setting, shapes=renamed, before=before) == {"users"}
    assert held(setting, shapes=renamed, before=before, listed=["*.email"]) == {"users"}
    assert held(setting, shapes=renamed, before=before, listed=["users.contact"]) == set()


def test_a_stream_that_has_gone_stops_nothing_unless_a_new_one_passes():
    setting = {"users": HIDE}
    before = after_a_load(setting, SHOP)
    assert refusals(setting, shapes=SHOP[1:], before=before) == []
    renamed = [shape("people", ["id", "contact"], is_new=True), SHOP[1]]
    assert held(setting, shapes=renamed, before=before) == {"people"}


def test_a_glob_does_not_miss_a_stream_that_was_never_selected():
    setting = {"user*": HIDE}
    before = after_a_load(setting, [shape("users"), shape("users_old", is_selected=False)])
    shapes = [shape("users"), shape("staff", is_new=True)]
    assert refusals(setting, shapes=shapes, before=before) == []


@pytest.mark.parametrize(
    ("change", "is_sound"),
    [
        ({}, True),
        ({"tap_stream_name": "us*"}, False),
        ({"tap_stream_name": "Users"}, False),
        ({"field_id": "mail"}, False),
        ({"field_id": "home", "field_paths": ["street"]}, True),
        ({"field_id": "home", "field_paths": ["street", "geo/lat"]}, False),
        ({"when": [{"column": "id", "equals": 1}]}, True),
        ({"when": [{"column": "country", "equals": "fr"}]}, False),
    ],
)
def test_the_same_rules_hold_for_transform_field(change, is_sound):
    users = Shape("users", "users", {"id": {}, "email": {}, "home": {"properties": {"street": {}}}})
    rule = {"tap_stream_name": "users", "field_id": "email", "type": "HASH", **change}
    assert (judged(stages(StreamMaps({"transformations": [rule]})), [users]) == []) == is_sound


@pytest.mark.parametrize(
    ("key", "name", "are_twins"),
    [
        ("users", "public-users", True),
        ("public.users", "public-users", True),
        ("db-public-users", "public-users", True),
        ("OrderItems", "order_items", True),
        ("costumers", "customers", False),
        ("sales-users", "audit-users", False),
        ("items", "order_items", False),
        ("_users", "users", False),
    ],
)
def test_twins(key, name, are_twins):
    assert bool(Twins([(key, key)]).of(name)) == bool(Twins([(name, name)]).of(key)) == are_twins


def test_of_many_globs_only_those_that_may_match_are_tried(monkeypatch):
    globs, tried = Globs([f"shop-*_t{n}_?" for n in range(1000)]), []
    original = Globs._is
    monkeypatch.setattr(Globs, "_is", lambda *args: tried.append(args) or original(*args))
    assert globs.matching("shop-eu_t17_a") == [17]
    assert len(tried) == 1


def calls_of(work):
    count = 0

    def counting(*_):
        nonlocal count
        count += 1

    sys.setprofile(counting)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize("prefix", ["column", "absent"])
def test_the_work_is_linear_in_columns_and_rules(prefix):
    def work(size):
        setting = {"users": {f"{prefix}_{size}_{n}": None for n in range(size)}}
        users = shape("users", [f"column_{size}_{n}" for n in range(5 * size)])
        return calls_of(lambda: refusals(setting, shapes=[users]))

    assert work(400) < 5 * work(100)


def test_each_public_project_runs_or_is_asked_for_one_line():
    columns = ("id", "email", "first_name", "last_name", "ip_address", "reference", "date")
    columns += ("motif", "motif_parent", "gasDayStart", "code", "vistor_id")
    documents = [yaml.safe_load(p.read_text()) for p in shared("projects").glob("*/meltano.yml")]
    plugins = [p for each in documents for kind in each.get("plugins", {}).values() for p in kind]
    holders = [holder for plugin in plugins for holder in (plugin, *plugin.get("mappings", []))]
    settings = [s for holder in holders if (s := (holder.get("config") or {}).get("stream_maps"))]
    assert len(settings) >= 11
    for setting in settings:
        for streams in (list(setting), *([name, "others"] for name in setting)):
            shapes = [shape(name, columns) for name in streams]
            line = [entry for each in refusals(setting, shapes=shapes) for entry in each.entries]
            assert refusals(setting, shapes=shapes, listed=line) == []
