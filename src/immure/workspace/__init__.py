"""The host's files, as a task may see and change them."""
