"""Logins: OAuth tokens that a person gets once, in a browser, and that immure then keeps and renews for every task.

The whole exchange happens on the host, so a sandbox can neither see a token nor replace the login with another.
"""
