"""A sandbox's network. Each look-up, connection and opened request asks the gate first."""
