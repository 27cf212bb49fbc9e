"""TCP connections: their threads and limits, relaying their bytes, and chaining to a parent proxy."""
