import ensurepip
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from msgspec.structs import replace

from meltano_dagster.errors import InstallError
from meltano_dagster.plugins.environments import PluginEnvironment
from tests.support.environment import meltano, missing
from tests.support.hub import StandInHub
from tests.support.packages import git_repository, source_folder, wheel

pytestmark = pytest.mark.slow


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("UV_NO_CONFIG", "1")
    (root := tmp_path / "l'été project").mkdir()
    return root


def environment(root, *pip_args, python=None):
    return PluginEnvironment(
        root / ".meltano/utilities/tool", tuple(map(str, pip_args)), python, root
    )


def install(plugin, **options):
    """Return the commands that it took."""
    commands = []

    def run(command):
        commands.append(command)
        result = subprocess.run(command, cwd=plugin.project_root, capture_output=True, text=True)
        if result.returncode:
            raise InstallError(result.stderr)

    plugin.install(run, wait=lambda: time.sleep(0.01), **options)
    return commands


def output(plugin, command="tool"):
    return subprocess.check_output([plugin.bin / command], text=True).strip()


def installer(plugin):
    [record] = plugin.venv.glob("lib/*/site-packages/tool-*.dist-info/INSTALLER")
    return record.read_text().strip()


def test_it_installs_once_with_bytecode(root, monkeypatch):
    monkeypatch.delenv("UV_COMPILE_BYTECODE", raising=False)
    plugin = environment(root, wheel(root, "tool"))
    assert not plugin.is_current()
    install(plugin)
    assert list(plugin.venv.glob("lib/*/site-packages/__pycache__/tool.*.pyc"))
    assert output(plugin) == "tool 1.0"
    assert install(plugin) == []
    install(plugin, upgrade=True)
    assert list(plugin.venv.glob("lib/*/site-packages/__pycache__/tool.*.pyc"))
    assert not replace(plugin, pip_args=("other",)).is_current()
    assert not replace(plugin, python="python3").is_current()
    monkeypatch.setenv("UV_COMPILE_BYTECODE", "0")
    install(plugin, clean=True)
    assert not list(plugin.venv.glob("lib/*/site-packages/__pycache__/tool.*.pyc"))
    plugin.remove()
    plugin.remove()
    assert not plugin.directory.exists()


def test_requirements_constraints_and_several_packages(root):
    for name, version in [("tool", "1.0"), ("tool", "2.0"), ("extra", "1.0")]:
        wheel(root / "wheels", name, version)
    (root / "requirements.txt").write_text("tool\n")
    (root / "constraints.txt").write_text("tool<2\n")
    pip_url = "-r requirements.txt -c constraints.txt extra --no-index -f wheels -qU --no-cache-dir"
    plugin = environment(root, *pip_url.split())
    install(plugin, upgrade=True)
    assert installer(plugin) == "uv"
    assert (output(plugin), output(plugin, "extra")) == ("tool 1.0", "extra 1.0")


def test_an_editable_folder_stays_linked(root):
    plugin = environment(root, "-e", source_folder(root / "tool", "tool").name)
    install(plugin)
    source_folder(root / "tool", "tool", code="print('changed')")
    assert output(plugin) == "changed"


@pytest.fixture
def bundled_pip():
    debians = sysconfig.get_config_var("WHEEL_PKG_DIR")
    folder = Path(debians) if debians else Path(ensurepip.__file__).with_name("_bundled")
    return folder if folder.exists() else missing("this Python carries no wheel of pip")


def test_options_that_only_pip_has(root, monkeypatch, bundled_pip):
    links = json.dumps([str(bundled_pip)])
    (root / "uv.toml").write_text(f"no-index = true\nfind-links = {links}\n")
    monkeypatch.setenv("UV_CONFIG_FILE", str(root / "uv.toml"))
    plugin = environment(root, "--no-dependencies", "--no-index", wheel(root, "tool"))
    install(plugin)
    assert (output(plugin), installer(plugin)) == ("tool 1.0", "pip")


@pytest.mark.usefixtures("bundled_pip")
def test_a_project_that_installs_with_pip_needs_only_pips_index(root, monkeypatch):
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", wheel(root / "wheels", "tool").parent.as_uri())
    plugin = replace(environment(root, "tool"), with_pip=True)
    install(plugin)
    assert output(plugin) == "tool 1.0"


def test_a_forced_install_keeps_to_uvs_index(root, monkeypatch):
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("UV_FIND_LINKS", str(wheel(root.parent, "tool", python="<3.9").parent))
    plugin = environment(root, "tool")
    install(plugin, force=True)
    assert (output(plugin), installer(plugin)) == ("tool 1.0", "uv")


@pytest.mark.parametrize("pip_url", ["--editable={}", "-e 'tool @ {}'"])
def test_an_editable_repository_may_be_spelt_as_pip_allows(root, pip_url):
    url = git_repository(root.parent / "tool", "tool")
    plugin = environment(root, *shlex.split(pip_url.format(url)))
    install(plugin)
    assert (output(plugin), installer(plugin)) == ("tool 1.0", "uv")


def test_a_comment_in_the_python_version_file_is_no_version(root):
    (root / ".python-version").write_text(f"# As in production.\n{sys.executable}\n")
    install(environment(root, package := wheel(root, "tool")))
    assert environment(root, package, python=sys.executable).is_current()


@pytest.mark.parametrize("kind", ["git", "editable git", "folder", "index"])
def test_an_upgrade_takes_the_newest_and_a_clean_install_starts_afresh(root, kind):
    def publish(version):
        if kind == "index":
            return ["--no-index", "-f", wheel(root / "wheels", "tool", version).parent.name, "tool"]
        if kind == "folder":
            return [source_folder(root / "tool", "tool", version)]
        url = git_repository(root.parent / "tool", "tool", version)
        return [url] if kind == "git" else ["-e", f"{url}#egg=tool"]

    plugin = environment(root, *publish("1.0"))
    install(plugin)
    (plugin.venv / "mine").touch()
    publish("2.0")
    install(plugin, upgrade=True)
    assert (output(plugin), (plugin.venv / "mine").exists()) == ("tool 2.0", True)
    publish("3.0")
    install(plugin, clean=True)
    assert (output(plugin), (plugin.venv / "mine").exists()) == ("tool 3.0", False)


@pytest.mark.parametrize("option", ["upgrade", "clean"])
def test_a_failure_keeps_the_working_environment(root, option):
    plugin = environment(root, source_folder(root / "tool", "tool"))
    install(plugin)
    source_folder(root / "tool", "tool", "2.0", on_build="raise SystemExit('no compiler')")
    with pytest.raises(InstallError, match="no compiler"):
        install(plugin, **{option: True})
    assert plugin.is_current()
    assert output(plugin) == "tool 1.0"
    assert list(plugin.directory.iterdir()) == [plugin.venv]


def test_an_empty_pip_url_is_refused(root):
    with pytest.raises(InstallError, match="pip_url of 'tool' is empty"):
        install(environment(root))


def test_of_several_installs_at_once_only_one_does_the_work(root):
    plugin = environment(root, wheel(root, "tool"))
    with ThreadPoolExecutor(3) as pool:
        assert sorted(map(bool, pool.map(install, [plugin] * 3))) == [False, False, True]
    assert output(plugin) == "tool 1.0"


def test_a_killed_install_is_not_taken_for_good(root):
    building = root / "building"
    hang = f"import time; open({str(building)!r}, 'w'); time.sleep(60)"
    plugin = environment(root, source_folder(root / "tool", "tool", on_build=hang))
    script = """
import pathlib, subprocess, sys
from meltano_dagster.plugins.environments import PluginEnvironment
directory, source, root = map(pathlib.Path, sys.argv[1:])
PluginEnvironment(directory, (str(source),), None, root).install(subprocess.check_call, wait=print)
"""
    command = [sys.executable, "-c", script, plugin.directory, *plugin.pip_args, root]
    with subprocess.Popen(command, start_new_session=True) as installer:
        while not building.exists() and installer.poll() is None:
            time.sleep(0.02)
        os.killpg(installer.pid, signal.SIGKILL)
    assert not plugin.is_current()
    source_folder(root / "tool", "tool")
    install(plugin)
    assert output(plugin) == "tool 1.0"
    assert list(plugin.directory.iterdir()) == [plugin.venv]


@pytest.mark.parametrize("name", ["plain", "l'été project"])
def test_a_copy_or_one_without_its_interpreter_is_not_current(tmp_path_factory, root, name):
    (root := tmp_path_factory.mktemp("short") / name).mkdir()
    plugin = environment(root, wheel(root.parent, "tool"))
    install(plugin)
    (link := root.with_name("link")).symlink_to(root)
    assert environment(link, *plugin.pip_args).is_current()
    copy = environment(
        shutil.copytree(root, root.with_name("copy"), symlinks=True), *plugin.pip_args
    )
    assert not copy.is_current()
    (plugin.bin / "python").unlink()
    (plugin.bin / "python").symlink_to(root / "gone")
    assert not plugin.is_current()
    install(copy)
    assert output(copy) == "tool 1.0"


@pytest.mark.parametrize("credentials", ["me:hunter2", "hunter2"])
@pytest.mark.parametrize("pip_url", ["{}/tool-1.0-py3-none-any.whl", "git+{}/tool/.git"])
def test_no_credential_is_left_in_the_project(root, pip_url, credentials):
    served = root.with_name("served")
    wheel(served, "tool")
    git_repository(served / "tool", "tool")
    subprocess.run(["git", "update-server-info"], cwd=served / "tool", check=True)
    with StandInHub() as server:
        for path in filter(Path.is_file, served.rglob("*")):
            server.pages[f"/{path.relative_to(served)}"] = path.read_bytes()
        server.pages["/tool/.git/info/refs?service=git-upload-pack"] = server.pages[
            "/tool/.git/info/refs"
        ]
        plugin = environment(root, pip_url.format(server.url.replace("//", f"//{credentials}@")))
        install(plugin)
    assert output(plugin) == "tool 1.0"
    assert "hunter2" not in repr(plugin)
    files = [path for path in root.rglob("*") if path.is_file() and not path.is_symlink()]
    assert [path for path in files if b"hunter2" in path.read_bytes()] == []


def invoke_with_meltano(plugin, **settings):
    tool = {"name": "tool", "namespace": "tool", "pip_url": shlex.join(plugin.pip_args)}
    project = {"plugins": {"utilities": [{**tool, "python": plugin.python}]}, **settings}
    (plugin.project_root / "meltano.yml").write_text(json.dumps(project))
    command = [meltano(), "invoke", "tool"]
    return subprocess.check_output(command, cwd=plugin.project_root, text=True).strip()


@pytest.mark.parametrize("python", [None, sys.executable])
def test_meltano_reuses_our_environment(root, python):
    package = wheel(root, "tool")
    plugin = environment(root, package, "--no-index", python=python)
    install(plugin)
    package.unlink()  # So that installing again would fail.
    assert invoke_with_meltano(plugin) == "tool 1.0"


@pytest.mark.parametrize("backend", ["uv", "virtualenv"])
def test_we_reuse_the_environment_of_meltano(root, monkeypatch, backend):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    (root / ".python-version").write_text(f"{sys.executable}\n")
    plugin = environment(root, wheel(root.parent, "tool"))
    assert invoke_with_meltano(plugin, venv={"backend": backend}) == "tool 1.0"
    assert install(plugin) == []
    assert not environment(root.rename(root.with_name("moved")), *plugin.pip_args).is_current()


def test_threads_that_start_together_all_find_uv():
    script = """
import sysconfig, time
from concurrent.futures import ThreadPoolExecutor
from meltano_dagster.plugins.installer import uv_understands
sysconfig._CONFIG_VARS, sysconfig._CONFIG_VARS_INITIALIZED = None, False
fill = sysconfig._init_posix
sysconfig._init_posix = lambda table: (time.sleep(0.3), fill(table))
assert all(ThreadPoolExecutor(4).map(uv_understands, [["tool"]] * 4))
"""
    subprocess.run([sys.executable, "-c", script], check=True)
