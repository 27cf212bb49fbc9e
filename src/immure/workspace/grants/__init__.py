"""Resolve a policy's file grants against the host, and find what must be hidden or guarded in them."""
