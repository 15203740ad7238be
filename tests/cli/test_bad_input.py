"""Bad input gets its place, its cause and what to do. Nothing is written, and no secret shown."""

import re
import shlex

import pytest

from meltano_dagster.project.plugin_reader import MAX_PARENTS
from meltano_dagster.project.yaml.read import MAX_BYTES

SECRET = "hunter22"
TAP = """\
plugins:
  extractors:
  - name: tap-a
    namespace: tap_a
    executable: bin/tap
    capabilities: [discover, catalog]
    settings: [{name: source, value: source.json}, {name: pin, kind: integer, sensitive: true}]
"""
LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
LINEAGE = "".join(
    f"  - {{name: tap-{n}, inherit_from: tap-{n - 1 if n else 'a'}}}\n"
    for n in range(MAX_PARENTS + 1)
)
PRINT, LIST = "config print tap-a", "select tap-a --list"


def refusal(project, command, **options):
    def files():
        paths = [path for path in project.root.iterdir() if path.is_file()]
        return {path: path.read_bytes() for path in paths}

    before = files()
    result = project.cli(*shlex.split(command), ok=False, **options)
    assert files() == before
    assert SECRET not in result.stdout + result.stderr
    assert result.returncode == 2 or re.search(r"^Error: \[[a-z-]+\] ", result.stderr, re.MULTILINE)
    return result.stderr


# What follows TAP, a command, the line at fault and the words that explain it.
FILES = {
    "open quote": (f"    config: {{a: '{SECRET}}}\n", PRINT, 9, "Check its indentation and quotes"),
    "tab": (f"\tconfig: {SECRET}\n", PRINT, 8, "spaces, not tabs"),
    "no-break space": ("    config:\n      a:\u00a01\n      b: 2\n", PRINT, 10, "no-break space"),
    "no-break indent": ("    config:\n    \u00a0\u00a0a: 1\n", PRINT, 9, "no-break spaces"),
    "duplicate key": ("    namespace: again\n", PRINT, 8, "appears twice; the first is at"),
    "bare exclusion": ("    select:\n    - !users.*\n", PRINT, 9, "put it in quotes"),
    "bare star": ("    select:\n    - *.*\n", PRINT, 9, "put it in quotes"),
    "value like an alias": (f"    config:\n      pin: *{SECRET}\n", PRINT, 9, "put it in quotes"),
    "misfit": (f"    config:\n      pin: {SECRET}\n", PRINT, 9, "must be a whole number"),
    "config as a list": ("    config: [a]\n", PRINT, 8, "must be a mapping"),
    "select as text": ("    select: users.*\n", LIST, 8, "JSON array"),
    "select as a mapping": ("    select: {users: '*'}\n", LIST, 8, "list of text"),
    "select of a number": ("    select: [1]\n", LIST, 8, "list of text"),
    "metadata as a list": ("    metadata: [a]\n", LIST, 8, "a mapping for each stream"),
    "schema as text": ("    schema: {users: {id: string}}\n", LIST, 8, "JSON schema"),
    "cycle": (
        "  - {name: b, inherit_from: c}\n  - {name: c, inherit_from: b}\n",
        "config print b",
        9,
        "b -> c -> b",
    ),
    "misspelt kind": (
        "  - {name: b, namespace: b, settings: [{name: a, kind: interger}]}\n",
        "config print b",
        8,
        "Did you mean 'integer'?",
    ),
    "job of a missing plugin": ("jobs:\n- {name: j, tasks: [tap-b]}\n", "run j", 9, "'tap-a'?"),
    "nesting": ("a: " + "[" * 5000, PRINT, 8, "limit of 100"),
    "dotted nesting": ("    config:\n      ? " + "a." * 5000 + "\n      : 1\n", PRINT, 9, "limit"),
    "nesting of both kinds": (
        f"    config: {{{'a.' * 60}a: {'[' * 60}{']' * 60}}}\n",
        PRINT,
        8,
        "limit",
    ),
    "aliases": (LAUGHS, PRINT, 26, "With its aliases written out"),
    "lineage": (LINEAGE, f"config print tap-{MAX_PARENTS}", 108, "limit of 100"),
}


@pytest.mark.parametrize("case", FILES)
def test_a_fault_in_the_project_file(project, case):
    text, command, line, words = FILES[case]
    project.write("meltano.yml", TAP + text)
    message = refusal(project, command)
    assert f"meltano.yml:{line}: " in message
    assert words in message


def test_a_file_past_the_size_limit(project):
    project.write("meltano.yml", TAP + "#" * MAX_BYTES)
    assert "limit of 4 MiB" in refusal(project, PRINT)


def test_the_deepest_config_that_is_taken_can_be_printed(project):
    project.write("meltano.yml", f"{TAP}    config: {{{'a.' * 49}a: {'[' * 50}{']' * 50}}}\n")
    for command in (PRINT, "invoke --dump=config tap-a"):
        assert project.cli(*command.split()).stdout.count("[") == 50


@pytest.mark.parametrize(
    ("line", "words"),
    [(f"TAP_A_PIN='{SECRET}", "quotes are closed"), (f"TAP_A_PIN={SECRET}", "whole number")],
)
def test_a_fault_in_dotenv(project, line, words):
    project.write("meltano.yml", TAP)
    project.write(".env", f"A=1\n\n{line}\n")
    message = refusal(project, PRINT)
    assert ".env:3: " in message
    assert words in message


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("run tap-shpo target-files", "Did you mean 'tap-shop'?"),
        ("run tool:onr", "Did you mean 'one'?"),
        ("--environment=deb run tool", "Did you mean 'dev'?"),
        ("run tap-shop tool", "not followed by a loader"),
        (f"config set tap-shop pin {SECRET}", "must be a whole number"),
        ("config set tap-shop '' x", "cannot be the name of a setting"),
        ("config set tap-shop a..b x", "cannot be the name of a setting"),
        ("config set tap-shop a \udcff", "not UTF-8"),
        ("config set tap-shop a --from-file latin.txt", "latin.txt:1: The file is not UTF-8"),
        ("config set tap-shop --stor=db a b", "No such option"),
        ("config set meltano elt.bufer_size 1", "Did you mean 'elt.buffer_size'?"),
        ("config set hide a b", "is a mapping"),
        ("config reset hide --yes", "is a mapping"),
        ("job add j --tasks '[tool: one]'", "no space after the colon"),
        ("schedule add '' --job j --interval @daily", "cannot be a name"),
        ("schedule add s --job j --interval '61 * * * *'", "five cron fields"),
        ("environment add 'a\nb'", "cannot be a name"),
        ("state import latin.txt", "not UTF-8"),
        (f"state set --force a '{{\"{SECRET}'", "not valid JSON"),
    ],
    ids=ascii,
)
def test_a_fault_on_the_command_line(project, command, words):
    project.tap["settings"] = [{"name": "pin", "kind": "integer", "sensitive": True}]
    project.add_mappings(hide={"users": {"email": None}})
    (project.root / "latin.txt").write_bytes(b"caf\xe9")
    assert words in refusal(project, command)


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("    confg: {}\n", 8, "Did you mean 'config'?"),
        ("state_backend:\n  url: s3://bucket\n", 9, "Did you mean 'state_backend.uri'?"),
        ("state_backend: s3://bucket\n", 8, "Did you mean 'state_backend.uri'?"),
        ("    config: {host: $NOWHERE}\n", 8, "'host' of extractor 'tap-a' refers to $NOWHERE"),
        ("    select: [user.*]\n", 3, "'user.*' of extractor 'tap-a' matches nothing"),
    ],
)
def test_a_likely_slip_is_a_warning(project, text, line, words):
    project.write("meltano.yml", TAP + text)
    message = project.cli("invoke", "tap-a").stderr
    assert f"meltano.yml:{line}: " in message
    assert words in message


def test_a_selection_that_cannot_apply_is_a_warning(project):
    message = project.cli("el", "tap-shop", "target-files", "--exclude", "user").stderr
    assert "'!user' matches no stream" in message
    project.tap.update(capabilities=["discover", "catalogue"], select=["users.*"])
    assert "its `select` does nothing" in project.save().cli("invoke", "tap-shop").stderr
