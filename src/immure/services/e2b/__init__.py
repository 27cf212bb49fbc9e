"""The server's implementation of E2B's sandbox API, as E2B's SDKs use it."""
