import pytest

from meltano_dagster.singer.parents import ancestors_of


def catalog(*roots, **parents):
    def entry(name):
        own = {"parent-tap-stream-id": parents.get(name)}
        return {"tap_stream_id": name, "metadata": [{"breadcrumb": [], "metadata": own}]}

    return {"streams": [entry(name) for name in (*roots, *parents)]}


def partitioned_by(key):
    return {"bookmarks": {"notes": {"partitions": [{"context": {key: 1}}]}}}


@pytest.mark.parametrize(
    ("key", "parent"),
    [
        ("issue_id", "issues"),
        ("issueID", "Issues"),
        ("pullRequestNumber", "pull_requests"),
        ("company_gid", "companies"),
        ("branch", "branches"),
        ("deal_id", "deal"),
    ],
)
def test_a_partition_names_its_parent(key, parent):
    streams = catalog("notes", "labels", parent)
    assert ancestors_of(["notes"], streams, partitioned_by(key)) == {parent: "notes"}


@pytest.mark.parametrize("key", ["account_id", "id", "note_id", "_", ""])
def test_one_that_names_no_other_stream_holds_nothing_back(key):
    assert ancestors_of(["notes"], catalog("notes", "issues", "s"), partitioned_by(key)) == {}


@pytest.mark.parametrize("bookmark", [3, {"partitions": 3}, {"partitions": [3, {"context": 3}]}])
def test_nor_does_a_bookmark_of_another_shape(bookmark):
    state = {"bookmarks": {"notes": bookmark}}
    assert ancestors_of(["notes"], catalog("notes", "issues"), state) == {}


def test_declared_parents_are_followed_to_the_top_and_once_round_a_circle():
    streams = catalog("boards", notes="issues", issues="boards", a="b", b="a", lost="gone")
    assert ancestors_of(["notes", "lost"], streams, {}) == {"issues": "notes", "boards": "notes"}
    assert ancestors_of(["a"], streams, {}).keys() == {"a", "b"}
