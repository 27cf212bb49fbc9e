"""Policies: immutable descriptions of what a task may do, and the code that loads, checks and compares them."""

from immure.policy.model import Policy, PolicySource
from immure.policy.sections.basic import Env, FileGrant, Files, Limits, Workspace
from immure.policy.sections.network import NetworkGrant

__all__ = ["Env", "FileGrant", "Files", "Limits", "NetworkGrant", "Policy", "PolicySource", "Workspace"]
