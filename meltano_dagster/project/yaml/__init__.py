"""YAML read with the line of each key, and edited so that comments survive."""
