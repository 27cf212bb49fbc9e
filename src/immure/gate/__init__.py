"""The gate: it allows or denies each operation that a task attempts, or asks a person, and records the decision."""

from immure.gate.gate import Asked, Charge, Gate, Grant
from immure.gate.scope import Layer, Scope
from immure.gate.verdicts import Allow, Ask, Denial, Facts, Request, Verdict, strictest

__all__ = [
    "Allow",
    "Ask",
    "Asked",
    "Charge",
    "Denial",
    "Facts",
    "Gate",
    "Grant",
    "Layer",
    "Request",
    "Scope",
    "Verdict",
    "strictest",
]
