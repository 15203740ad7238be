import datetime as dt
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meltano_dagster.project.setting import Kind, Setting
from meltano_dagster.project.yaml.read import MAX_DEPTH
from meltano_dagster.settings.casting import as_text, cast, post_process

NUMBERS = st.integers() | st.floats(allow_nan=False, allow_infinity=False)
JSON = st.recursive(
    st.none() | st.booleans() | NUMBERS | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner),
    max_leaves=6,
)
VALUES = {
    Kind.BOOLEAN: st.booleans(),
    Kind.INTEGER: st.integers(),
    Kind.DECIMAL: NUMBERS,
    Kind.ARRAY: st.lists(JSON, max_size=3),
    Kind.OBJECT: st.dictionaries(st.text(max_size=4), JSON, max_size=3),
    Kind.STRING: st.text(),
    Kind.PASSWORD: st.text(),
}
DATE = Setting("start", Kind.DATE)


@pytest.mark.parametrize("kind", VALUES)
@given(data=st.data())
def test_a_value_survives_being_a_variable(kind, data):
    setting, value = Setting("name", kind), data.draw(VALUES[kind])
    assert json.dumps(cast(setting, as_text(setting, value))) == json.dumps(value)


@given(st.sampled_from([Kind.ARRAY, Kind.OBJECT]), st.data())
def test_a_python_literal_means_the_same_as_its_json(kind, data):
    value = data.draw(VALUES[kind])
    assert cast(Setting("name", kind), f" {value!r}\n") == value


@pytest.mark.parametrize(
    ("kind", "types"),
    [
        (Kind.BOOLEAN, {bool}),
        (Kind.INTEGER, {int}),
        (Kind.DECIMAL, {int, float}),
        (Kind.ARRAY, {list}),
        (Kind.OBJECT, {dict}),
    ],
)
@given(text=st.text("01-.e[]{}():,'\"\\\0 naj", max_size=8))
def test_any_text_fits_or_is_refused_in_fixed_words(kind, types, text):
    def outcome(text):
        try:
            return type(cast(Setting("name", kind), text))
        except ValueError as error:
            return str(error)

    assert outcome(text) in {*types, outcome("hunter2")}


@pytest.mark.parametrize(
    "text", ["[" * 200 + "]" * 200, "[" * 100_000, json.dumps([{"a." * 200: 1}])], ids=len
)
def test_deep_nesting_is_refused(text):
    with pytest.raises(ValueError, match=r"limit|JSON array"):
        cast(Setting("name", Kind.ARRAY), text)


def test_nesting_up_to_the_limit_is_taken():
    text = "[" * (MAX_DEPTH - 1) + "]" * (MAX_DEPTH - 1)  # The config itself is one level.
    assert cast(Setting("name", Kind.ARRAY), text) == json.loads(text)


@given(st.datetimes(dt.datetime(1000, 1, 1), timezones=st.none() | st.just(dt.timezone.utc)))  # noqa: DTZ001
def test_iso_dates_are_passed_on_as_written(moment):
    for text in (moment.isoformat(), moment.isoformat(" "), moment.date().isoformat()):
        assert post_process(DATE, text) == text


def test_a_relative_date_counts_back_from_now():
    # As in Meltano it has no zone, so it is within a day of UTC.
    parsed = dt.datetime.fromisoformat(post_process(DATE, "30 days ago"))
    age = dt.datetime.now(dt.timezone.utc) - parsed.replace(tzinfo=dt.timezone.utc)
    assert abs(age - dt.timedelta(days=30)) < dt.timedelta(days=1)


@pytest.mark.parametrize("text", ["01/02/2024", "1.2.24", "01-02-2024 10:00", "24-01-25"])
def test_a_date_that_could_be_read_two_ways_is_refused(text):
    with pytest.raises(ValueError, match="YYYY-MM-DD"):
        post_process(DATE, text)


@pytest.mark.parametrize(
    ("text", "date"),
    [
        ("2024", "2024-01-01T00:00:00"),
        ("2024-03", "2024-03-01T00:00:00"),
        ("March 2024", "2024-03-01T00:00:00"),
        ("20240105T101010Z", "20240105T101010Z"),
    ],
)
def test_no_part_of_a_written_date_is_taken_from_today(text, date):
    assert post_process(DATE, text) == date
