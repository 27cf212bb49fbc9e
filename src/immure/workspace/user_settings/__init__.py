"""The caller's settings for git, package managers, version managers and the terminal, without their secrets."""
