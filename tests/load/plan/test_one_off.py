"""Which overrides at launch make a run one-off, and which of those send it to another place."""

from dataclasses import replace

import pytest

from meltano_dagster.load.plan.one_off import one_off_of
from meltano_dagster.load.plan.pipeline import Pipeline
from meltano_dagster.load.request import LoadRequest
from meltano_dagster.project.blocks import parse_blocks
from meltano_dagster.project.project import MeltanoProject
from meltano_dagster.runtime.workspace import Workspace

USUAL, ASIDE, ELSEWHERE = None, False, True
URL = "postgresql://me:{}@{}/warehouse"


@pytest.fixture
def usual(project):
    project.tap["settings"] = [{"name": "token", "sensitive": True}, {"name": "region"}]
    secrets = [{"name": name, "sensitive": True} for name in ("password", "host", "sqlalchemy_url")]
    postgres = {"namespace": "target_postgres", "pip_url": "meltanolabs-target-postgres"}
    config = {"host": "db", "database": "warehouse", "password": "first-word"}
    project.document["plugins"]["loaders"] += [
        {"name": "target-postgres", **postgres, "settings": secrets, "config": config},
        {
            "name": "target-url",
            "inherit_from": "target-postgres",
            "config": {"sqlalchemy_url": URL.format("first-word", "db")},
        },
    ]
    project.document["plugins"]["extractors"].append(project.extractor("tap-shop-eu"))
    return Workspace(MeltanoProject(project.save().root))


def kind(usual, launched, loader):
    [pair] = parse_blocks(usual.project, ["tap-shop", loader])
    pipeline = Pipeline.resolve(launched.resolver, pair)
    one_off = one_off_of(launched, LoadRequest(pair, None, usual=usual), pipeline)
    return one_off and one_off.is_elsewhere


@pytest.mark.parametrize(
    ("loader", "settings", "expected"),
    [
        ("target-postgres", {"password": "second-word"}, USUAL),
        ("target-postgres", {"batch_size_rows": 5}, USUAL),
        ("target-postgres", {"add_record_metadata": False}, ASIDE),
        ("target-postgres", {"database": "scratch"}, ELSEWHERE),
        ("target-postgres", {"host": "a-secret-host"}, ELSEWHERE),
        ("target-url", {"sqlalchemy_url": URL.format("second-word", "db")}, USUAL),
        ("target-url", {"sqlalchemy_url": URL.format("first-word", "other")}, ELSEWHERE),
        ("target-files", {"batch_size_rows": 5}, ELSEWHERE),
    ],
)
def test_a_loaders_settings(usual, loader, settings, expected):
    assert kind(usual, usual.with_settings(loader, settings), loader) is expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("TAP_SHOP_TOKEN", USUAL),
        ("SHOP_API_TOKEN", USUAL),
        ("TAP_SHOP_EU_REGION", USUAL),
        ("DBT_TARGET", USUAL),
        ("TAP_SHOP_REGION", ASIDE),
        ("TAP_SHOP_UNDECLARED", ASIDE),
        ("SHOP_REGION", ASIDE),
        ("TARGET_FILES_UNDECLARED", ELSEWHERE),
    ],
)
def test_a_variable(usual, name, expected):
    launched = replace(usual, inputs=replace(usual.inputs, forced_env={name: "something-else"}))
    assert kind(usual, launched, "target-files") is expected
