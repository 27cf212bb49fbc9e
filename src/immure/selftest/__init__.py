"""Test each of immure's guarantees on this host, with harmless probes against throwaway fixtures."""
