"""What a step does: it runs a block, and reports to the assets."""
