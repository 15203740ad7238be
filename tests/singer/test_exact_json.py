import pytest

from meltano_dagster.singer.exact_json import dump_json, parse_json


def test_long_decimals_compare_exactly():
    before, after = map(parse_json, ["1700000000.123456781", "1700000000.123456789"])
    assert before < after
    assert {"at": before} != {"at": after}
    assert before == parse_json("1700000000.123456781")


def test_a_number_that_a_float_can_hold_stays_one():
    assert type(parse_json("1700000000.5")) is float


@pytest.mark.parametrize("odd", ["NaN", "-Infinity", '"\\ud800"', '{"\\udc00": "\\u00e9"}'])
def test_what_only_python_writes_survives_beside_a_long_decimal(odd):
    text = f'{{"odd": {odd}, "at": 0.12345678901234567890}}'
    assert dump_json(parse_json(text)) == text


def test_the_depth_limit_is_exact():
    text = "[" * 100 + "1" + "]" * 100
    assert dump_json(parse_json(text)) == text
    with pytest.raises(ValueError, match="100 levels"):
        dump_json([parse_json(text)])


def test_an_absurd_exponent_is_a_value_error():
    with pytest.raises(ValueError, match="exponent"):
        parse_json("1e" + "9" * 30)
