"""Read a Dockerfile and its context, both of which may be hostile, and describe the build as plain data."""
