"""Secrets that are leased to one task, and used on its behalf outside the sandbox."""
