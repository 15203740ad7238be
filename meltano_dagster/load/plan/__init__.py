"""What a load will read, and where that goes."""
