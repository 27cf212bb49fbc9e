"""`Task` and `Sandbox`: they wire the other packages together and own their lifetimes."""
