"""Checks that kernels compute the right results."""

import random
import time

from tilewright.backends import conformance
from tilewright.backends.registry import backend_for, device_for, space_for
from tilewright.backends.verify import Verifier
from tilewright.ir.spec import parse_spec
from tilewright.schedules.key import Key, Setting

from .report import Finding

_TIMED_CALLS = 256


def verify(target: str, spec: str, samples: int) -> Finding:
    """Verify so many random schedules against the reference, or with none the default."""
    key = Key(parse_spec(spec), Setting.resolve(target))
    backend, space, rng = backend_for(key.setting.target), space_for(key), random.Random(spec)
    verifier = Verifier(key.workload, device_for(key.setting.target))
    schedules = [space.sample(rng) for _ in range(samples)] or [space.default]
    faults = []
    for schedule in schedules:
        try:
            fault = verifier.check(backend.compile(key.workload, schedule, key.setting.target))
        except Exception as error:
            error.add_note(f"The schedule was {schedule.knobs()}.")
            raise
        if fault:
            faults.append(f"{fault}, with the schedule {schedule.knobs()}")
    if faults:
        return Finding(f"{len(faults)} of {len(schedules)} schedules are wrong", "FAILED", "\n".join(faults))
    return Finding(f"{samples} schedules" if samples else str(space.default))


def protocol(target: str) -> Finding:
    conformance.check(target, conformance.SPECS[:1], samples=0)
    return Finding()


def timer(target: str) -> Finding:
    """Hold the GPU's clock against the host's. A lone call and one of many also show what a timing itself costs."""
    anchor = device_for(Setting.resolve(target).target).anchor(1)
    alone = min(anchor(1) for _ in range(5))
    anchor(_TIMED_CALLS)  # The first timing also records its graph.
    start = time.perf_counter()
    on_gpu = anchor(_TIMED_CALLS) / _TIMED_CALLS
    on_host = (time.perf_counter() - start) / _TIMED_CALLS
    summary = (
        f"one call alone takes {alone * 1e6:.1f} µs; each of {_TIMED_CALLS} takes {on_gpu * 1e6:.1f} µs, "
        f"or {on_host * 1e6:.1f} µs by the host's clock"
    )
    return Finding(summary, "passed" if 0 < on_gpu <= on_host else "FAILED")
