"""Run a Meltano project as Dagster assets, with no Meltano installed."""
