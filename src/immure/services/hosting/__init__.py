"""What the server keeps for its tenants: keys, quotas, templates and sandboxes."""
