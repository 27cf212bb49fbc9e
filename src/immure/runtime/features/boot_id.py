"""Give a tenant's container a boot id of its own.

Programs compare boot ids to tell whether the process that left a lock file can still be there. A sandbox that starts
from saved files has new processes, so it must look like a new boot. The host's id is also the same for every tenant.
"""

import uuid

import msgspec

from immure.runtime.feature import SandboxFeature
from immure.walls.base import SandboxSpec
from immure.walls.plan import Mask, Plan


class BootId(SandboxFeature):
    def contribute(self, spec: SandboxSpec) -> SandboxSpec:
        return spec.with_amendment(_with_boot_id)


def _with_boot_id(plan: Plan) -> Plan:
    own = Mask("/proc/sys/kernel/random/boot_id", f"{uuid.uuid4()}\n")
    return msgspec.structs.replace(plan, mounts=(*plan.mounts, own))
