"""Adapters for agent frameworks. Each module needs the extra for its framework, and uses only the public API."""
