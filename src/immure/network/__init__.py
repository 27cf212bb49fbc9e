"""A sandbox's network. The supervisor answers its look-ups, and makes each granted connection for it."""
