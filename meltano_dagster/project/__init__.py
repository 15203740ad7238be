"""meltano.yml, its includes and its lock files: a frozen model, and edits that keep comments."""
