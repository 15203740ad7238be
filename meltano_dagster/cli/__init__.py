"""The `meltano-dagster` command. It parses and prints, and decides nothing."""
