"""What the peers share: how one enters a contest, and how its result is checked first."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from tilewright.codegen.builder import Module
from tilewright.codegen.kernel import ENTRY, Frame, Signature
from tilewright.codegen.values import PTR
from tilewright.ir.dtypes import Array, DType
from tilewright.ir.workload import Workload
from tilewright.runtime.loaded import Loaded
from tilewright.runtime.loader import load_module
from tilewright.schedules.storage import Storage
from tilewright.targets.host import host_target

AGREEMENT = 1e-4
"""How far a peer's f32 result may lie from the expected one, as a share of its largest value."""


@dataclass(frozen=True)
class Contestant:
    """One way in which a peer computes a workload. A peer may enter several, and its fastest counts."""

    name: str
    version: str
    run: Callable[[int], float]
    """It makes so many calls, and gives the seconds that they took."""


def is_near(result: Array, expected: Array, dtype: DType, roundings: int = 8) -> bool:
    """Whether a result is the expected one, but for so many roundings to `dtype`.

    Peers approximate functions such as `exp` in their own ways, so this is looser than the check of our own kernels.
    It catches a wrong set-up, and a peer that computes in a narrower type than it was asked to.
    """
    result, expected = result.astype(np.float64), expected.astype(np.float64)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    allowed = max(AGREEMENT, roundings * dtype.epsilon) * largest
    return result.shape == expected.shape and np.allclose(result, expected, rtol=0, atol=allowed, equal_nan=True)


def native_kernel(workload: Workload, emit: Callable[[Frame], object], imports: Mapping[str, int]) -> Loaded:
    """Calls into a library, compiled with our kernels' signature so that the same native loop times both."""
    module = Module(host_target())
    fn = module.function(ENTRY, [PTR], exported=True)
    emit(Frame(fn, Signature(workload.operands, Storage([]), {})))
    fn.ret()
    return load_module(module, ENTRY, imports)
