"""What a worker process does on request. Anything here may crash or hang."""

from collections.abc import Sequence
from functools import cache

from tilewright.backends.protocols import Artifact
from tilewright.backends.registry import backend_for, device_for
from tilewright.backends.verify_routines import verifier_for
from tilewright.ir.custom import Custom
from tilewright.schedules.key import Key, Setting
from tilewright.schedules.knobs import Knobs
from tilewright.targets.target import CpuTarget

from .results import Failure, Timing
from .rig import Rig
from .timing import Clock, Stopwatch


class _Fixture:
    def __init__(self, key: Key) -> None:
        self.device = device_for(key.setting.target)
        self.verifiers = [verifier_for(key.workload, self.device)]
        if isinstance(key.workload, Custom) and (varied := key.workload.without_placeholders()):
            self.verifiers.append(verifier_for(varied, self.device))
        self.rig = Rig(key, self.device)

    def stopwatch(self, artifact: Artifact) -> Stopwatch:
        return Stopwatch(self.device.timer(self.device.load(artifact), self.rig.arguments(artifact)), period=2)


_fixtures: dict[Key, _Fixture] = {}


@cache
def _clock(setting: Setting) -> Clock:
    return Clock(device_for(setting.target).anchor(setting.threads), on_host=isinstance(setting.target, CpuTarget))


def compile_candidate(key: Key, schedule: Knobs) -> Artifact:
    target = key.setting.target
    return backend_for(target).compile(key.workload, schedule, target)


def prepare(key: Key) -> None:
    """Compute the reference and set up the buffers, in place of those of any other workload."""
    _fixtures.clear()
    _fixtures[key] = _Fixture(key)
    _clock(key.setting)


def verify(key: Key, artifact: Artifact) -> Failure | None:
    for verifier in _fixtures[key].verifiers:
        if fault := verifier.check(artifact):
            return Failure("wrong", fault)
    return None


def try_candidate(key: Key, artifact: Artifact, best_ratio: float) -> Timing | Failure:
    _fixtures[key].rig.release()
    return verify(key, artifact) or _clock(key.setting).trial(_fixtures[key].stopwatch(artifact), best_ratio)


def race(key: Key, artifacts: Sequence[Artifact], seconds: float) -> list[Timing]:
    for artifact in artifacts:  # Grow the buffers first, so that all entrants get the same ones.
        _fixtures[key].rig.arguments(artifact)
    return _clock(key.setting).race([_fixtures[key].stopwatch(artifact) for artifact in artifacts], seconds)
