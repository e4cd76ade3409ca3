"""Which backend and device serve a target."""

from functools import cache
from importlib import metadata

from tilewright.ir.errors import Error, TargetError
from tilewright.schedules.key import Key
from tilewright.schedules.space import Space
from tilewright.targets.lookup import load_plug_in
from tilewright.targets.target import Target

from .protocols import Backend, Device

_GROUP = "tilewright.backends"
_BUILT_IN = {"cpu": "tilewright.backends.cpu:CpuBackend", "cuda": "tilewright.backends.cuda:CudaBackend"}


def backend_for(target: Target) -> Backend:
    return _backend(target.backend)


def space_for(key: Key) -> Space:
    setting, backend = key.setting, backend_for(key.setting.target)
    space = backend.space(backend.accept(key.workload), setting.target, setting.threads)
    try:
        return space.within(setting.goal)
    except Error as error:
        raise Error(f"{key.workload}: {error}") from None


def device_for(target: Target) -> Device:
    return backend_for(target).device(target)


def runs_here(target: Target) -> bool:
    try:
        device_for(target)
    except TargetError:
        return False
    return True


@cache
def _backend(name: str) -> Backend:
    ours = [metadata.EntryPoint(name, _BUILT_IN[name], _GROUP)] if name in _BUILT_IN else []
    for point in ours or metadata.entry_points(group=_GROUP, name=name):
        backend: Backend = load_plug_in(point)()
        return backend
    raise TargetError(f"no backend is called {name!r}; install the plug-in that has it")
