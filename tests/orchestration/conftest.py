import dagster as dg
import pytest

from meltano_dagster import build_meltano_definitions


@pytest.fixture
def instance():
    with dg.DagsterInstance.ephemeral() as instance:
        yield instance


@pytest.fixture
def define(project):
    """Save the project, prepare it, and return its definitions."""

    def define(prepare=True, **options):
        project.save()
        if prepare:
            project.inline("prepare")
        return build_meltano_definitions(project.root, **options)

    return define
