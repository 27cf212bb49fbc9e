"""Replay AgentDojo without a model. Its objects are typed `Any`, because it is installed only when the suite runs."""
