"""Secrets are masked in all that is printed or stored, and data is never altered."""

import json

import pytest

from tests.support.project import STATE_ID
from tests.support.unruly import PAIR, elt_log, rewrite

# However the characters between them are escaped, a leak shows one of the two words.
SECRET = "Zebra/é &'\"\\<+Quokka"
SPELLINGS = """
import base64, html, shlex, urllib.parse
secret = config["key"]
forms = [
    secret, repr(secret), repr(secret.encode()), json.dumps(secret), json.dumps(repr(config)),
    json.dumps(config, ensure_ascii=False), json.dumps(json.dumps(config)), shlex.quote(secret),
    urllib.parse.quote(secret), urllib.parse.urlencode(config), html.escape(secret),
    secret.replace("'", "''"), json.dumps(secret).replace("/", "\\\\/"),
    secret.replace("/", "\\x1b[1;31m/\\x1b[0m"),
]
"""


@pytest.fixture
def project(project):
    for plugin in (project.tap, project.target):
        plugin["settings"] = [{"name": "key", "sensitive": True}]
        plugin["config"]["key"] = SECRET
    return project.save()


def assert_masked(project, result, times=1):
    everything = result.stdout + result.stderr + elt_log(project)
    assert "Zebra" not in everything
    assert "Quokka" not in everything
    assert result.stderr.count("*****") >= times


@pytest.mark.parametrize("log_format", ["colored", "json"])
def test_a_secret_is_masked_however_and_wherever_a_plugin_prints_it(project, log_format):
    rewrite(project, "tap", f"{SPELLINGS}say('\\n'.join(forms))")
    rewrite(
        project,
        "target",
        f"{SPELLINGS}sys.stdin.read(); print(*forms, sep='\\n'); os.close(0)\nsys.exit(secret)",
    )
    result = project.cli(f"--log-format={log_format}", *PAIR, ok=False)
    assert_masked(project, result, times=29)
    assert elt_log(project).count("*****") >= 29


@pytest.mark.parametrize("arguments", [PAIR, ("invoke", "tap-shop")])
def test_a_secret_that_is_split_across_writes_is_masked(project, arguments):
    body = """
    text = f"key {config['key']} at https://me:Zebra-of-a-stranger@example.com/".encode()
    for start in range(0, len(text), 6):
        os.write(2, text[start : start + 6])
        time.sleep(0.12)
    """
    rewrite(project, "tap", body)
    assert_masked(project, project.cli(*arguments), times=2)


def test_a_secret_in_an_endless_line_is_masked_wherever_that_is_cut(project):
    rewrite(project, "tap", "say((config['key'] + '.') * 120_000)")
    assert_masked(project, project.cli(*PAIR), times=120_000)


def test_another_plugins_secret_from_the_environment_is_masked(project):
    project.write(".env", "TAP_SHOP_KEY=Zebra1234\nOTHER_API_TOKEN=Quokka1234\n")
    rewrite(project, "util", "print(os.environ['TAP_SHOP_KEY'], os.environ['OTHER_API_TOKEN'])")
    assert_masked(project, project.cli("run", "tool:one"), times=2)


@pytest.mark.parametrize(
    "body",
    [
        "sys.exit(config['key'])",
        "print('bad key', config['key'])",
        "print('x' * 190, config['key'])",
        "emit({'streams': [{'tap_stream_id': config['key'], 'schema': 1}]})",
    ],
)
def test_a_failed_discovery_is_masked(project, body):
    rewrite(project, "tap", body, discovers=False)
    assert_masked(project, project.cli(*PAIR, ok=False))


@pytest.mark.parametrize("log_format", ["colored", "json"])
def test_state_and_records_keep_a_secret_that_their_display_hides(project, log_format):
    body = """
    record(1, key=config["key"])
    mark = {"token": config["key"], config["key"]: 1}
    emit({"type": "STATE", "value": {"bookmarks": {"users": mark}}})
    """
    rewrite(project, "tap", body)
    assert_masked(project, project.cli(f"--log-format={log_format}", *PAIR), times=2)
    assert project.rows("users") == [{"id": 1, "key": SECRET}]
    state = json.loads(project.cli("state", "get", STATE_ID).stdout)
    assert state["singer_state"]["bookmarks"]["users"]["token"] == SECRET
    assert_masked(project, project.cli("state", "history", STATE_ID), times=0)


def test_output_that_the_user_asked_for_is_unaltered(project):
    rewrite(project, "tap", "print(config['key'])")
    assert project.cli("invoke", "tap-shop").stdout == f"{SECRET}\n"
    dump = project.cli("el", *PAIR[1:], "--dump", "extractor-config").stdout
    assert json.loads(dump)["key"] == SECRET


@pytest.mark.slow
@pytest.mark.parametrize("login", ["me:Zebra%2FQuokka", "ZebraQuokkaZebraQuokka"])
def test_a_password_in_pip_url_is_masked(project, login):
    project.tap["pip_url"] = f"--no-index http://{login}@127.0.0.1:9/tap_shop-1-py3-none-any.whl"
    result = project.save().cli("--log-level=debug", *PAIR, ok=False, env={"UV_OFFLINE": "1"})
    assert "could not be installed" in result.stderr
    assert_masked(project, result, times=0)


def test_the_password_of_a_database_that_cannot_be_reached_is_masked(project):
    project.save(
        database_uri="postgresql://me:Zebra%40Quokka@127.0.0.1:9/db", database_max_retries=0
    )
    assert_masked(project, project.cli("--log-level=debug", *PAIR, ok=False), times=0)


def test_no_file_that_a_run_leaves_holds_a_secret(project):
    project.tap["config"].update(say=[SECRET], exit=1, calls=None)
    project.save().cli(*PAIR, ok=False)
    files = [path for path in (project.root / ".meltano").rglob("*") if path.is_file()]
    assert len(files) >= 2
    assert not [path for path in files if b"Quokka" in path.read_bytes()]
