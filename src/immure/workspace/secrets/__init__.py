"""Show credential files with stand-ins (dummy values) for their secrets, and restore the secrets on a write."""
