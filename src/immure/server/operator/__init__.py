"""The console, and the routes behind it."""
