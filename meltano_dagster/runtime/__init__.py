"""Running plugins, and reporting what happens as typed events."""
