"""Which backend and device serve a target."""

from ..ir.errors import Error, TargetError
from ..schedules.key import Key
from ..schedules.space import Space
from ..targets.host import host_target
from ..targets.target import Target
from .cpu import CpuBackend, CpuDevice
from .protocols import Backend, Device


def backend_for(target: Target) -> Backend:
    return CpuBackend()


def space_for(key: Key) -> Space:
    setting = key.setting
    space = backend_for(setting.target).space(key.workload, setting.target, setting.threads)
    try:
        return space.within(setting.goal)
    except Error as error:
        raise Error(f"{key.workload}: {error}") from None


def device_for(target: Target) -> Device:
    if not host_target().can_run(target):
        raise TargetError(
            f"this machine, {host_target()}, cannot run code for {target}; "
            "run on such a machine, or export the kernel for it"
        )
    return CpuDevice(target)
