"""The gateway that a site runs between agents and its physical devices."""
