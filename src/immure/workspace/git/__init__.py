"""git's files, read as hostile data. The host's git never obeys a repository that a workload wrote."""
