"""What every run stands on: its workspace, its events, and starting plugins."""
