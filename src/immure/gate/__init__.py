"""The gate: may this identity do this operation on this resource, for this task, now?"""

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
