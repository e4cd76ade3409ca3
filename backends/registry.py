"""Which backend and device serve a target."""

from ..ir.errors import TargetError
from ..targets.host import host_target
from ..targets.target import Target
from .cpu import CpuBackend, CpuDevice
from .protocols import Backend, Device


def backend_for(target: Target) -> Backend:
    return CpuBackend()


def device_for(target: Target) -> Device:
    if not host_target().can_run(target):
        raise TargetError(
            f"this machine, {host_target()}, cannot run code for {target}; "
            "run on such a machine, or export the kernel for it"
        )
    return CpuDevice(target)
