"""HTTP between immure and other services, with the standard library."""
