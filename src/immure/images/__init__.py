"""Root file systems from container images: fetching, verifying, unpacking and keeping them."""
