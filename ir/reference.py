"""What a workload means, in float64 NumPy. It shares no indexing with the code generator."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from .dtypes import Array
from .expr import SUM, evaluate
from .workload import Workload

ROUNDINGS = 8
"""The error allowed, in units of the type's epsilon times the sum of the terms' magnitudes."""


def _erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, x.flat), np.float64, x.size).reshape(x.shape)


_FUNCTIONS: Mapping[str, Callable[..., Array]] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "erf": _erf,
}


def reference(workload: Workload, inputs: Mapping[str, Array]) -> Array:
    values = {name: np.asarray(array, np.float64) for name, array in inputs.items()}
    with np.errstate(invalid="ignore", over="ignore"):
        values[SUM.name] = _product(workload, values["a"], values["b"])
        return np.asarray(evaluate(workload.epilogue, values.__getitem__, _FUNCTIONS))


def tolerance(workload: Workload, inputs: Mapping[str, Array]) -> Array:
    """The error that rounding explains in each result, for inputs whose signs are random."""
    values = {name: np.abs(array, dtype=np.float64) for name, array in inputs.items()}
    magnitude = _product(workload, values["a"], values["b"]) + values.get("bias", 0.0)
    return np.asarray(ROUNDINGS * float(np.finfo(workload.dtype.numpy).eps) * magnitude)


def sample_inputs(workload: Workload, seed: int = 0) -> dict[str, Array]:
    """Random inputs. No term is near zero, so a skipped one shows, and sums lie where activations bend."""
    rng = np.random.default_rng(seed)
    inputs = {}
    for operand in workload.inputs:
        values = rng.random(operand.shape, operand.dtype.numpy)
        values -= 0.5
        values += np.copysign(0.5, values)
        inputs[operand.name] = values
    inputs["a"] *= 2 / math.sqrt(workload.k)
    return inputs


def _product(workload: Workload, a: Array, b: Array) -> Array:
    return np.asarray((a.mT if workload.ta else a) @ (b.mT if workload.tb else b))
