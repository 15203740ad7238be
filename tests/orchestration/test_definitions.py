import os
import shutil
import socket
import subprocess
import sys
import warnings
from pathlib import Path

import dagster as dg
import pytest

from meltano_dagster import MeltanoProject, build_meltano_definitions
from meltano_dagster.orchestration.attributes import MeltanoProjectWarning
from tests.support.dagster import asset_keys, failure, materialize, run_job
from tests.support.environment import python_path, shared
from tests.support.project import Project


@pytest.mark.slow
def test_public_projects_load_as_published_and_only_read(tmp_path, monkeypatch):
    def forbidden(*_, **__):
        pytest.fail("loading started a process or used the network")

    folders = sorted(path.parent for path in shared("projects").glob("*/meltano.yml"))
    copies = [shutil.copytree(folder, tmp_path / folder.name) for folder in folders]
    files = set(tmp_path.rglob("*"))
    monkeypatch.setattr(subprocess.Popen, "__init__", forbidden)
    monkeypatch.setattr(socket.socket, "connect", forbidden)

    assert len(copies) == 15
    for root in copies:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", MeltanoProjectWarning)
            defs = build_meltano_definitions(root)
        dg.Definitions.validate_loadable(defs)
        project, jobs = MeltanoProject(root), defs.resolve_all_job_defs()
        shown = {job.metadata["meltano/job"].value for job in jobs if "meltano/job" in job.metadata}
        timed = {name for name, schedule in project.schedules.items() if schedule.cron}
        assert shown == set(project.jobs), root
        assert {each.metadata["meltano/schedule"].value for each in defs.schedules} == timed, root
    assert set(tmp_path.rglob("*")) == files


@pytest.mark.parametrize(
    ("annotations", "said"),
    [
        ({"dagster": {"onwers": ["team:a"]}}, "Did you mean 'owners'"),
        ({"dagstr": {"group": "a"}}, "Did you mean 'dagster'"),
        ({"dagster": {"shards": "four"}}, "whole number from 1 to 64"),
        ({"dagster": {"owners": ["nobody"]}}, "Invalid owner 'nobody'. Owner must"),
        pytest.param(
            {"dagster": {"tags": {"a b": "c"}}},
            "a b",
            # Dagster refuses the key on an asset, and has its own warning for it on a job.
            marks=pytest.mark.filterwarnings("ignore:Non-compliant tag keys"),
        ),
        ({"dagster": {"loaders": ["target-file"]}}, "Did you mean 'target-files'"),
        ({"dagster": {"automation": "0 0 31 2 *"}}, "0 0 31 2"),
        ({"dagster": {"backfill": {"cadence": "daily"}}}, "'start' is missing"),
        ({"dagster": {"backfill": {"cadence": "daily", "start": "0001-01-01"}}}, "1900 or later"),
        ({"dagster": {"tags": {f"dagster/kind/k{n}": "" for n in range(12)}}}, "ten kinds"),
        ({"dagster": {"pool": "two words"}}, "a name without spaces"),
        ({"dagster": {"pool": "a", "op_tags": {"dagster/concurrency_key": "b"}}}, "conflicts"),
        ({"dagster": {"deps": ["raw//orders"]}}, "a list of asset keys"),
        ({"dagster": {"deps": {"raw": "orders"}}}, "must be a list"),
        ({"dagster": {"freshness": {"warn_after": "2h"}}}, "'fail_after' is missing"),
        ({"dagster": {"freshness": {"fail_after": 60}}}, "such as 90m"),
        ({"dagster": {"freshness": {"fail_after": "1h", "warn_after": "1d"}}}, "shorter than"),
        ({"dagster": {"streams": ["users"]}}, "must be a mapping"),
        ({"dagster": {"streams": {"users": {"gruop": "a"}}}}, "Did you mean 'group'"),
    ],
)
def test_a_faulty_annotation_is_reported_with_its_line(project, define, annotations, said):
    project.tap["annotations"] = annotations
    with pytest.warns(MeltanoProjectWarning, match=rf"(?s)meltano.yml:\d+: .*{said}"):
        defs = define(prepare=False)

    dg.Definitions.validate_loadable(defs)
    assert asset_keys(defs) == {"target-files/tap-shop"}


def test_loading_needs_no_secret_even_in_strict_mode(project, define):
    project.document["env"]["TOKEN"] = "$NOT_ON_THIS_MACHINE"
    project.document["ff"] = {"strict_env_var_mode": True}
    defs = define(prepare=False)

    assert asset_keys(defs) == {"target-files/tap-shop"}
    assert "$NOT_ON_THIS_MACHINE" in failure(materialize(defs, ok=False))


def test_automation_by_annotation(project, define):
    project.tap["annotations"] = {"dagster": {"automation": "0 4 * * *"}}
    [spec] = define(prepare=False).resolve_all_asset_specs()

    assert spec.automation_condition == dg.AutomationCondition.on_cron("0 4 * * *", "UTC")


def test_two_projects_share_a_code_location(tmp_path):
    jobs = [{"name": "daily", "tasks": ["tap-shop target-files tool:one"]}]
    one, two = (Project(tmp_path / name).save(jobs=jobs) for name in ("one", "two"))
    defs = dg.Definitions.merge(
        build_meltano_definitions(one.root), build_meltano_definitions(two.root, prefix="two")
    )
    dg.Definitions.validate_loadable(defs)

    run_job(defs, "two_daily")
    assert (len(one.rows("users")), len(two.rows("users"))) == (0, 3)
    materialize(defs, [["target-files", "tap-shop"]])
    assert (len(one.rows("users")), len(two.rows("users"))) == (3, 3)


def test_projects_with_no_name_in_common_but_their_folders_need_no_prefix(tmp_path):
    one, two = (Project(tmp_path / name / "meltano") for name in ("one", "two"))
    two.tap["name"] = "tap-crm"
    defs = dg.Definitions.merge(*(build_meltano_definitions(p.save().root) for p in (one, two)))

    dg.Definitions.validate_loadable(defs)
    assert len(defs.sensors) == 2


def test_the_command_line_loads_no_dagster(project):
    result = project.cli("run", "tap-shop", "target-files", env={"PYTHONPROFILEIMPORTTIME": "1"})
    modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}

    assert "click" in modules
    assert "dagster" not in modules


@pytest.mark.slow
def test_dg_scaffolds_the_component_and_lists_its_assets(project, define, tmp_path):
    define()
    root = tmp_path / "warehouse"
    (root / "warehouse/defs").mkdir(parents=True)
    for name in ("warehouse/__init__.py", "warehouse/defs/__init__.py"):
        (root / name).touch()
    (root / "warehouse/definitions.py").write_text(
        "from pathlib import Path\n"
        "import dagster as dg\n"
        "defs = dg.load_from_defs_folder(path_within_project=Path(__file__).parent)\n"
    )
    (root / "pyproject.toml").write_text(
        '[project]\nname = "warehouse"\n[tool.dg]\ndirectory_type = "project"\n'
        '[tool.dg.project]\nroot_module = "warehouse"\n'
    )

    def run_dg(*arguments):
        result = subprocess.run(
            [Path(sys.executable).with_name("dg"), *arguments],
            cwd=root,
            env={
                **os.environ,
                "PYTHONPATH": python_path(root),
                "DAGSTER_DG_UPDATE_CHECK_ENABLED": "0",
            },
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    component = "meltano_dagster.MeltanoProjectComponent"
    run_dg("scaffold", "defs", component, "shop", "--project-path", project.root)

    assert f"type: {component}" in (root / "warehouse/defs/shop/defs.yaml").read_text()
    assert "target-files/tap-shop/orders" in run_dg("list", "defs", "--json")
