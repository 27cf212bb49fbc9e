"""The parts of init that every wall shares: system calls, confinement, commands and messages to the supervisor."""
