import json
import shutil

import pytest

from tests.support.environment import shared

FAULTY = """\
default_environment: dev
environments:
- name: dev
- name: prod
  env:
    API_TOKEN: swordfish-one
plugins:
  extractors:
  - name: tap-shop
    namespace: tap_shop
    executable: bin/tap
    settings_group_validation: [[key], [user, login.secret]]
    settings:
    - {name: key, sensitive: true}
    - {name: user}
    - {name: login.secret, sensitive: true}
    - {name: size, kind: integer}
    - {name: mode, kind: options, options: [{value: fast}]}
    config:
      user: ${NOBODY}
      size: swordfish-two
      mode: swordfish-three
      login: {secret: sword$FISHFOUR}
    metdata: {}
    annotations: {dagster: {loaders: [target-flies], shard: 2}}
  - name: tap-unlocked
    config: {url: 'https://me:swordfish-five@db.example', host: $NOWHERE}
  loaders:
  - {name: target-files, namespace: files, pip_url: ./absent}
jobs:
- name: sync
  tasks: [tap-sohp target-files, tap-shop target-files]
  annotations: {dagster: {after: [snyc]}}
schedules:
- {name: often, job: sync, interval: '@sometimes'}
- {name: lost, job: nothing, interval: '@daily'}
- {name: old, extractor: tap-shop, loader: target-gone, interval: '@daily'}
"""


def report(project, *options, **keywords):
    result = project.cli("check", "--format=json", *options, ok=None, **keywords)
    parsed = json.loads(result.stdout)
    assert (result.returncode, result.stderr) == (0 if parsed["ok"] else 1, "")
    return parsed


def places(findings):
    return [(finding["line"], finding["code"]) for finding in findings]


def messages(findings):
    return [finding["message"] for finding in findings]


def test_every_problem_at_once_with_its_line_and_no_secret(project):
    project.write("meltano.yml", FAULTY)
    before = project.files()
    found = report(project)
    assert places(found["errors"]) == [
        (9, "missing-setting"),
        (21, "setting"),
        (22, "setting"),
        (26, "unlocked"),
        (31, "job"),
        (35, "interval"),
        (36, "schedule"),
        (37, "schedule"),
    ]
    assert places(found["warnings"]) == [
        (6, "secret"),
        (9, "annotation"),
        (20, "unset-variable"),
        (23, "dollar-in-secret"),
        (24, "project"),
        (25, "project"),
        (27, "secret"),
        (27, "unset-variable"),
        (29, "not-installed"),
        (31, "annotation"),
    ]
    assert found["errors"][0]["message"].endswith("required setting user; or else key.")
    text = project.cli("check", ok=False).stdout
    assert "meltano.yml:31: error: In the job 'sync': the project has no plugin" in text
    assert text.endswith("8 errors, 10 warnings.\n")
    assert "fish" not in (text + json.dumps(found)).lower()
    assert project.files() == before
    assert not (project.root / ".meltano").exists()


def test_in_strict_mode_a_dollar_sign_in_a_secret_is_an_error(project):
    project.tap["config"]["password"] = "sword$FISHFOUR"
    project.save(ff={"strict_env_var_mode": True})
    found = report(project)
    assert [finding["code"] for finding in found["errors"]] == ["setting"]
    assert "FISH" not in json.dumps(found)


def test_exclusions_alone_select_nothing_and_every_command_says_so(project):
    project.cli("select", "tap-shop", "--exclude", "orders")
    [warning] = report(project)["warnings"]
    assert warning["message"].startswith("No stream of the extractor 'tap-shop' is selected")
    assert warning["message"] in project.cli("run", "tap-shop", "target-files").stderr
    assert "no stream selected" in project.cli("prepare").stdout


def test_a_project_that_cannot_be_read_is_a_finding_too(project):
    project.write("meltano.yml", "plugins:\n\textractors: []\n")
    assert places(report(project)["errors"]) == [(2, "unreadable")]


def test_required_settings_may_come_from_anywhere(project):
    project.tap["settings"] = [{"name": "token"}, {"name": "auth", "kind": "object"}]
    project.tap["settings_group_validation"] = [["token"], ["auth.user"]]
    project.target["settings"] = [{"name": "schema", "value": "$MELTANO_EXTRACT__LOAD_SCHEMA"}]
    project.target["settings_group_validation"] = [["schema"]]
    project.save()
    assert not report(project, env={"TAP_SHOP_TOKEN": ""})["ok"]
    assert report(project, "--strict", env={"TAP_SHOP_AUTH": '{"user": "me"}'})["ok"]
    pair = {"extractor": "tap-shop", "loader": "target-files", "interval": "@daily"}
    project.save(schedules=[{"name": "a", **pair, "env": {"TAP_SHOP_TOKEN": "$T"}}])
    assert report(project, "--strict")["ok"]


def test_a_parent_may_leave_settings_to_its_children(project):
    project.tap["settings_group_validation"] = [["region"]]
    child = {"name": "tap-eu", "inherit_from": "tap-shop", "config": {"region": "eu"}}
    project.document["plugins"]["extractors"].append(child)
    assert report(project.save(), "--strict")["ok"]


def test_what_a_job_cannot_start(project):
    project.tap["executable"] = "bin/gone"
    project.document["plugins"]["utilities"][0]["commands"]["one"] = "say $WHAT"
    project.save(jobs=[{"name": "sync", "tasks": "tap-shop target-files tool:one tool:tow"}])
    assert [code for _, code in places(report(project)["errors"])] == [
        "not-installed",
        "unset-variable",
        "job",
    ]


def test_an_annotation_that_would_do_nothing_is_a_warning(project):
    streams = {"ordres": {"lookback": "2h"}, "use*": {"lookback": 0}}
    project.tap["annotations"] = {"dagster": {"emptied_tables": True, "streams": streams}}
    hints = [each["hint"] for each in report(project.save())["warnings"]]
    assert hints == ["Did you mean 'orders'?", "Move it to where it applies: loaders."]


def test_patterns_and_mappings_are_held_against_the_catalog(project):
    project.tap["select"] = ["users.*", "ordres.*", "!users.emial"]
    project.add_mappings(hide={"users": {"emial": None}}, unused={"nothing": {}})
    found = report(project)
    assert [code for _, code in places(found["warnings"])] == ["unsettled-mappings"]

    project.save(jobs=[{"name": "sync", "tasks": "tap-shop hide target-files"}])
    found = report(project)
    assert [(each["code"], each["hint"].partition("?")[0]) for each in found["errors"]] == [
        ("select", "Did you mean 'email'"),
        ("select", "Did you mean 'orders'"),
        ("mapping", "Did you mean 'email'"),
    ]
    assert project.lines("meltano.yml")[found["errors"][0]["line"] - 1].strip() == "select:"
    refused = found["errors"][2]["code_in_runs"]
    assert f"[mapping, {refused}]" in project.cli("check", ok=False).stdout
    assert f"[{refused}]" in project.cli("run", "sync", "--dry-run", ok=False).stderr
    assert (project.tap_calls(), project.rows("users")) == ([], [])

    found = report(project, "--no-discover")
    assert found["ok"]
    assert "not checked for tap-shop: discovery is off" in found["notes"][0]["message"]


def test_a_malformed_mapping_shows_without_a_catalog(project):
    project.add_mappings(hide={"users": {"id": "id", "__else_": None}})
    project.save(jobs=[{"name": "sync", "tasks": "tap-shop hide target-files"}])
    for options in ([], ["--no-discover"]):
        assert [code for _, code in places(report(project, *options)["errors"])] == ["mapping"]


def test_a_catalog_that_cannot_be_had_is_said_to_be_unchecked(project):
    project.tap["select"] = ["users.*"]
    project.tap["config"] |= {"source": "gone.json", "say": ["hunter22"], "password": "$P"}
    [warning] = messages(report(project.save(), env={"P": "hunter22"})["warnings"])
    assert "was not checked" in warning
    assert "gone.json" in warning
    assert "hunter22" not in warning
    project.tap["pip_url"] = "./absent"
    assert messages(report(project.save())["notes"])[-1].endswith("tap-shop: not installed.")


def test_intervals_are_those_that_dagster_keeps(project):
    crons = ["0 0 * * 1#2", "0 0 31 2 *", "*/90 * * * *", "0 0 * * * *", "0 0 L * ?", "@WEEKLY"]
    schedules = [{"name": f"s{n}", "job": "j", "interval": cron} for n, cron in enumerate(crons)]
    project.tap["annotations"] = {"dagster": {"automation": "0 25 * * *", "verify": {"cron": "x"}}}
    found = report(project.save(jobs=[{"name": "j", "tasks": "tool:one"}], schedules=schedules))
    assert [text.split("'")[1] for text in messages(found["errors"])] == [crons[1], crons[3]]
    verify, automation = messages(found["warnings"])[:2]
    assert ("`verify`" in verify, "'0 25 * * *'" in automation) == (True, True)
    project.cli("schedule", "set", "s1", "--interval", crons[0])
    project.cli("schedule", "add", "new", "--job=j", "--interval", crons[1], ok=False)


@pytest.mark.parametrize(
    ("select", "overruled"),
    [
        (["*.*", "!users.e*", "users.email"], ["users.email"]),
        (["users.em*", "orders.*", "!*.e*"], ["users.em*"]),
        (
            ["users.profile.phone", "!users.profile", "orders.*", "!ord*"],
            ["users.profile.phone", "orders.*"],
        ),
        (["*.*", "users.*", "users.e*", "!users.e?", "!users.email", "!orders.*"], []),
        (["users.profile", "!users.profile.phone"], []),
    ],
)
def test_a_pattern_that_an_exclusion_overrules(project, select, overruled):
    project.tap["select"] = select
    found = report(project.save(), "--no-discover")
    assert [text.split("'")[1] for text in messages(found["warnings"])] == overruled


def from_the_hub(project, plugin_type, name, variant, **entry):
    """Add a plugin with its published definition, which the stand-in then runs as."""
    lines = (shared("hub") / "definitions.jsonl").read_text().splitlines()
    found = (json.loads(line)["definition"] for line in lines if f'"{name}"' in line)
    definition = next(d for d in found if (d["name"], d["variant"]) == (name, variant))
    project.write(f"plugins/{plugin_type}/{name}--{variant}.lock", json.dumps(definition))
    executable = "bin/tap" if plugin_type == "extractors" else "bin/target"
    entry = {"name": name, "variant": variant, "pip_url": "", "executable": executable, **entry}
    project.document["plugins"][plugin_type] = [entry]
    return project.save()


LOGIN = {"host": "db", "user": "me", "password": "$P", "database": "shop"}


@pytest.mark.parametrize(
    ("name", "variant", "config", "missing"),
    [
        ("tap-postgres", "meltanolabs", LOGIN, None),
        ("tap-postgres", "meltanolabs", {}, "host; or else sqlalchemy_url"),
        ("tap-mysql", "meltanolabs", LOGIN, None),
        ("tap-mysql", "meltanolabs", {"ssh_tunnel": {"host": "gate"}}, "ssh_tunnel.private_key"),
        ("tap-amplitude", "airbyte", {"airbyte_config": {"start_date": "2024-01-01"}}, None),
        ("tap-postgres", "airbyte", {}, "airbyte_config.host"),
    ],
)
def test_the_hub_is_not_believed_where_it_requires_too_much(
    project, name, variant, config, missing
):
    from_the_hub(project, "extractors", name, variant, config=config)
    errors = messages(report(project, env={"P": "hunter22"})["errors"])
    assert [missing in text for text in errors] == [True] if missing else errors == []


def test_mappings_are_checked_although_a_setting_is_said_to_be_missing(project):
    project.tap["settings_group_validation"] = [["token"]]
    project.add_mappings(hide={"users": {"emial": None}})
    found = report(project.save(jobs=[{"name": "sync", "tasks": "tap-shop hide target-files"}]))
    assert [code for _, code in places(found["errors"])] == ["missing-setting", "mapping"]


@pytest.mark.parametrize(
    ("name", "variant", "config", "level"),
    [
        ("target-snowflake", "meltanolabs", {}, "warnings"),
        ("target-snowflake", "meltanolabs", {"load_method": "append-only"}, "notes"),
        ("target-snowflake", "meltanolabs", {"load_method": "upsert"}, None),
        ("target-bigquery", "z3z1ma", {"project": "p", "dataset": "d"}, "warnings"),
        ("target-postgres", "meltanolabs", {}, None),
        ("target-jsonl", "andyh1203", {}, None),
    ],
)
def test_a_loader_that_appends_to_tables(project, name, variant, config, level):
    found = report(from_the_hub(project, "loaders", name, variant, config=config))
    levels = [k for k in ("warnings", "notes") for _, code in places(found[k]) if code == "appends"]
    assert levels == ([level] if level else [])


@pytest.mark.parametrize(
    ("config", "advice"),
    [
        ({}, "Set `upsert: true` and `denormalized: true` to"),
        ({"upsert": "true"}, "Set `denormalized: true` to"),
        ({"denormalized": True}, "Set `upsert: true` to"),
    ],
)
def test_the_advice_for_bigquery_has_all_that_it_takes_to_merge(project, config, advice):
    config = {"project": "p", "dataset": "d", **config}
    found = report(from_the_hub(project, "loaders", "target-bigquery", "z3z1ma", config=config))
    [hint] = [each["hint"] for each in found["warnings"] if each["code"] == "appends"]
    assert hint.startswith(advice)


def test_an_extractor_needs_a_loader_chosen_unless_it_has_state(project):
    project.document["plugins"]["loaders"].append(project.loader("target-other"))
    [warning] = report(project.save())["warnings"]
    assert warning["code"] == "no-loader"
    assert not (project.root / ".meltano").exists()
    project.cli("run", "tap-shop", "target-other")
    assert report(project, "--strict")["ok"]


def test_a_jobs_env_gives_settings_and_must_fit_its_options(project):
    project.tap |= {"settings": [{"name": "region"}], "settings_group_validation": [["region"]]}
    job = {"name": "sync", "tasks": "tap-shop target-files", "env": {"TAP_SHOP_REGION": "eu"}}
    assert report(project.save(jobs=[job]), "--strict")["ok"]
    project.tap["select"] = ["users.*"]
    job["env"]["TAP_SHOP_SOURCE"] = project.tap["config"]["source"]
    project.tap["config"]["source"] = "gone.json"
    assert report(project.save(), "--strict")["ok"]
    job["env"]["MELTANO_RUN_TIMEOUT"] = "soon"
    assert places(report(project.save())["errors"]) == [(len(project.lines("meltano.yml")), "job")]


def test_a_misspelt_setting_is_a_warning_here_and_in_the_run(project):
    own = {"name": "target-files", "config": {"default_target_shema": "scratch"}}
    project.save(environments=[{"name": "dev", "config": {"plugins": {"loaders": [own]}}}])
    [warning] = report(project)["warnings"]
    assert warning["hint"].startswith("Did you mean 'default_target_schema'?")
    assert "default_target_shema" in project.lines("meltano.yml")[warning["line"] - 1]
    assert warning["message"] in project.cli("run", "tap-shop", "target-files").stderr
    project.target["settings"] = [{"name": "default_target_shema"}]
    assert report(project.save(), "--strict")["ok"]


# The errors and the warnings, but for what is not installed. The copies hold no dbt projects.
REAL_FINDINGS = {
    "ArisK-5+modern-data-stack-meltano": ("", "22:dbt-project 27:unset-variable 28:unset-variable"),
    "AutoIDM+shopify2athena": ("6:unlocked", ""),
    "Barsik-sus+nba-monte-carlo": (
        "32:unlocked 82:unlocked 105:schedule",
        "20:no-loader 20:missing-setting 44:dbt-project",
    ),
    "DouweM+pixbyt": ("", "17:unset-variable"),
    "EJOOSTEROP+mimodast": (
        "16:unlocked 143:unlocked 175:unlocked 182:unlocked 193:unlocked 198:unlocked",
        "16:no-loader 54:no-loader 59:unset-variable 61:unset-variable 74:secret "
        "113:no-loader 118:unset-variable 167:unlocked 171:unlocked",
    ),
    "GendarmerieNationale+barometre-numerique-etl": (
        "6:unlocked 195:unlocked 203:unlocked 207:unlocked 218:unlocked",
        "213:unlocked",
    ),
    "MeltanoLabs+meltano-map-transform": (
        "7:unlocked 13:unlocked 28:unlocked",
        "7:unsettled-mappings 10:unsettled-mappings 45:secret",
    ),
    "MeltanoLabs+tap-github": ("", ""),
    "MeltanoLabs+target-postgres": ("", "79:secret"),
    "Widen+dagster-meltano-example": ("30:unlocked", ""),
    "linuxfoundation+lfx-v1-sync-helper": ("12:missing-setting 66:missing-setting", ""),
    "matsonj+nba-monte-carlo": ("", "24:dbt-project"),
    "pnadolny13+meltano_example_implementations": (
        "5:unlocked 20:unlocked 32:unlocked",
        "24:unlocked 27:unlocked 29:unlocked",
    ),
    "quantile-development+dagster-meltano": ("21:unlocked", ""),
    "stkbailey+homelab": ("63:unlocked", ""),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", REAL_FINDINGS)
def test_real_projects(project, name):
    project.root = shutil.copytree(shared("projects") / name, project.root.with_name("real"))
    found = report(project, "--no-discover")
    summary = [
        " ".join(f"{line}:{code}" for line, code in places(found[level]) if code != "not-installed")
        for level in ("errors", "warnings")
    ]
    assert tuple(summary) == REAL_FINDINGS[name]
    assert all((project.root / each["file"]).is_file() for each in found["warnings"])


def test_a_retention_that_no_run_would_follow_is_an_error(project):
    [error] = report(project.save(retention={"days": 0}))["errors"]
    assert "`retention.days` must be" in error["message"]
    assert error["line"] == len(project.lines("meltano.yml"))


def test_an_exclusion_that_has_missed_its_column_is_one_error(project):
    project.tap["select"] = ["*.*", "!users.emial", "!staff.*"]
    found = report(project.save())
    [error], [warning] = messages(found["errors"]), messages(found["warnings"])
    assert "'!users.emial' matches no column" in error
    assert "!staff.*" in warning
