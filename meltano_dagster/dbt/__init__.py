"""All of dbt that is not Dagster's: its project, its process, its manifest and its log."""
