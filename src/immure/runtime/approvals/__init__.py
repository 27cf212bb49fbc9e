"""The ways in which a request for approval reaches a person: the terminal, the state folder and notifications."""
