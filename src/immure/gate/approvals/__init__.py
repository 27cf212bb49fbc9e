"""Questions that the gate puts to a person, and the queue in which they wait."""
