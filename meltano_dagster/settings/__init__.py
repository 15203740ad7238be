"""Each setting's value and where it came from, as Meltano resolves it."""
