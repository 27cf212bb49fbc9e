"""Evidence from hardware of what is running: making it, and checking it offline."""
