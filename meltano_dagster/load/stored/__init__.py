"""What loads remember: by state ID, by source, and by table."""
