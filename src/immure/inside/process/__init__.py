"""init for the process wall, which has no namespaces. It handles the system calls that Landlock cannot restrict."""
