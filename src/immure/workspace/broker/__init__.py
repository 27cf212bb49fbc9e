"""The supervisor's side of the file broker: shadows, the mounts that show them, and what the broker reports."""
