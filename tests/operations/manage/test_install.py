import pytest

from tests.support.packages import git_repository, source_folder, wheel

pytestmark = pytest.mark.slow


def declare(project, plugin_type="utilities", **pip_urls):
    plugins = project.document["plugins"].setdefault(plugin_type, [])
    plugins += [{"name": k, "namespace": k, "pip_url": str(v)} for k, v in pip_urls.items()]
    return project.save()


def installed(project):
    return {path.parent.name for path in project.root.glob(".meltano/*/*/venv")}


def output(project, name):
    return project.cli("invoke", "--no-install", name).stdout.strip()


def test_choosing_by_type_name_and_schedule(project, tmp_path):
    package = wheel(tmp_path, "any")
    declare(project, "extractors", a=package, b=package, c=package)
    declare(project, "loaders", d=package)
    declare(project, e=package, f=package)
    project.save(
        jobs=[{"name": "job", "tasks": "e"}],
        schedules=[{"name": "daily", "job": "job", "interval": "@daily"}],
    )
    assert "no loader 'a'" in project.cli("install", "loader", "a", ok=False).stderr
    for words, expected in [
        ("extractors a b", "ab"),
        ("--plugin-type loader", "abd"),
        ("--schedule daily", "abde"),
        ("c", "abcde"),
        ("--parallelism=1", "abcdef"),
    ]:
        project.cli("install", *words.split())
        assert installed(project) == set(expected)


def test_a_repeat_upgrades_from_git_and_clean_starts_afresh(project, tmp_path):
    declare(project, greeter=git_repository(tmp_path / "repository", "greeter")).cli("install")
    assert output(project, "greeter") == "greeter 1.0"
    stray = project.write(".meltano/utilities/greeter/venv/stray", "")
    git_repository(tmp_path / "repository", "greeter", "2.0")
    project.cli("install")
    assert (output(project, "greeter"), stray.exists()) == ("greeter 2.0", True)
    project.cli("install", "--clean")
    assert (output(project, "greeter"), stray.exists()) == ("greeter 2.0", False)


@pytest.mark.parametrize(("backend", "installer"), [("uv", "uv"), ("virtualenv", "pip")])
def test_the_projects_venv_backend_chooses_the_installer(project, tmp_path, backend, installer):
    declare(project, greeter=wheel(tmp_path, "greeter")).save(venv={"backend": backend})
    project.cli("install")
    [record] = project.root.glob(".meltano/*/*/venv/lib/*/*/greeter-*.dist-info/INSTALLER")
    assert record.read_text().strip() == installer


def test_force_ignores_the_python_that_a_package_asks_for(project, tmp_path):
    declare(project, greeter=wheel(tmp_path, "greeter", python=">=3.99"))
    project.cli("install", ok=False)
    project.cli("install", "--force")
    assert output(project, "greeter") == "greeter 1.0"


def test_a_run_installs_what_is_missing_or_outdated(project):
    for version in ("1.0", "2.0"):
        wheel(project.root / "wheels", "greeter", version)
    declare(project, greeter="greeter==${VERSION} --no-index --find-links wheels")
    for version in ("1.0", "2.0"):
        result = project.cli("invoke", "greeter", env={"VERSION": version})
        assert result.stdout == f"greeter {version}\n"


def test_one_failure_stops_no_other_and_shows_its_reason(project, hub, tmp_path):
    broken = source_folder(
        tmp_path / "broken", "broken", on_build="raise SystemExit('no compiler')"
    )
    project.document["plugins"]["loaders"].append({"name": "target-gone"})
    declare(project, broken=broken, greeter=wheel(tmp_path, "greeter"))
    stderr = project.cli("install", "-p", "1", ok=False).stderr
    assert "no compiler" in stderr
    assert "could not be installed: target-gone, broken." in stderr
    assert installed(project) == {"greeter"}


def test_related_transforms_go_into_the_dbt_project(project, hub, tmp_path):
    project.write("package/dbt_project.yml", "name: tap_crm\n")
    hub.add("transforms", "tap-crm", pip_url="package", vars={"schema": "raw"})
    settings = [{"name": "project_dir", "value": "$MELTANO_PROJECT_ROOT/transform"}]
    hub.add("transformers", "dbt", pip_url=str(wheel(tmp_path, "dbt")), settings=settings)
    assert "has no dbt" in project.cli("add", "tap-crm", "--include-related").stderr
    project.cli("add", "transformer", "dbt", "--no-install")
    project.cli("install", "extractors", "--include-related")
    assert (list(project.entries("transforms")), installed(project)) == (["tap-crm"], {"dbt"})
    assert project.lines("transform/packages.yml")[1].strip() == "- local: ../package"
    assert "schema: raw" in project.lines("transform/dbt_project.yml")[-1]
