from meltano_dagster.cli.entries import job  # noqa: F401
