"""What we know of loaders: where they write, how they load, and how to look inside."""
