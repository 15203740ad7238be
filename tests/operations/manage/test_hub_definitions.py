import json

import pytest
import yaml

from meltano_dagster.plugins.lock_files import lock_content, lock_path, lock_text
from meltano_dagster.project.keys import variable_name
from meltano_dagster.project.project import MeltanoProject
from meltano_dagster.runtime.installing import environment_of
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.settings.resolver import Inputs
from tests.support.hub import real_entries


@pytest.mark.slow
def test_every_definition_loads_and_resolves_its_defaults(tmp_path):
    plugins, contents = {}, {}
    for number, entry in enumerate(real_entries()):
        content = contents[f"p{number}"] = lock_content(entry["type"], entry["definition"])
        path = lock_path(tmp_path, entry["type"], content["name"], content["variant"])
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(lock_text(content))
        plugins.setdefault(entry["type"], []).append(
            {"name": f"p{number}", "inherit_from": content["name"], "variant": content["variant"]}
        )
    (tmp_path / "meltano.yml").write_text(yaml.safe_dump({"plugins": plugins}))

    project = MeltanoProject(tmp_path)
    assert (len(project.plugins), project.warnings) == (1190, ())
    defaults = 0
    with Workspace(project, inputs=Inputs()) as workspace:
        for plugin in project.plugins:
            resolved = workspace.resolver.plugin(plugin)
            json.dumps(resolved.config())
            variables = resolved.process_variables()
            assert all(isinstance(value, str) for value in variables.values())
            environment_of(workspace, plugin)
            for setting in {
                s["name"]: s for s in contents[plugin.name].get("settings", [])
            }.values():
                value = setting.get("value")
                if isinstance(value, int) or (
                    isinstance(value, str) and value and "$" not in value
                ):
                    actual = resolved.settings[setting["name"]]
                    assert str(actual).lower() == str(value).lower() or isinstance(
                        actual, list | dict
                    )
                    assert variable_name(plugin.name, setting["name"]) in variables
                    defaults += 1
        assert workspace.resolver.warnings == {}
    assert defaults > 1000
