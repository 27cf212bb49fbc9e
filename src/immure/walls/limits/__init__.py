"""Limits on memory, processors, processes and disk: by cgroups where there are any, and otherwise by watching."""
