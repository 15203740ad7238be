"""What `config set` stores is what the plugin gets, and `config unset` leaves no trace of it."""

import json
import tempfile
from contextlib import contextmanager
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from meltano_dagster.operations.configure import Configurator
from meltano_dagster.project.project import MeltanoProject
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.settings.resolver import Inputs
from meltano_dagster.settings.sources import Store

PROJECT = """\
# The shop.
plugins:
  extractors:
  - name: tap-a   # Ours.
    namespace: tap_a
    settings:
    - {name: text}
    - {name: secret, sensitive: true}
    - {name: auth.user}
    - {name: count, kind: integer}
    - {name: flag, kind: boolean}
    - {name: list, kind: array}
    - {name: object, kind: object}
    config: &shared
      kept: 'as it was'   # Do not touch.
  - {name: tap-b, inherit_from: tap-a}
environments:
- name: dev
"""
# In meltano.yml a dollar sign starts a reference, so it is tried only where text is literal.
AWKWARD = [
    "",
    " ",
    "no",
    "null",
    "010",
    "1e3",
    "2024-01-02",
    "a: b",
    "# c",
    "*x",
    "'\"",
    "a\r\nb\n",
]
TEXT = st.sampled_from(AWKWARD) | st.text(st.characters(codec="utf-8", exclude_characters="$\0"))
LEAVES = st.booleans() | st.integers() | TEXT
VALUES = {
    "text": TEXT,
    "secret": TEXT,
    "auth.user": TEXT,
    "count": st.integers(),
    "flag": st.booleans(),
    "list": st.lists(LEAVES | st.none(), max_size=3),
    "object": st.dictionaries(st.text("abc", min_size=1, max_size=2), LEAVES, max_size=3),
}
CHANGES = st.one_of([st.tuples(st.just(name), values) for name, values in VALUES.items()])
STORES = st.sampled_from([None, Store.FILE, Store.DOTENV, Store.DATABASE])


@contextmanager
def project():
    with tempfile.TemporaryDirectory() as directory:
        (Path(directory) / "meltano.yml").write_text(PROJECT)
        yield Path(directory)


@contextmanager
def configurator(root, name="tap-a", environment=None):
    with Workspace(MeltanoProject(root), environment, inputs=Inputs()) as workspace:
        yield Configurator(workspace, workspace.project.plugin(name))


@settings(max_examples=60)
@given(CHANGES, STORES, st.sampled_from(["tap-a", "tap-b"]), st.sampled_from([None, "dev"]))
def test_set_then_unset(change, store, plugin, environment):
    name, value = change
    expected = {"auth": {"user": value}} if name == "auth.user" else {name: value}
    with project() as root:
        with configurator(root, plugin, environment) as editor:
            editor.set(name, value if isinstance(value, str) else json.dumps(value), store)
        with configurator(root, plugin, environment) as editor:
            config = editor.settings.config()
            editor.unset(name)
        assert json.dumps(config, sort_keys=True) == json.dumps(
            {**expected, "kept": "as it was"}, sort_keys=True
        )
        with configurator(root, plugin, environment) as editor:
            assert editor.settings.config() == {"kept": "as it was"}
        assert (root / "meltano.yml").read_text() == PROJECT


@settings(max_examples=30)
@given(st.text("${}A:-\\'\"# \n", min_size=1, max_size=10))
def test_a_secret_is_never_expanded(secret):
    with project() as root:
        with configurator(root) as editor:
            assert editor.set("secret", secret) == (Store.DOTENV, [])
        with configurator(root) as editor:
            assert editor.settings["secret"] == secret
