import json

import pytest

from tests.support.project import STATE_ID


def run_twice(project):
    project.cli("run", "tap-shop", "target-files")
    project.source(users=4, orders=5)
    project.cli("run", "tap-shop", "target-files")


def test_history_and_rollback(project):
    run_twice(project)
    history = json.loads(project.cli("state", "history", STATE_ID, "--format=json").stdout)
    assert [each["state"]["bookmarks"]["users"]["offset"] for each in history] == [4, 3]
    assert history[1]["run_id"] in project.cli("state", "history", STATE_ID).stdout

    project.cli("state", "rollback", STATE_ID, input="n\n", ok=False)
    assert project.bookmarks()["users"] == 4
    project.cli("state", "rollback", STATE_ID, input="y\n")
    assert project.bookmarks()["users"] == 3
    project.cli("state", "rollback", "--force", STATE_ID, history[0]["run_id"])
    assert project.bookmarks()["users"] == 4


def test_an_export_moves_state_to_another_backend(project):
    project.cli("state", "set", "--force", "a", '{"singer_state": {"n": 0.10000000000000000001}}')
    export = project.cli("state", "export").stdout
    project.save(state_backend={"uri": f"file://{project.root}/states"})
    assert project.cli("state", "list").stdout == ""
    project.cli("state", "import", input=export)
    assert "0.10000000000000000001" in project.cli("state", "get", "a").stdout
    assert project.cli("state", "export").stdout == export


@pytest.mark.parametrize(
    "faulty",
    [
        {"b": {"completed": {"bookmarks": {}}}},
        {"b": {"completed": [1], "partial": {"singer_state": {}}}},
        {"b": {"singer_state": {"n": 1}}},
        {"": {"completed": {"singer_state": {"n": 1}}}},
    ],
)
def test_a_faulty_export_imports_nothing(project, faulty):
    export = {"a": {"completed": {"singer_state": {"n": 1}}}, **faulty}
    project.cli("state", "import", input=json.dumps(export), ok=False)
    assert project.cli("state", "list").stdout == ""


def test_edit(project):
    project.cli("state", "set", "--force", "a", '{"singer_state": {"n": 1}}')
    editor = project.write("editor", '#!/bin/sh\necho \'{"singer_state": {"n": 2}}\' > "$1"\n')
    project.cli("state", "edit", "--force", "a", env={"VISUAL": str(editor)})
    assert json.loads(project.cli("state", "get", "a").stdout) == {"singer_state": {"n": 2}}


def test_an_edit_that_is_not_valid_is_offered_again(project):
    # The first time it leaves out a brace, and the second it adds that.
    script = (
        """grep -q '"n"' "$1" && echo '}' >> "$1" || echo '{"singer_state": {"n": 2}' > "$1" """
    )
    editor = project.write("editor", f"#!/bin/sh\nsleep 0.05\n{script}\n")
    edit = ("state", "edit", "--force", "a")

    refused = project.cli(*edit, env={"VISUAL": str(editor)}, input="n\n", ok=False)
    assert "not valid JSON" in refused.stderr
    assert project.cli("state", "list").stdout == ""

    project.cli(*edit, env={"VISUAL": str(editor)}, input="y\n")
    assert json.loads(project.cli("state", "get", "a").stdout) == {"singer_state": {"n": 2}}


def test_merging_from_an_id_with_no_state_says_so(project):
    refused = project.cli("state", "merge", "a", "--from-state-id=b", ok=False)
    assert "No state is stored for 'b'" in refused.stderr
