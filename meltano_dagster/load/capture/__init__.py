"""Change capture: reading PostgreSQL's replication slots without losing a change."""
