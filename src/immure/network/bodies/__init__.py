"""Read what a request's body would do, for the rules that name an action, such as `git:delete/refs/heads/main`."""
