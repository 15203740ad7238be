"""The manual, and the generator of its references."""
