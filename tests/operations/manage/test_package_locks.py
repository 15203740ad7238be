"""`lock --packages`, the installs that follow it, and a project that moves."""

import base64
import hashlib
import json
import shutil
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.packages import git_repository, source_folder, wheel
from tests.support.project import Project

pytestmark = pytest.mark.slow

LOCK = "plugins/utilities/greeter.packages.txt"
PASSWORD = "hunter2hunter2"


class _PrivateFiles(SimpleHTTPRequestHandler):
    def do_GET(self):
        expected = base64.b64encode(f"me:{self.server.password}".encode()).decode()
        if self.headers["Authorization"] == f"Basic {expected}":
            return super().do_GET()
        self.send_response(401)
        self.send_header("WWW-Authenticate", 'Basic realm="index"')
        return self.end_headers()

    def do_HEAD(self):
        self.send_error(405)

    def log_message(self, *_):
        pass


class Index(ThreadingHTTPServer):
    """A package index that asks for a password. It has `greeter`, which needs `helper`."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), partial(_PrivateFiles, directory=folder))
        self.folder, self.password = folder, PASSWORD
        self.url = f"http://me:${{INDEX_PASSWORD}}@127.0.0.1:{self.server_port}"
        self.publish("helper", "1.0")
        self.publish("greeter", "1.0", requires=["helper"])

    def publish(self, name, version, **options):
        return wheel(self.folder / name, name, version, **options)


@pytest.fixture
def index(tmp_path, monkeypatch):
    monkeypatch.setenv("UV_NO_CACHE", "1")
    monkeypatch.setenv("UV_NO_CONFIG", "1")
    monkeypatch.setenv("INDEX_PASSWORD", PASSWORD)
    with Index(tmp_path / "index") as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def declare(project, pip_url, index=None, **keys):
    pip_url = f"{pip_url} --index-url {index.url}" if index else pip_url
    greeter = {"name": "greeter", "namespace": "greeter", "pip_url": pip_url, **keys}
    project.document["plugins"]["utilities"] = [greeter]
    return project.save()


def packages(project):
    records = project.root.glob(".meltano/utilities/greeter/venv/lib/*/site-packages/*.dist-info")
    return sorted(each.stem for each in records if not each.name.startswith(("pip", "setuptools")))


def checkout(project, name="l'été copy"):
    """The project's own files in another folder."""
    copy = Project(project.root.with_name(name))
    shutil.copytree(
        project.root, copy.root, ignore=shutil.ignore_patterns(".meltano"), dirs_exist_ok=True
    )
    copy.document = project.document
    return copy


def findings(project, level):
    found = json.loads(project.cli("check", "--format=json", ok=None).stdout)
    return [each["code"] for each in found[level]]


def test_a_copy_gets_the_locked_packages_though_newer_ones_have_appeared(project, index):
    declare(project, "greeter", index)
    assert findings(project, "notes") == ["unpinned"]
    project.cli("lock", "--packages")
    assert findings(project, "notes") == []
    text = (project.root / LOCK).read_text()
    helper = next(index.folder.glob("helper/*.whl"))
    assert f"sha256:{hashlib.sha256(helper.read_bytes()).hexdigest()}" in text
    assert PASSWORD not in text
    assert "127.0.0.1" not in text

    index.publish("helper", "2.0")
    index.publish("greeter", "2.0", requires=["helper"])
    index.password = "a-newer-password"
    env = {"INDEX_PASSWORD": index.password}
    for name, command in [("frozen", "install --frozen"), ("run", "invoke greeter")]:
        copy = checkout(project, name)
        assert "does not cover" not in copy.cli(*command.split(), env=env).stderr
        assert packages(copy) == ["greeter-1.0", "helper-1.0"]
    [listed] = json.loads(copy.cli("plugin", "list", "--format=json").stdout)[2:]
    assert (listed["version"], listed["packages_locked"]) == ("1.0", True)

    assert "stay as they are" in copy.cli("lock", "--packages", env=env).stderr
    shown = copy.cli("lock", "--packages", "--update", env=env).stderr
    assert "greeter 1.0 -> 2.0" in shown
    assert "helper 1.0 -> 2.0" in shown
    assert copy.cli("invoke", "greeter", env=env).stdout == "greeter 2.0\n"
    assert "Installing" not in copy.cli("invoke", "greeter", env=env).stderr


def test_the_first_lock_keeps_what_is_installed_and_puts_back_what_is_changed(project, index):
    declare(project, "greeter", index).cli("install")
    index.publish("helper", "2.0")
    project.cli("lock", "--packages")
    project.cli("install")
    assert packages(project) == ["greeter-1.0", "helper-1.0"]

    [record] = project.root.glob(".meltano/*/*/venv/lib/*/*/helper-1.0.dist-info")
    record.rename(record.with_name("helper-2.0.dist-info"))
    project.cli("invoke", "greeter")
    assert packages(project) == ["greeter-1.0", "helper-1.0"]


def test_frozen_refuses_what_the_lock_does_not_cover_and_others_depart_least(project, index):
    declare(project, "greeter", index)
    assert "lock --packages greeter" in project.cli("install", "--frozen", ok=False).stderr
    project.cli("lock", "--packages")
    index.publish("helper", "2.0")
    index.publish("extra", "1.0")
    declare(project, "'greeter<9'", index).cli("install", "--frozen")

    declare(project, "greeter extra", index)
    assert "package-lock" in findings(project, "warnings")
    assert "extra 1.0: added" in project.cli("install", "--frozen", ok=False).stderr
    assert packages(project) == ["greeter-1.0", "helper-1.0"]
    assert "extra 1.0: added" in project.cli("install").stderr
    assert packages(project) == ["extra-1.0", "greeter-1.0", "helper-1.0"]
    project.cli("lock", "--packages")
    assert "helper==1.0 \\" in project.lines(LOCK)


def test_a_private_repository_stays_at_its_commit(project, index):
    def commit(version):
        git_repository(index.folder / "repo", "greeter", version, requires=["helper"])
        subprocess.run(["git", "update-server-info"], cwd=index.folder / "repo", check=True)

    commit("1.0")
    declare(project, f"git+{index.url}/repo/.git@main", index).cli("lock", "--packages")
    commit("2.0")
    index.publish("extra", "1.0")
    declare(project, f"git+{index.url}/repo/.git@main extra", index).cli("lock", "--packages")
    assert PASSWORD not in (project.root / LOCK).read_text()
    copy = checkout(project)
    copy.cli("install", "--frozen")
    assert packages(copy) == ["extra-1.0", "greeter-1.0", "helper-1.0"]
    assert "1.0 (" in copy.cli("plugin", "list").stdout


@pytest.mark.parametrize(
    "pip_url", ["-e tap", "./tap", '-e "${MELTANO_PROJECT_ROOT}/tap"', "-r deps/all.txt"]
)
def test_a_folder_of_the_project_moves_with_it_and_its_needs_are_pinned(project, index, pip_url):
    source_folder(project.root / "tap", "greeter", requires=["helper"])
    project.write("deps/all.txt", f"# Ours.\r\n-i {index.url}\r\n-r more.txt\r\n")
    project.write("deps/more.txt", "./tap\n")
    declare(project, pip_url, None if "-r" in pip_url else index).cli("lock", "--packages")
    assert str(project.root) not in (project.root / LOCK).read_text()
    index.publish("helper", "2.0")
    copy = checkout(project)
    source_folder(copy.root / "tap", "greeter", requires=["helper"], code="print('the copy')")
    copy.cli("install", "--frozen")
    assert packages(copy) == ["greeter-1.0", "helper-1.0"]
    assert copy.cli("invoke", "greeter").stdout == "the copy\n"


def test_a_folder_that_comes_to_need_more_is_not_covered(project, index):
    folder = source_folder(project.root / "tap", "greeter")
    declare(project, "-e tap", index).cli("lock", "--packages")
    source_folder(folder, "greeter", requires=["helper"])
    (folder / "pyproject.toml").write_text((folder / "pyproject.toml").read_text() + "# Edited.\n")
    assert "helper 1.0: added" in project.cli("install", "--frozen", ok=False).stderr


def test_other_platforms_are_pinned_too_if_the_index_has_their_packages(project, index):
    index.publish("greeter", "2.0", requires=["windows-only; sys_platform == 'win32'"])
    assert " only." in declare(project, "greeter==2.0", index).cli("lock", "--packages").stderr
    index.publish("windows-only", "1.0")
    assert " only." not in project.cli("lock", "--packages", "--update").stderr
    assert "windows-only==1.0 ; sys_platform == 'win32' \\" in project.lines(LOCK)
    project.cli("install", "--frozen")
    assert packages(project) == ["greeter-2.0"]


@pytest.mark.long
def test_a_project_that_installs_with_pip_is_pinned_by_pip(project, index):
    env = {"UV_OFFLINE": "1", "PIP_INDEX_URL": index.url.replace("${INDEX_PASSWORD}", PASSWORD)}
    declare(project, "greeter").save(venv={"backend": "virtualenv"})
    project.cli("lock", "--packages", env=env)
    index.publish("helper", "2.0")
    project.cli("install", "--frozen", env=env)
    assert packages(project) == ["greeter-1.0", "helper-1.0"]


def test_a_pip_url_whose_variable_is_unset_is_not_locked_as_no_packages(project, index):
    assert (
        "is empty" in declare(project, "$UNSET", index).cli("lock", "--packages", ok=False).stderr
    )
    assert not (project.root / LOCK).exists()


def test_a_replaced_file_and_a_later_format_are_refused_and_remove_deletes_the_lock(project, index):
    declare(project, "greeter", index).cli("lock", "--packages")
    index.publish("helper", "1.0", code="print('something else')")
    assert "Hash mismatch" in project.cli("install", "--frozen", ok=False).stderr

    project.write(LOCK, (project.root / LOCK).read_text().replace("format: 1", "format: 2"))
    assert "a later release" in project.cli("install", ok=False).stderr
    assert "package-lock" in findings(project, "errors")
    project.cli("lock", "--packages", "--update")
    assert "# format: 1" in project.lines(LOCK)
    project.cli("remove", "greeter")
    assert not (project.root / LOCK).exists()


def test_a_moved_project_runs_without_installing(project):
    source_folder(project.root / "tap", "greeter")
    declare(project, "-e tap").save(auto_install=False).cli("install")
    for name in ("l'été moved", "again"):
        project.root = project.root.rename(project.root.with_name(name))
        assert findings(project, "errors") == []
        assert project.cli("invoke", "greeter").stdout == "greeter 1.0\n"
        assert "another folder" not in project.cli("invoke", "greeter").stderr
    project.root = project.root.rename(project.root.with_name("prepared"))
    assert "another folder" in project.cli("prepare", "--no-install").stderr
    python = project.root / ".meltano/utilities/greeter/venv/bin/python"
    python.unlink()
    python.symlink_to(project.root / "gone")
    assert "gone, which is not on this machine" in project.cli("invoke", "greeter", ok=False).stderr
