from meltano_dagster.cli.plugins import init  # noqa: F401
