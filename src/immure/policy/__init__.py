"""Grants as frozen data."""

from immure.policy.model import Env, FileGrant, Files, Limits, Policy, PolicySource, Workspace
from immure.policy.network import NetworkGrant

__all__ = ["Env", "FileGrant", "Files", "Limits", "NetworkGrant", "Policy", "PolicySource", "Workspace"]
