"""Saved states: `saving.save` makes one, `resuming.resume` starts it again, and `folders.remove` removes it."""
