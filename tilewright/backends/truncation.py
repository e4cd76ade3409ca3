"""The error that a right kernel may have when tensor cores add up its sums.

Tensor cores add a few exact products to the running sum at a time, and then truncate it where a CPU would round.
Roundings to nearest cancel one another. Truncations all point toward zero, so they pile up for as long as the sum
keeps its sign. For `k` terms of random sign and of like size `t`, the error is bounded as follows.

1. The sum is truncated `k / group` times, and each time it loses less than `epsilon` times its value.
2. The running sum is a random walk. Its mean over the walk is nearly normal, with a deviation of `t * sqrt(k / 3)`.
   One result in 10**11 lies beyond seven deviations, which is `4 * t * sqrt(k)`.
3. So the loss stays below `4 * epsilon * t * sqrt(k) * k / group`. The magnitudes of the terms add up to `k * t`, so
   this is `4 * sqrt(k) / group` of the unit in which `ROUNDINGS` counts.

The products also lose their low bits when they are aligned to the sum. Those losses have the products' random
signs, and `ROUNDINGS` covers them as it does on a CPU.
"""

import math
from collections.abc import Mapping

import numpy as np

from tilewright.ir.attention import Attention
from tilewright.ir.contraction import Contraction
from tilewright.ir.dtypes import F32, Array
from tilewright.ir.evaluate import Estimate
from tilewright.ir.reference import ROUNDINGS, expectation
from tilewright.ir.workload import Fused, Workload
from tilewright.schedules.gpu.fused_attention import is_fusable
from tilewright.schedules.gpu.product_plan import has_tensor_types

GROUP_BYTES = 16
"""The fewest bytes along k between two truncations: 8 halves or 4 tf32 values, on sm_80. Hopper takes twice as many."""
_FARTHEST_WALK = 4
_TF32_EPSILON = 2.0**-10


def gpu_expectation(workload: Workload, inputs: Mapping[str, Array]) -> Estimate:
    """The result and its allowed error on a GPU. Only what the tensor cores may take is allowed more."""
    if isinstance(workload, Attention) and workload.fast and is_fusable(workload):
        return _with_rounded_weights(workload, inputs)
    if not isinstance(workload, Fused):
        return expectation(workload, inputs)
    slack = 1 + _truncations(workload) / ROUNDINGS
    # On a GPU `fast` only allows tf32. It does not need the wide bound of Winograd's and Strassen's algorithms.
    return expectation(workload.exact, inputs, slack)


def _with_rounded_weights(attention: Attention, inputs: Mapping[str, Array]) -> Estimate:
    """Under `fast`, each weight is rounded to the tensor cores' type before it multiplies its value."""
    exact = expectation(attention, inputs)
    magnitudes = expectation(attention, {**inputs, "v": np.abs(inputs["v"])}).value
    epsilon = _TF32_EPSILON if attention.dtype == F32 else attention.dtype.epsilon
    return Estimate(exact.value, exact.error + epsilon / 2 * magnitudes)


def _truncations(workload: Fused) -> float:
    """The most that truncating adds to the error, in the unit of `ROUNDINGS`."""
    contraction = workload.lower()
    if not isinstance(contraction, Contraction) or not has_tensor_types(contraction, workload.fast):
        return 0.0
    group = GROUP_BYTES // workload.dtype.size
    return _FARTHEST_WALK * math.sqrt(contraction.extent("k")) / group
