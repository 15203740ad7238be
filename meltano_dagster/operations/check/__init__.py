"""`check`: all that is wrong with a project, found without moving data."""
