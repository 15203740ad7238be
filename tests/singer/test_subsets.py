from meltano_dagster.load.guards.log_based import log_based_left_out
from meltano_dagster.load.plan.lineage import ancestors_of
from meltano_dagster.load.plan.shards import dealer, roots_of
from meltano_dagster.load.resume.resuming import bookmark_names
from meltano_dagster.singer.catalog import Stream
from meltano_dagster.singer.separability import Lineage


def test_a_subset_holds_all_of_the_log_based_streams_or_none():
    streams = [Stream(name, name, replication_method="LOG_BASED") for name in "ab"]
    streams += [Stream("c", "c"), Stream("d", "d", selected=False, replication_method="LOG_BASED")]
    assert log_based_left_out(streams, {"a", "c"}) == ["b"]
    assert log_based_left_out(streams, {"a", "b"}) == []
    assert log_based_left_out(streams, {"c"}) == []


def test_a_new_stream_has_one_shard_whoever_asks():
    assert list(map(dealer("edcba", {}, 3), "abcde")) == [0, 1, 2, 0, 1]
    assert {dealer("a", {}, 3)(f"new{n}") for n in range(20)} == {0, 1, 2}
    assert dealer("a", {}, 3)("new") == dealer("ab", {}, 3)("new")


def test_a_child_goes_with_its_root_and_takes_no_turn():
    assert list(map(dealer("abcd", {"a": "c", "new": "d"}, 3), [*"abcd", "new"])) == [1, 0, 1, 2, 2]


def test_a_shard_owns_no_name_that_another_stream_has_too():
    catalog = [Stream("a-users", "users"), Stream("a-orders", "orders"), Stream("b-users", "users")]
    assert bookmark_names(catalog) == {**{s.id: s.id for s in catalog}, "orders": "a-orders"}


def test_ancestors_are_followed_through_several_parents_and_round_a_circle_once():
    parents = {
        "notes": ["cards", "tags"],
        "cards": ["boards"],
        "boards": [],
        "a": ["b"],
        "b": ["a"],
    }
    ancestors = ancestors_of(parents)
    assert ancestors == {
        "notes": {"cards", "tags", "boards"},
        "cards": {"boards"},
        "a": {"b"},
        "b": {"a"},
    }
    family = dict.fromkeys(["notes", "cards", "tags"], "boards")
    assert roots_of(Lineage(ancestors)) == {**family, "b": "a"}
