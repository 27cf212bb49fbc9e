"""A sandbox's DNS. Each granted name resolves to a stand-in: a made-up address that leads to the supervisor."""
