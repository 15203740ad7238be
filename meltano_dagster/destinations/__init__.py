"""What we know of loaders: where they write, and how."""
