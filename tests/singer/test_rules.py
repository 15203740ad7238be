import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meltano_dagster.errors import ConfigurationError
from meltano_dagster.singer import rules
from meltano_dagster.singer.catalog import streams_of
from tests.conformance.probe import build_catalog, selection

STREAMS = {"users": ["id!", "name", "blob?", "address/city"], "db.orders": ["id!", "total"]}
PATTERNS = st.lists(
    st.builds(
        "{}{}{}".format,
        st.sampled_from(["", "!"]),
        st.sampled_from(["*", "users", "db\\.orders", "db*", "none"]),
        st.sampled_from(["", ".*", ".id", ".name", ".blob", ".address.city", ".t*"]),
    ),
    max_size=5,
)


def selected(patterns):
    catalog = build_catalog(STREAMS)
    rules.apply_rules(catalog, rules.select_rules(patterns))
    return catalog


@given(PATTERNS, st.randoms())
def test_the_order_of_patterns_does_not_matter(patterns, random):
    assert selected(patterns) == selected(random.sample(patterns, len(patterns)))


@given(PATTERNS)
def test_a_selected_stream_has_its_key_and_never_what_is_unsupported(patterns):
    for paths in selection(selected(patterns)).values():
        assert "id" in paths
        assert "blob" not in paths


@given(PATTERNS, st.sets(st.sampled_from(list(STREAMS))))
def test_narrowing_only_takes_streams_away_and_changes_a_copy(patterns, keep):
    catalog = selected(patterns)
    before = copy.deepcopy(catalog)
    narrowed = rules.narrowed(catalog, keep)
    assert selection(narrowed) == {k: v for k, v in selection(before).items() if k in keep}
    assert {s.id for s in streams_of(narrowed) if s.selected} == set(selection(narrowed))
    assert catalog == before


def test_patterns_that_match_nothing_are_named():
    patterns = ["users.name", "users.nmae", "user.*", "!users.address.city", "db\\.orders"]
    unmatched = rules.unmatched_patterns(build_catalog(STREAMS), patterns)
    assert unmatched == ["users.nmae", "user.*"]


def test_a_glob_in_a_schema_replaces_and_adds_no_property():
    catalog = build_catalog(STREAMS)
    rules.apply_schema(catalog, {"db*": {"t*": {"type": "number"}, "new": {"type": "boolean"}}})
    assert catalog["streams"][1]["schema"]["properties"] == {
        "id": {"type": "string"},
        "total": {"type": "number"},
        "new": {"type": "boolean"},
    }


def test_a_schema_must_be_a_mapping():
    with pytest.raises(ConfigurationError, match=r"users\.id"):
        rules.apply_schema(build_catalog(STREAMS), {"users": {"id": "string"}})
