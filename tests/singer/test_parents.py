from meltano_dagster.load.subsets import resumed_from
from meltano_dagster.singer.catalog import Stream


def resuming(name, **more):
    return Stream(name, name, replication_key="updated_at", **more)


def test_a_child_resumes_from_each_selected_ancestor_that_has_a_bookmark():
    streams = [resuming("orgs", selected=False), resuming("boards"), Stream("lists", "lists")]
    parents = {"notes": "cards", "cards": "lists", "lists": "boards", "boards": "orgs"}
    assert resumed_from([*streams, resuming("cards")], parents) == {
        "notes": ["cards", "boards"],
        "cards": ["boards"],
        "lists": ["boards"],
    }


def test_a_circle_is_followed_once_and_an_unknown_parent_not_at_all():
    parents = {"a": "b", "b": "a", "c": "c", "d": "gone"}
    assert resumed_from(map(resuming, "abcd"), parents) == {"a": ["b"], "b": ["a"]}
