"""`immure serve`: one web application for the E2B protocol and the console."""
