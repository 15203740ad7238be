from meltano_dagster.cli.plugins import discover, hub  # noqa: F401
