"""Meltano's system database, its state backends, and the locks that guard them."""
