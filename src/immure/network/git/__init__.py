"""Use the caller's keys for git inside a sandbox: fetch and push over SSH, and sign commits and tags."""
