"""Read compose files, and run their services as the sandboxes of one task."""
