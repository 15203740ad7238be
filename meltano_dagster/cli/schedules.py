from meltano_dagster.cli.entries import schedule  # noqa: F401
