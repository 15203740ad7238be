"""One module for each dialect of SQL."""
