"""Making a project, and adding, locking, installing and removing its plugins."""
