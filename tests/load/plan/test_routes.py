"""What a route says of a stream's key and filters, after the maps on its way."""

import pytest

from meltano_dagster.load.guards.limits import limits_of, widened
from meltano_dagster.load.plan.pipeline import Pipeline
from meltano_dagster.load.plan.plan import Part
from meltano_dagster.load.plan.routes import Routes
from meltano_dagster.project.blocks import parse_blocks
from meltano_dagster.project.project import MeltanoProject
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.singer.catalog import Stream

KEY = "__key_properties__"


def routes(project, stream_maps, key=()):
    project.add_mappings(shape=stream_maps)
    workspace = Workspace(MeltanoProject(project.root))
    [pair] = parse_blocks(workspace.project, ["tap-shop", "shape", "target-files"])
    pipeline = Pipeline.resolve(workspace.resolver, pair)
    streams = [Stream("users", "users", key_properties=key)]
    return Routes.planned(pipeline, streams, streams, {})


@pytest.mark.parametrize(
    ("key", "stream_maps", "expected"),
    [
        (("id",), {"users": {"email": None}}, True),
        ((), {"u*": {KEY: ["email"]}}, True),
        ((), {"orders": {KEY: ["id"]}}, False),
        (("id",), {"users": {KEY: []}}, False),
        (("id",), {"log": {"__source__": "users", KEY: []}}, False),
    ],
    ids=["its own", "given", "given to another", "taken away", "taken from a copy"],
)
def test_a_stream_has_the_key_that_the_maps_in_force_leave_it(project, key, stream_maps, expected):
    [route] = routes(project, stream_maps, key)
    assert route.has_key is expected


def test_the_filter_of_a_copy_limits_its_stream_for_as_long_as_the_copy_is_made(project):
    def limits(**recent):
        found = routes(project, {"recent": recent} if recent else {"users": {}})
        return limits_of(found.pipeline, Part("", found, has_catalog=True))["users"]

    def filtered(condition):
        return limits(__source__="users", __filter__=condition)

    before = filtered("id > 5")
    assert widened(before, filtered("id > 2")) == "a `__filter__` may let more rows through"
    assert widened(before, limits(__source__="users")) == "a `__filter__` is gone"
    assert widened(before, filtered("id > 7")) is None
    assert widened(before, limits()) is None
