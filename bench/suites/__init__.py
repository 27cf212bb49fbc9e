"""One module for each suite.

A suite has `PEERS`, the packages to install before the network is cut, and `measure(folder, effort)`, which yields
Markdown. `folder` is for its fixtures, and `effort` scales its numbers of rounds. One that sets
`NEEDS_SUBORDINATE_IDS` keeps the network, since an ordinary user loses those ids in leaving it. It must dial nothing.
"""
