"""Find the package indexes that the host's pip, uv, npm and cargo use, and describe reading them as ordinary grants."""
