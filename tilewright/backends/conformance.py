"""The checks that every backend must pass: `python -m tilewright.backends.conformance TARGET`."""

import itertools
import json
import pickle
import random
import sys
from collections.abc import Sequence

import numpy as np

from tilewright.ir.dtypes import F32, OPERATOR_DTYPES
from tilewright.ir.errors import Error, UnsupportedError
from tilewright.ir.spec import parse_spec
from tilewright.ir.workload import Workload
from tilewright.schedules.key import Setting
from tilewright.schedules.knobs import Knobs
from tilewright.schedules.space import Space
from tilewright.targets.target import Target

from .protocols import Artifact, Device
from .registry import backend_for, device_for
from .verify_routines import verifier_for

__all__ = ["SPECS", "ConformanceError", "check"]

# Each element type but the default one gets one of these products, in turn.
_TYPED_PRODUCTS = ("matmul:9x17x33:{}", "matmul:48x64x96:{}", "matmul:33x35x70:{}:const", "matmul:48x40x160:{}:tb")
_OTHER_TYPES = [name for name, dtype in OPERATOR_DTYPES.items() if dtype != F32]

SPECS = (
    "matmul:64x64x64",
    "matmul:1x1x1",
    "matmul:37x53x71:bias:relu",
    "matmul:20x36x300:batch=3:ta:tb",
    "matmul:40x72x96:const:bias:residual:gelu",
    "matmul:48x40x72:fast",
    *(product.format(name) for product, name in zip(itertools.cycle(_TYPED_PRODUCTS), _OTHER_TYPES)),
    "conv2d:2x8x9x7:filters=12:kernel=3:pad=1:nhwc:const:bias",
    "conv2d:1x6x8x9:filters=4:kernel=3:stride=2:groups=2",
    "conv2d:1x8x7x7:filters=8:groups=8:kernel=3:pad=1:nhwc",
    "softmax:7x300",
    "layernorm:5x77",
    "attention:1x2x20x16:causal",
    "attention:2x4x70x24:keys=90:group=2:bf16:past",
    "matmul:200x136x328:bf16:bias",
    "loops:9x5:x=f32[5,9]:y=f32[5]:out=tanh(x[j,i])+sin(y[j])",
    "loops:6:x=f64[6,500]:out=sum(x[i,r],r=500)",
    "loops:4x9:x=int8[5,9]:at=int64[4]:out=x[at[i],j]",
)


class ConformanceError(Error):
    """A backend does not keep to its protocol, or computes something wrongly."""


def check(target: Target | str, specs: Sequence[str] = SPECS, *, samples: int = 3, run: bool = True) -> list[str]:
    """Check the default and some random schedules of each workload, and give the specs that the backend accepts.

    Kernels run in this process, so one that faults ends it. Without `run`, no device is needed.
    """
    setting, rng, accepted = Setting.resolve(target, threads=2), random.Random(0), list[str]()
    backend, device = backend_for(setting.target), device_for(setting.target) if run else None
    for workload in map(parse_spec, specs):
        try:
            _require(backend.accept(workload) == workload, f"accept changed {workload}")
        except UnsupportedError:
            continue
        space = backend.space(workload, setting.target, setting.threads)
        verifier = verifier_for(workload, device) if device else None
        for schedule in dict.fromkeys([space.default, *(space.sample(rng) for _ in range(samples))]):
            artifact = backend.compile(workload, schedule, setting.target)
            fault = _schedule_fault(space, schedule, artifact) or (verifier and verifier.check(artifact))
            _require(not fault, f"{workload} [{schedule}]: {fault}")
        _require(
            backend.compile(workload, schedule, setting.target) == artifact, f"{workload} compiles differently twice"
        )
        if device and not accepted:
            _check_device(device, workload, artifact)
        accepted.append(str(workload))
    _require(bool(accepted), "the backend accepts none of these workloads")
    return accepted


def _schedule_fault(space: Space, schedule: Knobs, artifact: Artifact) -> str | None:
    if space.read(json.loads(json.dumps(schedule.knobs()))) != schedule:
        return "it does not come back from JSON"
    if space.decode(space.encode(schedule)) != schedule:
        return "it does not come back from its point in the unit cube"
    if pickle.loads(pickle.dumps((schedule, artifact))) != (schedule, artifact):
        return "it cannot be sent to a worker"
    if space.plan(schedule).workspace_bytes != artifact.workspace_bytes:
        return "its plan and its artifact differ on the workspace"
    return None


def _check_device(device: Device, workload: Workload, artifact: Artifact) -> None:
    buffer = device.allocate(100)
    buffer.write(np.arange(1, 9, dtype=np.uint8), 40)
    _require(list(buffer.read(38, 4)) == [0, 0, 1, 2] and len(buffer.read()) == 100, "a buffer reads back wrongly")
    sizes = [artifact.packings.get(each.name, each).nbytes for each in workload.operands]
    buffers = [device.allocate(nbytes) for nbytes in (*sizes, artifact.workspace_bytes)]
    timer = device.timer(device.load(artifact), [[each.address for each in buffers]])
    _require(timer(3) > 0 and device.anchor(1)(3) > 0, "a timer gives no time")


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise ConformanceError(fault)


if __name__ == "__main__":
    try:
        print(*check(sys.argv[1] if sys.argv[1:] else "host", samples=8), "all conform", sep="\n")
    except Error as error:
        sys.exit(f"error: {error}")
