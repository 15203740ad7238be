import pytest

from tests.support.examples import Example


@pytest.fixture(scope="session")
def real_dbt(tmp_path_factory):
    """The example's own dbt-duckdb, which is installed once for all tests."""
    example = Example(tmp_path_factory.mktemp("dbt") / "example", tmp_path_factory)
    example.install("dbt-duckdb")
    return (example.root / ".meltano/utilities/dbt-duckdb/venv/bin/dbt").resolve()
