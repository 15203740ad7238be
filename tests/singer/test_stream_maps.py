import pytest
import yaml

from meltano_dagster.singer.catalog import Column, Stream
from meltano_dagster.singer.mapping_check import faults, near_miss
from meltano_dagster.singer.stream_maps import StreamMaps
from tests.support.environment import shared

HIDE = {"email": None}
COLUMNS = tuple(Column(name, "string") for name in ("id", "email", "start_date", "tags"))


def maps(setting):
    return StreamMaps({"stream_maps": setting})


def found(*settings, streams=("users", "orders"), columns=COLUMNS):
    catalog = [Stream(name, name, columns=columns) for name in streams]
    return {f.key: bool(f.advice) for f in faults(list(map(maps, settings)), catalog)}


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
    ("settings", "key"),
    [
        ([{"people": HIDE}], "people"),
        ([{"orders": {}, "Users": HIDE}], "Users"),
        ([{"orders": {}, "USER*": HIDE}], "USER*"),
        ([{"orders": {}, "public-users": HIDE}], "public-users"),
        ([{"orders": {}, "copy": {"__source__": "usres"}}], "usres"),
        ([{"copy": {"__source__": "users"}, "user": HIDE}], "user"),
        ([{"*": {"at": "1"}, "usres": HIDE}], "usres"),
        ([{"users": HIDE, "*": {"at": "1"}}], "users"),
        ([{"users": {"__alias__": "people"}}, {"users": HIDE}], "users"),
        ([{"users": {"e_mail": "__NULL__"}}], "e_mail"),
        ([{"users": {"emial": "md5(email)"}}], "emial"),
        ([{"users": {"Email": "'hidden'"}}], "Email"),
        ([{"*": {"emial": None}}], "emial"),
    ],
)
def test_a_slip_is_fatal(settings, key):
    assert found(*settings) == {key: True}


@pytest.mark.parametrize(
    "settings",
    [
        [{}],
        [{"__else__": None, "users": HIDE}],
        [{"*": HIDE, "users": {"id": "id"}}],
        [{"users": HIDE, "*": {**HIDE, "at": "1"}}],
        [{"users": {"email2": "email", "tag": "tags[0]", "date_start": "str(start_date)"}}],
        [{"users": {"Email": "email"}}],
        [{"users": {"emails": None, "id": "id", "__else__": None}}],
        [{"users": {"emails": None, "email": "email"}}],
        [{"users": {"phone": None, "__filter__": "id > 1", "__key_properties__": ["id"]}}],
        [{"copy": {"__source__": "users", "emails": "1"}}, {"copy": {"emails": None}}],
        [{"*": {"__alias__": "'raw_' + __stream_name__"}}, {"raw_users": HIDE}],
    ],
)
def test_a_sound_mapping_passes(settings):
    assert found(*settings) == {}


@pytest.mark.parametrize(
    "settings",
    [
        [{"users": HIDE, "invoices": HIDE}],
        [{"users": {}, "user": HIDE}],
        [{"us*": HIDE, "user": HIDE}],
        [{"*": {"__alias__": "'_'.join(['raw', __stream_name__])"}}, {"raw_users": HIDE}],
        [{}, {"named_by_another_mapper": HIDE}],
    ],
)
def test_a_key_that_may_serve_another_purpose_is_a_warning(settings):
    assert list(found(*settings).values()) == [False]


@pytest.mark.parametrize(
    ("key", "name", "is_near"),
    [
        ("users", "public-users", True),
        ("public.users", "public-users", True),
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
    assert near_miss(key, [name]) == (name if is_near else None)


def test_the_mappings_of_public_projects_pass_for_any_one_of_their_streams():
    columns = ("id", "email", "first_name", "last_name", "ip_address", "reference", "date")
    settings = [
        mapping["config"]["stream_maps"]
        for path in shared("projects").glob("*/meltano.yml")
        for mapper in yaml.safe_load(path.read_text()).get("plugins", {}).get("mappers", [])
        for mapping in mapper.get("mappings", [])
    ]
    assert len(settings) >= 9
    for setting in settings:
        for streams in (list(setting), *([name, "others"] for name in setting)):
            result = found(setting, streams=streams, columns=[Column(c, "") for c in columns])
            assert not any(result.values())
