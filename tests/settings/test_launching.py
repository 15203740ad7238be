"""The variables that a plugin is started with."""

import json

import pytest

RUN = ("run", "tap-shop", "target-files")
LONG = {f"key_{number}": str(number % 10) * 60_000 for number in range(20)}


@pytest.mark.parametrize("place", ["meltano.yml", ".env"])
def test_long_settings_reach_the_plugin_and_stop_no_other(project, place):
    project.tap["settings"] = [{"name": name} for name in LONG]
    if place == ".env":
        project.write(".env", "".join(f"TAP_SHOP_{k.upper()}={v}\n" for k, v in LONG.items()))
    else:
        project.tap["config"].update(LONG)
    project.save().cli(*RUN, "tool:one")
    assert LONG.items() <= project.tap_calls()[0]["config"].items()
    assert len(project.rows("users")) == 3
    variable = project.cli("invoke", "--print-var=TAP_SHOP_SOURCE", "tap-shop").stdout
    assert variable.startswith("TAP_SHOP_SOURCE=source.json\n")


def test_very_many_settings_reach_the_plugin(project):
    keys = {f"{'long_' * 80}{number}": 1 for number in range(3000)}
    project.tap["config"]["keys"] = keys
    project.write("meltano.yml", json.dumps(project.document))
    project.cli(*RUN)
    assert project.tap_calls()[0]["config"]["keys"] == keys


def test_a_utility_has_only_variables_so_too_long_a_one_is_named(project):
    project.document["plugins"]["utilities"][0]["config"] = {"text": "x" * 140_000}
    stderr = project.save().cli("run", "tool:one", ok=False).stderr
    assert "_TEXT has 140," in " ".join(stderr.split())


@pytest.mark.slow
def test_debug_reaches_a_plugin_on_the_singer_sdk(example):
    discover = ("invoke", "tap-spreadsheets", "--discover")
    assert "DEBUG" not in example.cli(*discover).stderr
    assert "DEBUG" in example.cli("--log-level=debug", *discover).stderr
