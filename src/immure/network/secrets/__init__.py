"""Put a secret into a request on its way out, and take it out of the response."""
