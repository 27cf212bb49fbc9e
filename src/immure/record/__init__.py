"""The state folder, and each task's log of decisions and outcomes."""
