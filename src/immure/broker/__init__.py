"""The key broker, which gives a secret only to a runtime that proves what it is."""
