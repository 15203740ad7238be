import pytest
import yaml

from meltano_dagster.project.project import MeltanoProject
from meltano_dagster.settings.resolver import Inputs, Resolver


@pytest.fixture
def resolve(tmp_path):
    """Resolve the last of these extractors. The first is a custom one, and each next its child."""

    def resolve(first, *children, shell=None):
        entries = [{"name": "tap-0", "namespace": "tap_0", **first}]
        for number, child in enumerate(children, 1):
            entries.append({"name": f"tap-{number}", "inherit_from": f"tap-{number - 1}", **child})
        (tmp_path / "meltano.yml").write_text(yaml.safe_dump({"plugins": {"extractors": entries}}))
        project = MeltanoProject(tmp_path)
        return Resolver(project, None, Inputs(shell or {})).plugin(project.plugins[-1])

    return resolve
