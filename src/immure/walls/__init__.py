"""Turn grants and limits into a plan, and a plan into a running wall."""
