import pytest
from hypothesis import given
from hypothesis import strategies as st

from meltano_dagster.errors import ConfigurationError
from meltano_dagster.settings.expansion import MAX_CHARACTERS, expand, without_references

NAMES = st.sampled_from(["A", "AB", "A_1", "B"])
VARIABLES = st.dictionaries(NAMES, st.text("AB${}\\ x", max_size=6))
# A piece is a form and a name. Plain text never ends in what could start or escape a reference.
PIECES = st.lists(
    st.tuples(st.sampled_from(["${%s}", "$%s-", "\\$%s-", "\\${%s}", "%s", "$ %s", "$$-%s"]), NAMES)
)


def meaning(form, name, variables):
    if form in ("${%s}", "$%s-"):
        return variables.get(name, "") + "-" * form.endswith("-")
    return (form % name).removeprefix("\\")


@given(PIECES, VARIABLES)
def test_each_piece_expands_on_its_own_and_only_once(pieces, variables):
    unset = []
    text = expand("".join(form % name for form, name in pieces), variables, unset.append)
    assert text == "".join(meaning(form, name, variables) for form, name in pieces)
    assert unset == [n for form, n in pieces if form in ("${%s}", "$%s-") and n not in variables]


@given(st.text().filter(lambda text: "$" not in text), VARIABLES)
def test_text_without_a_dollar_sign_is_unchanged(text, variables):
    assert expand(text, variables, pytest.fail) == without_references(text) == text


@given(VARIABLES, st.none() | st.booleans() | st.integers())
def test_values_expand_at_any_depth_and_keys_do_not(variables, other):
    value = {"$A": [{"k": "${A}"}, other]}
    expanded = expand(value, variables, lambda _: None)
    assert expanded == {"$A": [{"k": variables.get("A", "")}, other]}
    assert value == {"$A": [{"k": "${A}"}, other]}


def test_a_lower_case_name_needs_braces():
    assert expand("$name ${name}", {"name": "x"}, pytest.fail) == "$name x"


def test_expansion_stops_at_its_limit():
    half = {"A": "x" * (MAX_CHARACTERS // 2)}
    assert len(expand("$A$A", half, pytest.fail)) == MAX_CHARACTERS
    with pytest.raises(ConfigurationError, match="limit"):
        expand(["$A"] * 3, half, pytest.fail)
