"""Random inputs on which a kernel is checked against the reference, and timed."""

import math

import numpy as np

from .attention import Attention
from .contracting import Contracting
from .custom import Custom
from .dtypes import BOOL, F32, Array
from .epilogue import SUM, extras_of
from .expr import loads, nodes
from .grouped import GroupedMatmul
from .operand import Operand
from .rows import Softmax
from .short_sums import LIMIT, most_outliers
from .sort import Argsort
from .workload import Workload

_TF32_DROPPED_BITS = 13
_REQUANTISED_SIZE = 64


def sample_inputs(workload: Workload, seed: int = 0) -> dict[str, Array]:
    """Make random inputs. No term is near zero, so a skipped one shows, and sums fall where activations bend.

    A user's own kernel gets the examples that came with it.
    """
    rng = np.random.default_rng(seed)
    scales: dict[str, float] = {}
    if isinstance(workload, Softmax):
        scales["x"] = 4.0
    elif isinstance(workload, Attention):
        scales["q"] = 4.0
    elif isinstance(workload, Contracting):
        scales = _scales_of_sums(workload)
    inputs = {operand.name: sample(operand, rng, scales.get(operand.name, 1.0)) for operand in workload.inputs}
    if isinstance(workload, Custom):
        inputs |= workload.examples
    if isinstance(workload, Attention | Argsort):
        inputs |= workload.timing_inputs()
    if isinstance(workload, Contracting) and workload.short_sums:
        name = workload.inputs[1].name
        inputs[name] = _mostly_small(inputs[name], LIMIT // workload.short_sums, rng)
    if isinstance(workload, Contracting | Attention) and workload.fast and workload.dtype == F32:
        # These values are exact in tf32, so tensor cores are held to the same small error as any other instruction.
        for operand in workload.inputs[: 3 if isinstance(workload, Attention) else 2]:
            bits = inputs[operand.name].view(np.uint32)
            inputs[operand.name] = (bits >> _TF32_DROPPED_BITS << _TF32_DROPPED_BITS).view(np.float32)
    return inputs


def _mostly_small(weights: Array, largest: int, rng: np.random.Generator) -> Array:
    """Keep as many of the weights as may be outliers, and make the others small."""
    small = rng.integers(-largest, largest, weights.shape, weights.dtype, endpoint=True)
    kept = rng.integers(weights.size, size=most_outliers(weights.size))
    small.flat[kept] = weights.flat[kept]
    return small


def _scales_of_sums(workload: Contracting) -> dict[str, float]:
    """Scale one input so that sums are of a moderate size, as they are in a model.

    For floats that is the data. Bytes take their whole range, so it is the first float that the epilogue multiplies
    their sums by. Otherwise nearly every requantised result would saturate, and would hide a wrong sum.
    """
    terms = max(1, workload.flops / 2 / workload.output.size)
    if isinstance(workload, GroupedMatmul):
        return {"a": 2 / math.sqrt(terms), "scales": 1 / workload.groups.middle}
    if workload.dtype.is_real:
        return {workload.inputs[0].name: 2 / math.sqrt(terms)}
    data, weights = (np.arange(each.limits[0], each.limits[1] + 1) for each in (workload.dtype, workload.weight_type))
    if workload.short_sums:
        weights = weights[np.abs(weights) <= LIMIT // workload.short_sums]
    mean, variance = terms * data.mean() * weights.mean(), terms * np.mean(data**2) * np.mean(weights**2)
    wanted = 2 if workload.result_dtype.is_real else _REQUANTISED_SIZE
    for product in (node for node in nodes(workload.epilogue) if node.op == "mul" and node.dtype.is_real):
        for sums, factor in (product.arguments, product.arguments[::-1]):
            floats = [each.name for each in extras_of(factor) if each.dtype.is_real]
            if floats and any(each.name == SUM for each in loads(sums)):
                return {floats[0]: wanted / math.sqrt(mean**2 + variance)}
    return {}


def sample(operand: Operand, rng: np.random.Generator, scale: float = 1.0) -> Array:
    """Make one random operand. Bytes take their whole range, but wider integers are small, as they may be indices."""
    dtype = operand.dtype
    if dtype.kind == "coded":
        return rng.uniform(0, 2, operand.shape).astype(dtype.numpy)
    if not dtype.is_real:
        low, high = dtype.limits if dtype.size == 1 else (0, 7)
        return rng.integers(int(low), int(high), operand.shape, bool if dtype == BOOL else dtype.numpy, endpoint=True)
    values = np.asarray(rng.random(operand.shape, dtype.wide.numpy))
    values -= 0.5
    values += np.copysign(0.5, values)
    values *= scale
    return values.astype(dtype.numpy, copy=False)
