"""Try each promise on this host, with harmless probes against fixtures that are made for the purpose."""
