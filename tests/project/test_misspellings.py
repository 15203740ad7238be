import re

import pytest

from meltano_dagster.errors import ConfigurationError
from meltano_dagster.project.misspellings import SettingNames
from meltano_dagster.project.project import MeltanoProject

DECLARED = ["host", "start_date", "min_batch_size", "ssh_tunnel.username", "headers", "api_url"]


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("hots", "host"),
        ("startDate", "start_date"),
        ("start-date", "start_date"),
        ("strat_date", "start_date"),
        ("ssh_tunel.username", "ssh_tunnel"),
        ("ssh_tunnel.usernme", "ssh_tunnel.username"),
        ("stream_map.users.email", "stream_maps"),
        ("flatening_enabeld", "flattening_enabled"),
        *[(name, None) for name in DECLARED],
        ("host2", None),
        ("port", None),
        ("end_date", None),
        ("max_batch_size", None),
        ("ssh_tunnel.port", None),
        ("headers.hots", None),
        ("api_key", None),
    ],
)
def test_only_a_slip_is_a_near_miss(project, written, meant):
    project.tap["settings"] = [{"name": name} for name in DECLARED]
    miss = SettingNames(MeltanoProject(project.save().root).plugin("tap-shop")).near_miss(written)
    assert (miss and miss[1]) == meant


HIDE = ["*.*", "!users.email"]


def in_dev(**entry):
    return [{"name": "dev", "config": {"plugins": {"extractors": [{"name": "tap-shop", **entry}]}}}]


@pytest.mark.parametrize(
    ("of_tap", "of_project", "remedy"),
    [
        ({"selct": HIDE}, {}, "Did you mean 'select'?"),
        ({"config": {"select": HIDE}}, {}, "Move it beside `config`"),
        ({"confg": {"stream_maps": {}}}, {}, "Did you mean 'config'?"),
        ({"new_columns": "block"}, {}, "under the extractor's `annotations.dagster`"),
        ({"dagster": {"new_columns": "block"}}, {}, "under the extractor's `annotations`"),
        ({"anotations": {"dagster": {"mappings": ["hide"]}}}, {}, "Did you mean 'annotations'?"),
        ({"annotations": {"mappings": ["hide"]}}, {}, "`annotations.dagster`"),
        ({"annotations": {"dagster": [{"mappings": ["hide"]}]}}, {}, "must be a mapping"),
        ({"annotations": {"dagster": {"mapping": ["hide"]}}}, {}, "Did you mean 'mappings'?"),
        ({}, {"annotations": {"dagster": {"new_columns": "blok"}}}, "one of allow, warn, block"),
        ({}, {"environments": in_dev(Select=HIDE)}, "Did you mean 'select'?"),
        ({}, {"environments": in_dev(name="tap-shpo", select=HIDE)}, "Did you mean 'tap-shop'?"),
        ({}, {"environments": in_dev(annotations={"dagster": {"mappings": "hide"}})}, "Put `map"),
    ],
)
def test_a_slip_that_would_let_data_through_is_refused(project, of_tap, of_project, remedy):
    project.tap.update(of_tap)
    with pytest.raises(ConfigurationError, match=re.escape(remedy)):
        MeltanoProject(project.save(**of_project).root).plugin("tap-shop").raise_if_broken()


@pytest.mark.parametrize(
    ("of_tap", "of_project"),
    [
        ({"x-notes": {"select": HIDE}, "confg": {"host": "a"}}, {"shared": {"select": HIDE}}),
        ({"annotations": {"other-tool": {"mappings": []}, "dagster": {"shard": 2}}}, {}),
        ({"config": {"select": ["id", "name"]}}, {}),
        ({"config": {"select": HIDE}, "settings": [{"name": "select"}]}, {}),
        ({}, {"environments": in_dev(name="tap-gone", select=HIDE)}),
    ],
)
def test_any_other_unknown_key_stops_nothing(project, of_tap, of_project):
    project.tap.update(of_tap)
    assert MeltanoProject(project.save(**of_project).root).plugin("tap-shop").problem is None


def test_a_select_is_astray_in_a_loader(project):
    project.target["select"] = HIDE
    with pytest.raises(ConfigurationError, match="in the extractor's entry"):
        MeltanoProject(project.save().root).plugin("target-files").raise_if_broken()


def test_a_plugin_that_is_configured_beside_its_like_is_no_slip(project):
    [dev] = in_dev(select=HIDE)
    dev["config"]["plugins"]["extractors"].append({"name": "tap-shops", "select": HIDE})
    assert MeltanoProject(project.save(environments=[dev]).root).plugin("tap-shop").problem is None


def test_a_misspelt_select_loads_nothing(project):
    project.tap["selct"] = HIDE
    assert "'selct'" in project.save().cli("run", "tap-shop", "target-files", ok=False).stderr
    assert project.rows("users") == []
