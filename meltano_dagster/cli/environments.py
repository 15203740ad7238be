from meltano_dagster.cli.entries import environment  # noqa: F401
