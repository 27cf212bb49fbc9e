"""Memory: key-value entries that outlast a task. Each entry keeps the labels that its writer had."""
