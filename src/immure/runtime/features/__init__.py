"""What a task or a sandbox can have beside its wall: a workspace, a network, secrets, an image, tools and devices."""
