import json
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from dotenv import dotenv_values
from hypothesis import given
from hypothesis import strategies as st

from meltano_dagster.errors import ConfigurationError
from meltano_dagster.project.dotenv import read_dotenv, remove_variables, write_variables
from tests.support.environment import meltano

BY_HAND = r"""# a comment
PLAIN=one two # trailing

export EXPORTED = yes
SINGLE='a\nb # kept'
DOUBLE="a\nb"  # why
LINES="first
second"
EMPTY= # nothing
BRACED=${EXPORTED}! ${OUTSIDE} ${UNSET:-default}
BARE=$EXPORTED
EQUALS=a=b#c
UNDONE=1
UNDONE
"""
AWKWARD = st.lists(st.sampled_from([*"$'\"\\{}#:-= \r\n\tnA", "${", "${A}", "\ufeff"])).map("".join)
SECRETS = AWKWARD | st.text(st.characters(codec="utf-8", exclude_characters="\0"))


@pytest.fixture
def path(tmp_path):
    return tmp_path / ".env"


def values(path, environ=None):
    return {name: entry.value for name, entry in read_dotenv(path, environ or {}).items()}


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_file_written_by_hand(path, encoding, newline):
    path.write_text(BY_HAND, encoding=encoding, newline=newline)
    assert values(path, {"OUTSIDE": "out", "EXPORTED": "shadowed"}) == {
        "PLAIN": "one two",
        "EXPORTED": "yes",
        "SINGLE": r"a\nb # kept",
        "DOUBLE": "a\nb",
        "LINES": "first\nsecond",
        "EMPTY": "",
        "BRACED": "yes! out default",
        "BARE": "$EXPORTED",
        "EQUALS": "a=b#c",
    }
    lines = [entry.location.line for entry in read_dotenv(path, {}).values()]
    assert lines == [2, 4, 5, 6, 7, 9, 10, 11, 12]


def test_a_missing_file_or_a_folder_holds_nothing(path):
    remove_variables(path, ["A"])
    assert values(path) == {}
    path.mkdir()
    assert values(path) == {}


@pytest.mark.parametrize("line", ["B='hunter2", "B='a'hunter2", "B hunter2", "B=hunter2\0"])
def test_a_bad_line_is_named_but_not_shown(path, line):
    path.write_text(f"A=1\n\n{line}\n")
    for action in (lambda: values(path), lambda: write_variables(path, {"A": "2"})):
        with pytest.raises(ConfigurationError, match=r"\.env:3: ") as raised:
            action()
        assert "hunter2" not in str(raised.value)
    assert path.read_text() == f"A=1\n\n{line}\n"


def test_runaway_expansion_is_refused(path):
    path.write_text("A=x\n" + "A=${A}${A}\n" * 64)
    with pytest.raises(ConfigurationError, match="expand to more than"):
        values(path)


def test_edits_leave_the_rest_alone(path):
    path.write_bytes(
        "\ufeff# top\r\nexport A = 1 2 # why\r\n\r\nB=1\r\nC= # c\r\nB=2\r\nD=1".encode()
    )
    write_variables(path, {"A": "x", "C": "y", "E": "z"})
    remove_variables(path, ["B", "ABSENT"])
    assert path.read_bytes().decode() == (
        "\ufeff# top\r\nexport A = 'x' # why\r\n\r\nC='y' # c\r\nD=1\r\nE='z'\r\n"
    )


@pytest.mark.parametrize("text", [None, "B=1\n", "A='1'\n"])
def test_the_file_becomes_private(path, text):
    if text:
        path.write_text(text)
        path.chmod(0o644)
    write_variables(path, {"A": "1"})
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("variables", [{"A B": "1"}, {"": "1"}, {"A": "a\0b"}, {"A": "\udcff"}])
def test_what_no_variable_can_hold_is_refused(path, variables):
    with pytest.raises(ConfigurationError):
        write_variables(path, variables)
    assert not path.exists()


def test_concurrent_writes_lose_nothing(path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: write_variables(path, {f"V{number}": "1"}), range(32)))
    assert len(values(path)) == 32


@given(st.dictionaries(st.sampled_from(["A", "PLAIN", "LINES", "EMPTY", "UNDONE"]), SECRETS))
def test_any_secret_comes_back(tmp_path_factory, secrets):
    path = tmp_path_factory.mktemp("dotenv") / ".env"
    path.write_text(BY_HAND)
    expected = values(path) | secrets
    write_variables(path, secrets)
    write_variables(path, secrets)
    assert values(path) == expected
    assert {k: v for k, v in dotenv_values(path).items() if v is not None} == expected


@pytest.mark.slow
def test_meltano_reads_our_secrets_unchanged(path):
    secrets = {"a": "a${b}c", "b": 'it\'s a "#1" pa$WORD\\', "c": "two\r\nlines ${x:-y}"}
    write_variables(path, {f"TAP_A_{name.upper()}": value for name, value in secrets.items()})
    settings = [{"name": name, "sensitive": True} for name in secrets]
    tap = {"name": "tap-a", "namespace": "a", "executable": sys.executable, "settings": settings}
    path.with_name("meltano.yml").write_text(json.dumps({"plugins": {"extractors": [tap]}}))
    command = [meltano(), "config", "--unsafe", "print", "tap-a"]
    assert json.loads(subprocess.check_output(command, cwd=path.parent)) == secrets
