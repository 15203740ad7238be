"""What the user's code gives the resource, beside what a launch gives it."""

import datetime as dt
from pathlib import Path

import dagster as dg
import pytest

from meltano_dagster import MeltanoResource, MeltanoStateIOManager, meltano_assets
from tests.support.dagster import config, failure, rows
from tests.support.project import STATE_ID

SECRET = "hunter2-$HOME-$Value"


@pytest.fixture
def run_own(project, instance):
    """Materialize the pair through a function of one's own."""
    project.inline("prepare")

    def run(resource=None, launch=None, job_config=None, ok=True, **arguments):
        @meltano_assets(project=project.root, extractor="tap-shop", loader="target-files")
        def shop(context: dg.AssetExecutionContext, singer: MeltanoResource):
            yield from singer.run(context=context, **arguments)

        def of_singer(options):
            return options and {"resources": {"singer": config(**options)["resources"]["meltano"]}}

        defs = dg.Definitions(
            assets=[shop],
            jobs=[dg.define_asset_job("load", config=of_singer(job_config))],
            resources={
                "singer": resource or MeltanoResource(),
                "meltano_state": MeltanoStateIOManager(),
            },
        )
        result = defs.resolve_job_def("load").execute_in_process(
            of_singer(launch), instance=instance, raise_on_error=False
        )
        assert result.success == ok, failure(result)
        return result

    return run


def everything_stored(project, instance, result):
    run = instance.get_run_by_id(result.run_id)
    records = [run, instance.get_job_snapshot(run.job_snapshot_id), *instance.all_logs(run.run_id)]
    files = [path for path in (project.root / ".meltano").rglob("*") if path.is_file()]
    return "".join(
        [*map(dg.serialize_value, records), *(f.read_text(errors="replace") for f in files)]
    )


def test_values_from_a_vault_reach_the_plugin_and_nothing_else(project, run_own, instance, capfd):
    other = "an-innocent-looking-value"
    project.tap["config"] |= {"greeting": "$GREETING", "say": ["ERROR $GREETING"]}
    project.save()
    settings = {"tap-shop": {"say": [f"ERROR bad {SECRET} {other}"], "login": {"word": SECRET}}}

    result = run_own(settings=settings, env={"GREETING": other})

    [call] = project.tap_calls()
    assert (call["config"]["login"], call["config"]["greeting"]) == ({"word": SECRET}, other)
    shown = everything_stored(project, instance, result) + capfd.readouterr().err
    assert "tap-shop | *****" in shown
    assert "hunter2" not in shown
    assert other not in shown
    assert project.bookmarks() == {"users": 3, "orders": 5}


def test_run_takes_dates_and_paths_as_text(project, run_own):
    since = dt.datetime(2024, 3, 1, tzinfo=dt.timezone.utc)
    run_own(settings={"tap-shop": {"since": since, "folder": Path("a/b")}})

    given = project.tap_calls()[0]["config"]
    assert (given["since"], given["folder"]) == ("2024-03-01T00:00:00+00:00", "a/b")


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"settings": {"api_key": SECRET}}, "`settings` go by plugin"),
        ({"settings": {"tap-shop": {"api_key": SECRET.encode()}}}, "of the type bytes"),
        ({"env": {"TOKEN": None}}, "TOKEN is a variable, so it must be text"),
    ],
)
def test_run_refuses_a_value_of_the_wrong_shape(project, run_own, given, cause):
    reason = failure(run_own(ok=False, **given))

    assert cause in reason
    assert "hunter2" not in reason


def test_a_stream_is_reported_after_one_that_it_depends_on_in_another_shard(project, run_own):
    first = {"orders": {"deps": ["target-files/tap-shop/users"]}}
    project.tap["annotations"] = {
        "dagster": {"shards": 2, "independent_streams": True, "streams": first}
    }
    wait = "until grep -q orders out/done 2>/dev/null; do sleep 0.05; done; sleep 0.5"
    project.write(
        "bin/late",
        f'#!/bin/sh\nsent=$(cat)\ncase "$sent" in *\'"stream": "users"\'*) {wait};; esac\n'
        'echo "$sent" | bin/target "$@"\necho "$sent" >> out/done\n',
    )
    project.target["executable"] = "bin/late"
    project.save().cli("prepare")

    assert list(rows(run_own())) == ["users", "orders"]


def test_run_can_refresh(run_own):
    run_own()

    assert rows(run_own()) == {"users": 0, "orders": 0}
    assert rows(run_own(full_refresh=True)) == {"users": 3, "orders": 5}


@pytest.mark.parametrize("place", ["resource", "call", "launch"])
def test_an_env_var_works_wherever_a_value_does(project, run_own, monkeypatch, place):
    for name, value in {"OUT": "out/elsewhere", "VAULT_TOKEN": SECRET, "SIZE": "7"}.items():
        monkeypatch.setenv(name, value)
    project.tap["settings"] = [{"name": "token", "sensitive": True}]
    project.save()
    tap = {"pages": {"size": dg.EnvVar.int("SIZE")}, "folders": [dg.EnvVar("OUT")]}
    values = {
        "settings": {"target-files": {"destination": dg.EnvVar("OUT")}, "tap-shop": tap},
        "env": {"TAP_SHOP_TOKEN": dg.EnvVar("VAULT_TOKEN")},
    }

    if place == "resource":
        run_own(MeltanoResource(**values))
    elif place == "call":
        run_own(**values)
    else:
        written = dg.RunConfig(resources={"it": MeltanoResource(**values)}).to_config_dict()
        run_own(launch=written["resources"]["it"]["config"])

    given = project.tap_calls()[0]["config"]
    assert given["token"] == SECRET
    assert (given["pages"], given["folders"]) == ({"size": 7}, ["out/elsewhere"])
    assert len(project.rows("users", "elsewhere")) == 3


def test_an_env_var_that_is_not_set_stops_the_run(project, run_own):
    resource = MeltanoResource(settings={"target-files": {"destination": dg.EnvVar("NOWHERE")}})

    assert "$NOWHERE, which is not set" in failure(run_own(resource, ok=False))
    assert project.tap_calls() == []


def test_a_token_in_code_is_taken_and_masked(project, run_own, capfd):
    project.tap["config"]["say"] = ["using $TAP_SHOP_TOKEN"]
    project.save()

    run_own(MeltanoResource(env={"TAP_SHOP_TOKEN": "t0ken-in-code"}))

    assert "tap-shop | using *****" in capfd.readouterr().err


def test_a_launch_adds_to_what_the_code_gives(project, run_own):
    project.document["environments"].append({"name": "prod"})
    project.save()
    coded = {"tap-shop": {"region": "eu", "tier": "gold"}}
    resource = MeltanoResource(environment="prod", settings=coded)

    run_own(resource, {"settings": {"tap-shop": {"tier": "tin"}}, "keep_usual_state": True})

    given = project.tap_calls()[0]["config"]
    assert (given["region"], given["tier"]) == ("eu", "tin")
    assert project.bookmarks("prod:tap-shop-to-target-files") == {"users": 3, "orders": 5}


@pytest.mark.parametrize("place", ["resource", "prefilled", "job", "call"])
def test_values_in_code_are_the_usual_config(project, run_own, place):
    values = {"settings": {"target-files": {"destination": "out/ours"}}}

    if place == "call":
        run_own(**values)
    elif place == "job":
        run_own(MeltanoResource(state_id_suffix="eu"), job_config=values, launch=values)
        assert project.bookmarks(f"{STATE_ID}:eu") == {"users": 3, "orders": 5}
        (project.root / "out/ours/users.jsonl").unlink()
        run_own(job_config=values)
    else:
        run_own(MeltanoResource(**values), launch=values if place == "prefilled" else None)

    assert len(project.rows("users", "ours")) == 3
    assert project.bookmarks(STATE_ID) == {"users": 3, "orders": 5}
