"""Commands that edit the project change only what they are asked to."""

import json
import shlex

import pytest

PROJECT = """\
# Our pipelines.
plugins:
  extractors:
    - name: tap-a   # The first.
      namespace: tap_a
      config: &shared
        zone: "north"   # Quoted on purpose.
        host: db

      select:
        - users.*   # Only these.
    - name: tap-b
      namespace: tap_b
      config:
        <<: *shared
        port: 1
  utilities:
    - {name: tool, namespace: tool}

# Where they run.
environments:
  - name: dev   # Local.
jobs:
  - name: tidy
    tasks: [tool]
"""


@pytest.mark.parametrize("newline", ["\n", "\r\n"], ids=["LF", "CRLF"])
@pytest.mark.parametrize(
    ("edit", "undo"),
    [
        ("config set tap-b port 2", "config set tap-b port 1"),
        ("config set tap-b a b c", "config unset tap-b a.b"),
        ("--environment=dev config set tap-a a b", "--environment=dev config unset tap-a a"),
        ("config set meltano elt.buffer_size 1", "config unset meltano elt.buffer_size"),
        ("select tap-a --exclude users email", "select tap-a --rm --exclude users email"),
        ("job add more --tasks '[tool, tool]'", "job remove more"),
        ("schedule add often --job tidy --interval @hourly", "schedule remove often"),
        ("environment add prod", "environment remove prod"),
    ],
)
def test_an_edit_and_its_opposite_restore_every_byte(project, edit, undo, newline):
    path, before = project.root / "meltano.yml", PROJECT.replace("\n", newline).encode()
    path.write_bytes(before)
    project.cli(*shlex.split(edit))
    assert path.read_bytes() != before
    project.cli(*shlex.split(undo))
    assert path.read_bytes() == before


def test_editing_an_anchored_value_leaves_those_who_share_it(project):
    project.write("meltano.yml", PROJECT)
    project.cli("config", "set", "tap-a", "host", "other")
    hosts = [json.loads(project.cli("config", tap).stdout)["host"] for tap in ("tap-a", "tap-b")]
    assert hosts == ["other", "db"]
    assert '        zone: "north"   # Quoted on purpose.' in project.lines("meltano.yml")


def test_a_schedule_may_come_before_its_job(project):
    project.write("meltano.yml", PROJECT)
    result = project.cli("schedule", "add", "often", "--job", "tidi", "--interval", "@daily")
    assert "Did you mean 'tidy'?" in result.stderr
    assert "meltano.yml:27: " in project.cli("schedule", "run", "often", ok=False).stderr


def test_an_environments_first_pattern_keeps_the_columns_that_were_left_out(project):
    project.tap["select"] = ["*.*", "!users.email"]
    project.save().cli("--environment=dev", "select", "tap-shop", "users")
    project.cli("run", "tap-shop", "target-files")
    assert (project.rows("users")[0], project.rows("orders")) == ({"id": 1}, [])
