"""Each task's signed log of decisions and outcomes: writing, reading and verifying it."""
