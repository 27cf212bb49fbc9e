"""What a sandbox changed in place, from its broker's journal: to list it, record it and undo it."""
