"""What a sandbox sees as its root file system: the host's programs or an image, with the grants on top."""
