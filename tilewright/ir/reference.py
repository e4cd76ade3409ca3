"""What a workload means, in float64 NumPy. A named operator shares no indexing with the code generator."""

import math
from collections.abc import Callable, Mapping
from functools import singledispatch
from typing import cast

import numpy as np

from .attention import Attention
from .contracting import Contracting
from .conv2d import Conv2d
from .custom import Custom
from .dtypes import F32, Array
from .epilogue import EXTRA_ROLES, SUM
from .evaluate import Estimate, estimate, estimate_epilogue
from .functions import FUNCTIONS, REDUCTIONS
from .grouped import LARGEST_CODE, LEAST_PEAK, Embedding, GroupedMatmul
from .loops import Loops
from .matmul import Matmul
from .operand import Operand, Role
from .rows import LayerNorm, Softmax
from .scatter import Scatter
from .sort import Argsort
from .weight_format import Groups
from .workload import Fused, Workload

ROUNDINGS = 8
"""The error allowed in a sum, in units of the type's epsilon times the sum of the terms' magnitudes."""
FAST_ROUNDINGS = 64
"""The same allowance for Winograd and Strassen. They mix the terms of different sums, so it applies to the largest."""
_DECODED_COLUMNS = 256
"""Weights by group are decoded so many columns at a time, since float64 takes up to 32 times their memory."""


def expectation(workload: Workload, inputs: Mapping[str, Array], slack: float = 1.0) -> Estimate:
    """Return the result, and the error that rounding explains in each element if the inputs' signs are random.

    `slack` multiplies the error allowed in an operator's sums, before its epilogue.
    """
    if isinstance(workload, Loops):
        return estimate(workload.nest, inputs)
    if isinstance(workload, Scatter):
        return _scattered(workload, inputs)
    if isinstance(workload, Argsort):
        places = np.argsort(inputs["keys"], kind="stable")[:, : workload.count]
        return Estimate(np.pad(places, [(0, 0), (0, workload.count - places.shape[1])], constant_values=-1))
    if isinstance(workload, Custom):
        return workload.definition.expectation(inputs)
    values = {name: np.asarray(array).astype(np.float64) for name, array in inputs.items()}
    with np.errstate(all="ignore"):
        result = _operator(workload, values)
    if not isinstance(workload, Fused):
        return result
    return _finish(workload, Estimate(result.value, slack * result.error), inputs)


def reference(workload: Workload, inputs: Mapping[str, Array]) -> Array:
    return expectation(workload, inputs).value


def agrees(result: Array, expected: Estimate) -> Array:
    """Return, for each element, whether it is the expected value or as near to it as rounding explains."""
    with np.errstate(all="ignore"):
        if result.dtype.kind in "biu":
            distance = np.abs(result.astype(float) - expected.value)
            return np.asarray((result == expected.value) | (distance < 1.01 * expected.error))
        error = result.astype(np.float64)
        error -= expected.value
        right: Array = np.abs(error, out=error) <= expected.error
        if right.all():
            return right
        rounded = expected.value.astype(result.dtype)
        return np.asarray(right | (result == rounded) | (np.isnan(result) & np.isnan(rounded)))


def _scattered(workload: Scatter, inputs: Mapping[str, Array]) -> Estimate:
    with np.errstate(all="ignore"):
        value = _updated(workload, inputs)
        if workload.combine not in ("sum", "prod") or not workload.dtype.is_real:
            return Estimate(value)
        sizes = _updated(workload, {**inputs, "x": np.abs(inputs["x"]), "new": np.abs(inputs["new"])})
        return Estimate(value, (1 + workload.count) * workload.dtype.epsilon * sizes)


def _updated(workload: Scatter, inputs: Mapping[str, Array]) -> Array:
    out = np.zeros(workload.output.shape, np.float64 if workload.dtype.is_real else workload.dtype.numpy)
    out[:, :, : workload.rows] = inputs["x"][:, :, : workload.capacity]
    for rows, new, places in zip(out, inputs["new"], inputs["at"], strict=True):
        inside = (places >= 0) & (places < workload.capacity)
        if workload.combine:
            ufunc = cast(np.ufunc, FUNCTIONS[REDUCTIONS[workload.combine].combines].meaning)
            ufunc.at(rows.swapaxes(0, 1), places[inside], new[:, inside].swapaxes(0, 1))
        else:
            rows[:, places[inside]] = new[:, inside]
    return out


def _finish(workload: Fused, result: Estimate, inputs: Mapping[str, Array]) -> Estimate:
    dtype = workload.dtype.wide
    extras = {x.name: _beside_results(workload, x, inputs[x.name]) for x in workload.inputs if x.role in EXTRA_ROLES}
    if not dtype.is_real:
        result = Estimate(result.value.astype(np.int64).astype(dtype.numpy))
    given = {name: Estimate(array) for name, array in extras.items()}
    if workload.formula:
        return estimate_epilogue(workload.formula, given | {SUM: result})
    value = estimate_epilogue(workload.epilogue, given | {SUM: Estimate(result.value)}).value
    error = result.error + ROUNDINGS * dtype.epsilon * sum(map(np.abs, extras.values()))
    return Estimate(value, error)


def _beside_results(workload: Fused, operand: Operand, given: Array) -> Array:
    """An epilogue's input, in a shape that broadcasts to the result's. Floats are in float64."""
    array = np.asarray(given).astype(np.float64 if operand.dtype.is_real else operand.dtype.numpy)
    if not isinstance(workload, Conv2d) or workload.layout == "nhwc":
        return array[..., None] if operand.role is Role.ROW else array
    if operand.role is Role.BIAS:
        return array.reshape((-1, 1, 1, workload.block) if workload.block > 1 else (-1, 1, 1))
    if operand.role is Role.ROW:
        return array[:, None, :, :, None] if workload.block > 1 else array[:, None]
    return array


@singledispatch
def _operator(workload: Workload, values: Mapping[str, Array]) -> Estimate:
    raise NotImplementedError(workload.operator)


def _sums(workload: Contracting, product: Callable[[Array, Array], Array], a: Array, b: Array) -> Estimate:
    epsilon = workload.dtype.wide.epsilon
    if workload.may_mix_sums:
        return Estimate(product(a, b), FAST_ROUNDINGS * epsilon * np.nanmax(product(np.abs(a), np.abs(b))))
    return Estimate(product(a, b), epsilon and ROUNDINGS * epsilon * product(np.abs(a), np.abs(b)))


@_operator.register
def _(workload: Matmul, values: Mapping[str, Array]) -> Estimate:
    a, b = values["a"], values["b"]
    return _sums(workload, np.matmul, a.mT if workload.ta else a, b.mT if workload.tb else b)


def _decoded(groups: Groups, depth: int, values: Mapping[str, Array]) -> tuple[Array, Array]:
    """The weights that codes stand for, and the sizes of their terms: a kernel may apply zero points after the sum."""
    bits = np.unpackbits(values["b"].astype(np.uint8), axis=1, bitorder="little")
    codes = np.packbits(bits.reshape(len(bits), -1, groups.bits), axis=2, bitorder="little")
    codes = codes.reshape(len(bits), -1, groups.length(depth))
    scales, zeros = values["scales"][..., None], np.asarray(values.get("zeros", float(groups.middle)))[..., None]
    weights = (codes - zeros) * scales
    sizes = np.maximum(codes + np.abs(zeros), groups.middle) * np.abs(scales)
    return weights.reshape(len(bits), -1)[:, :depth], sizes.reshape(len(bits), -1)[:, :depth]


def _rounded_by_block(a: Array, block: int) -> Array:
    blocks = np.pad(a, ((0, 0), (0, -a.shape[1] % block))).astype(np.float32).reshape(len(a), -1, block)
    peak = np.maximum(np.abs(blocks).max(axis=2, keepdims=True), np.float32(LEAST_PEAK))
    codes = np.rint(blocks * (np.float32(LARGEST_CODE) / peak))
    rounded: Array = codes * peak.astype(np.float64) / LARGEST_CODE
    return rounded.reshape(len(a), -1)[:, : a.shape[1]]


@_operator.register
def _(workload: GroupedMatmul, values: Mapping[str, Array]) -> Estimate:
    a = _rounded_by_block(values["a"], workload.block) if workload.block else values["a"]
    names = [each.name for each in workload.groups.operands(workload.n, workload.k)]
    sums, magnitudes = np.empty((2, workload.m, workload.n))
    for part in (slice(start, start + _DECODED_COLUMNS) for start in range(0, workload.n, _DECODED_COLUMNS)):
        weights, sizes = _decoded(workload.groups, workload.k, {name: values[name][part] for name in names})
        sums[:, part], magnitudes[:, part] = a @ weights.T, np.abs(a) @ sizes.T
    return Estimate(sums, ROUNDINGS * F32.epsilon * magnitudes)


@_operator.register
def _(workload: Embedding, values: Mapping[str, Array]) -> Estimate:
    indices = values["indices"].astype(np.int64)
    rows = {name: array[indices.clip(0, workload.n - 1)] for name, array in values.items() if name != "indices"}
    is_inside = (indices >= 0) & (indices < workload.n)
    weights = np.where(is_inside[:, None], _decoded(workload.groups, workload.k, rows)[0], 0)
    return Estimate(weights, 2 * F32.epsilon * np.abs(weights))


@_operator.register
def _(workload: Conv2d, values: Mapping[str, Array]) -> Estimate:
    images, groups = workload.images, workload.groups
    height, width = workload.output_size
    top, left, bottom, right = workload.pad
    down, across = workload.stride

    def convolve(x: Array, w: Array) -> Array:
        x = np.pad(x, ((0, 0), (0, 0), (top, bottom), (left, right)), constant_values=values.get("fill", 0))
        out = np.zeros((images, groups, workload.filters // groups, height * width))
        for r, s in np.ndindex(workload.kernel):
            seen = x[:, :, r * workload.dilation[0] :: down, s * workload.dilation[1] :: across][:, :, :height, :width]
            taps = np.ascontiguousarray(w[:, :, r, s]).reshape(groups, -1, w.shape[1])
            seen = seen.reshape(images, groups, w.shape[1], -1)
            out += taps * seen if w.shape[1] == 1 else taps @ seen
        return from_nchw(out.reshape(images, -1, height, width), workload.layout, workload.block)

    return _sums(workload, convolve, to_nchw(values["x"], workload.layout_of("x")), values["w"])


def to_nchw(x: Array, layout: str) -> Array:
    if x.ndim == 5:
        return x.transpose(0, 1, 4, 2, 3).reshape(len(x), -1, *x.shape[2:4])
    return x.transpose(0, 3, 1, 2) if layout == "nhwc" else x


def from_nchw(x: Array, layout: str, block: int) -> Array:
    if block > 1:
        return x.reshape(len(x), -1, block, *x.shape[2:]).transpose(0, 1, 3, 4, 2)
    return x.transpose(0, 2, 3, 1) if layout == "nhwc" else x


def _softmax(x: Array) -> Array:
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=-1, keepdims=True))


@_operator.register
def _(workload: Softmax, values: Mapping[str, Array]) -> Estimate:
    x = values["x"]
    y = _softmax(x)
    # An exponential's relative error grows with its argument, until the result underflows.
    roundings = ROUNDINGS + math.sqrt(workload.columns) + np.minimum(x.max(axis=1, keepdims=True) - x, 800)
    return Estimate(y, workload.dtype.wide.epsilon * roundings * y + np.finfo(workload.dtype.wide.numpy).tiny)


@_operator.register
def _(workload: LayerNorm, values: Mapping[str, Array]) -> Estimate:
    x, scale, bias = values["x"], values["scale"], values["bias"]
    spread = np.sqrt(x.var(axis=1, keepdims=True) + workload.eps)
    y = (x - x.mean(axis=1, keepdims=True)) / spread
    size = (np.abs(y) + np.abs(x).mean(axis=1, keepdims=True) / spread) * np.abs(scale) + np.abs(bias)
    roundings = ROUNDINGS + math.sqrt(workload.columns) / 2
    return Estimate(y * scale + bias, workload.dtype.wide.epsilon * roundings * size)


@_operator.register
def _(workload: Attention, values: Mapping[str, Array]) -> Estimate:
    q, k, v = (values[name].swapaxes(1, 2) if workload.bshd else values[name] for name in "qkv")
    mask = np.broadcast_to(values.get("mask", 0.0), (*q.shape[:3], workload.keys))
    out, error = np.empty(q.shape), np.empty(q.shape)
    for head in np.ndindex(q.shape[:2]):
        past = int(values["past"][head[0]]) if workload.past else 0
        seen = slice(max(1, past + workload.queries) if workload.past else None)
        keys, items = (each[head[0], head[1] // workload.group, seen] for each in (k, v))
        scores = workload.factor * q[head] @ keys.T + mask[head][:, seen]
        if workload.hides_the_future:
            scores = np.where(np.arange(len(keys)) <= past + np.arange(len(scores))[:, None], scores, -np.inf)
        weights = _softmax(scores)
        # An absolute error in a score becomes a relative error in its weight.
        mask_sizes = np.where(weights > 0, np.abs(mask[head][:, seen]), 0)
        sizes = abs(workload.factor) * np.abs(q[head]) @ np.abs(keys).T + mask_sizes
        roundings = ROUNDINGS + math.sqrt(workload.keys) + 2 * sizes.max(axis=1, keepdims=True)
        out[head] = weights @ items
        error[head] = workload.dtype.wide.epsilon * roundings * (weights @ np.abs(items))
    return Estimate(*(each.swapaxes(1, 2) if workload.bshd else each for each in (out, error)))
