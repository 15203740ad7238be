"""Public projects and Hub definitions, which lie beside the checkout."""

import json
import shutil

from meltano_dagster.project.plugin import PluginType
from meltano_dagster.project.project import MeltanoProject
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.settings.resolver import Inputs, Resolver
from tests.support.environment import shared
from tests.support.hub import real_entries


def write_lock(root, entry):
    definition = {"plugin_type": entry["type"], **entry["definition"]}
    path = root / lock_name(entry)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(definition))


def lock_name(entry):
    definition = entry["definition"]
    return f"plugins/{entry['type']}/{definition['name']}--{definition['variant']}.lock"


def without_nested_nulls(config):
    def prune(value):
        if not isinstance(value, dict):
            return value
        return {key: prune(item) for key, item in value.items() if item is not None}

    # As text, in which 1, 1.0 and true stay distinct.
    return json.dumps({key: prune(value) for key, value in config.items()}, sort_keys=True)


def test_each_config_is_the_one_that_meltano_gives(tmp_path):
    hub = {lock_name(entry): entry for entry in real_entries()}
    ours, meltanos = {}, {}
    for path in sorted(shared("projects").glob("*/expected.json")):
        root = shutil.copytree(path.parent, tmp_path / path.parent.name)
        expected = json.loads(path.read_text().replace("<root>", str(root)))
        for name in expected["locks_taken_from_hub"]:
            write_lock(root, hub[name])
        # They were made by `config print`, which passes over the default environment.
        project = MeltanoProject(root)
        with Workspace(project, use_default_environment=False, inputs=Inputs()) as workspace:
            for key, config in expected["config"].items():
                plugin_type, _, name = key.partition("/")
                plugin = project.plugin(name, PluginType.named(plugin_type))
                resolved = workspace.resolver.plugin(plugin).config()
                ours[f"{root.name} {key}"] = without_nested_nulls(resolved)
                meltanos[f"{root.name} {key}"] = without_nested_nulls(config)
    assert len(ours) > 50
    assert {key: (ours[key], meltanos[key]) for key in ours if ours[key] != meltanos[key]} == {}


def test_every_definition_on_the_hub_gives_a_config(tmp_path):
    entries, plugins = real_entries(), {}
    for number, entry in enumerate(entries):
        write_lock(tmp_path, entry)
        name, variant = entry["definition"]["name"], entry["definition"]["variant"]
        plugins.setdefault(entry["type"], []).append(
            {"name": f"plugin-{number}", "inherit_from": name, "variant": variant}
        )
    (tmp_path / "meltano.yml").write_text(json.dumps({"plugins": plugins}))
    project = MeltanoProject(tmp_path)
    resolver = Resolver(project, None, Inputs())
    configs = [resolver.plugin(plugin).config() for plugin in project.plugins]
    assert len(configs) == len(entries)
    assert not project.warnings
    assert not resolver.warnings
