"""Which overrides at launch make a run one-off, and which of those send it to another place."""

import pytest
from msgspec.structs import replace

from meltano_dagster.load.plan.one_off import one_off_of
from meltano_dagster.load.plan.pipeline import Pipeline
from meltano_dagster.load.plan.settings_receipt import receipt_of
from meltano_dagster.load.request import LoadRequest, Overridden, StateKey
from meltano_dagster.load.stored.memory import LoadMemory, remember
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


def one_off(launched, loader, branch=None):
    [pair] = parse_blocks(launched.project, ["tap-shop", loader])
    forced = launched.inputs.forced_settings
    settings = frozenset((plugin, name) for plugin in forced for name in forced[plugin])
    overridden = Overridden(settings, frozenset(launched.inputs.forced_env))
    request = LoadRequest(pair, StateKey("usual"), overridden=overridden, branch=branch)
    return one_off_of(launched, request, Pipeline.resolve(launched.resolver, pair))


def kind(usual, launched, loader, *, has_run=True):
    if has_run:
        [pair] = parse_blocks(usual.project, ["tap-shop", loader])
        memory = LoadMemory(settings=receipt_of(Pipeline.resolve(usual.resolver, pair)))
        remember(usual.storage.ledger, "usual", lambda _: memory)
    found = one_off(launched, loader)
    return found and found.is_elsewhere


@pytest.mark.parametrize(
    ("loader", "settings", "expected"),
    [
        ("target-postgres", {"password": "second-word"}, USUAL),
        ("target-postgres", {"batch_size_rows": 5}, USUAL),
        ("target-postgres", {"database": "warehouse"}, USUAL),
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


@pytest.mark.parametrize(
    ("plugin", "settings", "expected"),
    [
        ("tap-shop", {"token": "second-word"}, USUAL),
        ("target-postgres", {"password": "second-word"}, USUAL),
        ("tap-shop", {"region": "us"}, ASIDE),
        ("target-postgres", {"database": "scratch"}, ELSEWHERE),
        ("target-postgres", {"host": "a-secret-host"}, ELSEWHERE),
    ],
)
def test_with_no_receipt_whatever_may_be_a_change_is_one(usual, plugin, settings, expected):
    launched = usual.with_settings(plugin, settings)
    assert kind(usual, launched, "target-postgres", has_run=False) is expected


@pytest.mark.parametrize(
    ("settings", "variables", "branch", "digest"),
    [
        ({"tap-shop": {"region": "us"}}, {}, None, "5ce9f6604c93ce32"),
        ({"target-files": {"destination": "scratch"}}, {}, None, "87f6f2ddc6dfb1ce"),
        ({}, {"SHOP_REGION": "us"}, None, "776c2bc30330d95d"),
        ({}, {}, "pr-1", "83bff311a90843c3"),
    ],
)
def test_progress_is_kept_under_the_digest_that_the_second_release_gave_it(
    usual, settings, variables, branch, digest
):
    inputs = replace(usual.inputs, forced_settings=settings, forced_env=variables)
    assert one_off(replace(usual, inputs=inputs), "target-files", branch).digest == digest
