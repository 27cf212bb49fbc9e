"""What tasks leave for later tasks, with the labels that it was written under."""
