"""The project as Dagster definitions. No other package imports Dagster."""
