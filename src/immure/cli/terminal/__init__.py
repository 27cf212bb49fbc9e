"""Run a command in the foreground: its terminal, streams, keys and job control."""
