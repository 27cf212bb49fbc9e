"""Programs that run in a sandbox as part of its workload: on any Python from 3.7, with the standard library alone."""
