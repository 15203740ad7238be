"""What the check makes of a mapping, for streams that it is given directly."""

import pytest
import yaml

from meltano_dagster.singer.catalog import Column
from meltano_dagster.singer.likeness import SimilarNames
from meltano_dagster.singer.mapping_check import MappingCheck, malformed
from meltano_dagster.singer.stream_maps import Globs, Shape, StreamMaps
from tests.support.environment import shared

HIDE = {"email": None}
NAMES = ("id", "email", "start_date", "tags")
COLUMNS = tuple(Column(name, "string") for name in NAMES)


def maps(setting):
    return StreamMaps({"stream_maps": setting})


def shape(name, columns=NAMES, **more):
    return Shape(name, {column: {"type": "string"} for column in columns}, **more)


def faults(setting, shapes, **options):
    check = MappingCheck(maps(setting), **options)
    added = [fault for each in shapes for fault in check.add(each)]
    return [*malformed(check.maps), *added, *check.verdict()]


def found(*settings, streams=("users", "orders"), columns=NAMES, **more):
    """Each faulty rule, or else key, and whether it stops the run."""
    shapes, result = [shape(name, columns, **more) for name in streams], {}
    for setting in settings:
        for fault in faults(setting, shapes):
            name = fault.rule or fault.key
            result[name] = result.get(name) or fault.is_fatal
        shapes = [output for each in shapes for output in maps(setting).shapes(each)]
    return result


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
        ({"*": {"__alias__": "__stream_name__.split('-')[-1] + '_v2'"}}, ["users_v2"]),
        ({"*": {"__alias__": "f'raw_{__stream_name__[2:].upper()}'"}}, ["raw_USERS"]),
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
        ([{"orders": {}, "usres": {}, "__else__": None}], "usres"),
        # Rules that match no column.
        ([{"users": {"e_mail": "__NULL__"}}], "e_mail"),
        ([{"users": {"phone": None}}], "phone"),
        ([{"users": {"emails": None, "email": "email"}}], "emails"),
        ([{"users": {"tags.name": None}}], "tags.name"),
        ([{"users": {"tags": {"name": None}}}], "tags"),
        ([{"users": {"emial": "md5(email)"}}], "emial"),
        ([{"users": {"emails": "md5(email)"}}], "emails"),
        ([{"users": {"emal": "email[:2]"}}], "emal"),
        ([{"users": {"Email": "'someone'"}}], "Email"),
        ([{"users": {"email_address": "fake.email()"}}], "email_address"),
        ([{"users": {"date": "'***'"}}], "date"),
        ([{"users": {"date_strat": "None"}}], "date_strat"),
        ([{"users": {"email_addr": "md5(email)"}}], "email_addr"),
        ([{"users": {"e_mail_address": "'nobody@example.com'"}}], "e_mail_address"),
        ([{"users": {"date": "'0000-00-00'"}}], "date"),
        ([{"users": {"date": "start_date[:4] + '-**-**'"}}], "date"),
        ([{"users": {"tags.name": "'someone'"}}], "tags.name"),
        ([{"*": {"phone": "md5(_['phone']) if 'phone' in _ else None"}}], "phone"),
        ([{"users": {"phone": "sha256(record.get('phone', ''))"}}], "phone"),
        ([{"*": {"emial": None}}], "emial"),
        ([{"*": {"ssn": None}}], "ssn"),
        ([{"users": {"contact": "email", "email": None}}, {"users": HIDE}], "email"),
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
def test_a_slip_is_fatal(settings, name):
    assert found(*settings) == {name: True}


@pytest.mark.parametrize(
    "settings",
    [
        [{}],
        [{"__else__": None, "users": HIDE}],
        [{"__else__": None, "u*": HIDE, "users": {"email": "email"}, "orders": {}}],
        [{"*": {"email": "md5(_['email']) if 'email' in _ else None"}}],
        [{"users": {"_id": "str(id) + 'a'", "_start_date": "datetime.date.today()"}}],
        [{"users": {"deleted": "record.get('deleted', False)", "hint": "email[0] + '***'"}}],
        [{"users": {"label": "md5(tags['label'])", "user": "md5('user' + id)", "tags": None}}],
        [{"*": HIDE, "__else__": None}],
        [{"*": None, "users": HIDE, "ord*": {}}],
        [{"*": HIDE, "users": {"email": "email"}}],
        [{"*": HIDE, "users": {"id": "id", "__else__": None}}],
        [{"*": HIDE, "users": None}],
        [{"users": HIDE, "*": {**HIDE, "at": "1"}}],
        [{"*": {"tenant": "'acme'"}, "users": {**HIDE, "tenant": None}, "orders": {}}],
        [{"users": HIDE}, {"users": HIDE}],
        [{"users": {"email2": "email", "tag": "tags[0]", "date_start": "str(start_date)"}}],
        [{"users": {"Email": "email", "email_hash": "md5(email)", "hash_id": "md5(str(id))"}}],
        [{"users": {"client_id": "'client_123'", "date": "'2024-01-01'", "_source": "'crm'"}}],
        [{"users": {"__loaded_at": "datetime.datetime.now()", "_sdc_deleted_at": None}}],
        [{"users": {"__filter__": "id > 1", "__key_properties__": ["id"]}}],
        [{"copy": {"__source__": "users", "emails": "1"}}, {"copy": {"emails": None}}],
        [{"*": {"__alias__": "'raw_' + __stream_name__"}}, {"raw_users": HIDE}],
        [{"users": None, "active": {"__source__": "users", "__filter__": "id > 1"}}],
        [{"users": HIDE, "pii": {"__source__": "users", "email": "email", "__else__": None}}],
    ],
)
def test_a_sound_mapping_passes(settings):
    assert found(*settings) == {}


@pytest.mark.parametrize(
    "setting",
    [
        {"users": HIDE, "invoices": HIDE},
        {"users": {}, "user": HIDE},
        {"us*": HIDE, "user": HIDE},
        {"users": {"emails": None, "id": "id", "__else__": None}},
    ],
)
def test_what_does_nothing_and_lets_nothing_through_is_a_warning(setting):
    assert list(found(setting).values()) == [False]


def test_a_glob_needs_its_column_in_one_stream_only():
    shapes = [shape("orders", ["id", "email_sent"]), shape("users")]
    assert faults({"*": HIDE}, shapes) == []
    assert faults({"*": {"email": "'redacted'"}, "orders": {"email_sent": None}}, shapes) == []
    assert faults({"*": {"hash": "md5(email)"}, "orders": {"email_sent": None}}, shapes) == []
    [fault] = faults({"*": HIDE}, [*shapes, shape("staff", ["id", "Email"])])
    assert "Did you mean 'Email'?" in fault.advice


def test_shared_maps_may_drop_a_column_that_only_other_extractors_have():
    shapes = [shape("users", ["id", "email_address"])]
    assert not faults({"*": {"ssn": None}}, shapes, is_shared=True)[0].is_fatal
    assert faults({"*": HIDE}, shapes, is_shared=True)[0].is_fatal


def test_an_open_schema_may_have_any_column_but_a_misspelt_or_a_nested_one():
    assert found({"users": {"ssn": None, "date": None}}, is_open=True) == {}
    for name in ("emial", "tags.name", "__else_"):
        assert found({"users": {name: None}}, is_open=True) == {name: True}
    assert found({"*": {"ssn": None}, "users": HIDE}, is_open=True)["ssn"]


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize(
    ("name", "expression"),
    [
        ("email", None),
        ("email", "email_address[:2]"),
        ("email", "md5(_['email']) if 'email' in _ else None"),
        ("email_addr", "'redacted'"),
        ("phone_no", "'XXX-XXXX'"),
        ("profile", None),
        ("street", None),
        ("street", "'redacted'"),
    ],
)
def test_a_rule_misses_a_column_with_a_longer_name_or_in_an_object(name, expression, is_open):
    columns = {"email_address": {}, "phone_number": {}, "profile__ssn": {}}
    users = Shape("users", {**columns, "home": {"properties": {"street": {}}}}, is_open)
    [fault] = faults({"users": {name: expression}}, [users])
    assert (fault.rule, fault.is_fatal) == (name, True)


def test_a_new_column_may_share_a_word_with_one_that_passes():
    users = shape("users", ["account_number", "billing", "email_address"], is_open=True)
    rules = {"account": "'eu'", "billing_address": "billing['address']", "ip_address": None}
    assert faults({"users": rules}, [users]) == []
    assert faults({"users": {"email": None, "email_address": "email_address"}}, [users]) == []


def test_a_column_may_be_named_like_a_directive():
    assert found({"users": {"__index_level_0__": None}}, columns=["__index_level_0__"]) == {}


def test_a_slip_in_a_stream_that_is_not_selected_is_a_warning():
    assert found({"users": {"emial": None}}, is_selected=False) == {"emial": False}


def test_a_rename_inside_an_object_is_seen_after_flattening():
    profile = {"type": "object", "properties": {"mobile": {}}}
    users = Shape("users", {"profile": profile}, new_columns=frozenset({"profile.mobile"}))
    flat = StreamMaps({"flattening_enabled": True, "flattening_max_depth": 1}).shapes(users)
    before = {"*": {"": ["staff", "users"], "profile__phone": ["staff", "users"]}}
    shapes = [*flat, shape("staff", ["profile__phone"])]
    [fault] = faults({"*": {"profile__phone": None}}, shapes, before=before)
    assert "Did you mean 'profile__mobile'?" in fault.advice


def test_a_glob_does_not_miss_a_stream_that_was_never_selected():
    check = MappingCheck(maps({"user*": HIDE}))
    for each in (shape("users"), shape("users_old", is_selected=False)):
        check.add(each)
    shapes = [shape("users"), shape("staff", is_new=True)]
    assert faults({"user*": HIDE}, shapes, before=check.matches) == []


def test_a_flattened_property_can_be_dropped_only_by_a_later_plugin():
    users = Shape("users", {"profile": {"type": "object", "properties": {"phone": {}}}})
    setting = {"users": {"profile__phone": None}}
    flattening = StreamMaps({"flattening_enabled": True, "flattening_max_depth": 1})
    assert faults(setting, [users])[0].is_fatal
    assert faults(setting, flattening.shapes(users)) == []


@pytest.mark.parametrize(("expression", "is_flattened"), [("profile", True), ("self", False)])
def test_an_object_that_an_allow_list_passes_as_text_has_no_flattened_property_to_drop(
    expression, is_flattened
):
    users = Shape("users", {"profile": {"type": "object", "properties": {"phone": {}}}})
    allowed = {"users": {"profile": expression, "__else__": None}}
    first = StreamMaps(
        {"stream_maps": allowed, "flattening_enabled": True, "flattening_max_depth": 1}
    )
    found = faults({"users": {"profile__phone": None}}, first.shapes(users))
    assert {fault.is_fatal for fault in found} == (set() if is_flattened else {True})


@pytest.mark.parametrize(
    ("key", "name", "is_near"),
    [
        ("users", "public-users", True),
        ("public.users", "public-users", True),
        ("db-public-users", "public-users", True),
        ("costumers", "customers", True),
        ("customer_dsta", "customer_data", True),
        ("companies", "company", True),
        ("OrderItems", "order_items", True),
        ("analytics-users", "analytics-orders", False),
        ("sales-users", "audit-users", False),
        ("latest_RAPTOR_by_player", "latest_RAPTOR_by_team", False),
        ("orders", "order_items", False),
    ],
)
def test_near_misses(key, name, is_near):
    assert bool(SimilarNames([(key, key)]).like(name)) == is_near


def test_of_many_globs_only_those_that_may_match_are_tried(monkeypatch):
    globs, tried = Globs([f"shop-*_t{n}_?" for n in range(1000)]), []
    original = Globs._is
    monkeypatch.setattr(Globs, "_is", lambda *args: tried.append(args) or original(*args))
    assert globs.matching("shop-eu_t17_a") == [17]
    assert len(tried) == 1


def test_the_mappings_of_public_projects_pass_for_any_one_of_their_streams():
    columns = ("id", "email", "first_name", "last_name", "ip_address", "reference", "date")
    columns += ("motif", "motif_parent", "gasDayStart", "code", "vistor_id")
    documents = [yaml.safe_load(p.read_text()) for p in shared("projects").glob("*/meltano.yml")]
    plugins = [p for each in documents for kind in each.get("plugins", {}).values() for p in kind]
    holders = [holder for plugin in plugins for holder in (plugin, *plugin.get("mappings", []))]
    settings = [s for holder in holders if (s := (holder.get("config") or {}).get("stream_maps"))]
    assert len(settings) >= 11
    for setting in settings:
        for streams in (list(setting), *([name, "others"] for name in setting)):
            assert not any(found(setting, streams=streams, columns=columns).values())
