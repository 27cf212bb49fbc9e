"""Supply a sandbox with a project's packages, for package managers that keep them in HOME and not in the project."""
