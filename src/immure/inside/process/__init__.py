"""init for the process wall. With no namespaces, it makes for the workload the calls that Landlock cannot judge."""
