"""Remove old tasks and unused images: on request, and once a day by the rule of automatic pruning."""
