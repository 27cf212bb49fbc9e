"""Grants as frozen data."""

from immure.policy.model import Env, FileGrant, Files, Limits, Policy, PolicySource, Workspace

__all__ = ["Env", "FileGrant", "Files", "Limits", "Policy", "PolicySource", "Workspace"]
