"""The gate: may this identity do this operation on this resource, for this task, now?"""

from immure.gate.gate import Gate
from immure.gate.verdicts import Allow, Denial, Request, Verdict

__all__ = ["Allow", "Denial", "Gate", "Request", "Verdict"]
