"""What a dbt project's files and logs say. Nothing here starts dbt."""
