"""Child processes that end when we do, and whose output keeps no secret."""
