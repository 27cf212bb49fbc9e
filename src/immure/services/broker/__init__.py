"""The key broker, which releases a secret only to a runtime that proves what it is."""
