"""The code of the launcher and of init. It uses only the standard library, and applies plans rather than policies."""
