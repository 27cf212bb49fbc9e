"""The operator's console, and the API behind it."""
