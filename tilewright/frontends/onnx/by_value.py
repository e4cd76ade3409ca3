"""ONNX's operators that make or cut arrays, where the shape of the result follows from values."""

import math
from functools import partial

from tilewright.ir.assumptions import are_equal
from tilewright.ir.dtypes import F64, INT64
from tilewright.ir.errors import GraphError
from tilewright.ir.expr import Expr, apply, cast, constant, where, widened
from tilewright.ir.formula import at, loops
from tilewright.ir.graph import Check, Tensor
from tilewright.ir.sizes import Dim

from ..ops.elementwise import axes_of, clamp, element_check
from ..ops.movement import broadcast_to, insert_axes, reshape
from .node import OnnxNode


def _number(given: Dim | Tensor) -> Expr:
    return cast(at(given), INT64) if isinstance(given, Tensor) else constant(given, INT64)


def _measured(node: OnnxNode, size: Expr, bound: Dim | None = None) -> Dim:
    return node.measure(loops((), lambda: size), "a size", bound)


def equality_check(size: Dim, wanted: Dim, node: OnnxNode) -> Check:
    differs = loops((), lambda: apply("ne", constant(size - wanted, INT64), 0))
    return Check(differs.node, f"the shape that {node.label} is given does not fit its array")


def ranged(node: OnnxNode) -> Tensor:
    start, limit, step = (widened(at(reshape(node[place], ()))) for place in range(3))
    node.checks.append(element_check(node[2], lambda v: apply("eq", v, 0), f"the step of {node.label} is zero"))
    if start.dtype.is_real:
        count = cast(apply("ceil", (cast(limit, F64) - cast(start, F64)) / cast(step, F64)), INT64)
    else:
        count = -((cast(start, INT64) - cast(limit, INT64)) // cast(step, INT64))
    length = _measured(node, apply("maximum", count, 0))
    return loops([length], lambda i: cast(start + cast(i, start.dtype) * step, node[0].dtype))


def sliced(node: OnnxNode) -> Tensor:
    x, starts, ends = node[0], node.numbers(1), node.numbers(2)
    axes, steps = axes_of(node.integers(3) or range(len(starts)), x.rank), node.integers(4) or [1] * len(starts)
    shape, firsts, strides = list(x.shape), [constant(0, INT64)] * x.rank, [1] * x.rank
    for axis, start, end, step in zip(axes, map(_number, starts), map(_number, ends), steps, strict=True):
        if not step:
            raise GraphError("its step is zero")
        size, is_backward = x.shape[axis], int(step < 0)
        first = clamp(where(start < 0, start + size, start), 0, size - is_backward)
        stop = clamp(where(end < 0, end + size, end), -is_backward, size - is_backward)
        strides[axis] = max(-(2**31), min(step, 2**31))
        shape[axis] = _measured(node, clamp(-((first - stop) // strides[axis]), 0, size), size)
        firsts[axis] = at(loops((), lambda first=first: first))
    return loops(
        shape, lambda *i: at(x, *(first + j * step for first, j, step in zip(firsts, i, strides, strict=True)))
    )


def reshaped(node: OnnxNode) -> Tensor:
    """Any of the numbers may turn out to be 0, for the input's own size, or -1, for what the others leave."""
    x, numbers, copies = node[0], node.numbers(1), not node.get("allowzero", 0)

    def stated(axis: int) -> Expr:
        size = _number(numbers[axis])
        return where(apply("eq", size, 0), x.shape[axis], size) if copies and axis < x.rank else size

    sizes = list(map(stated, range(len(numbers))))
    rest = constant(x.node.size, INT64) // -math.prod(sizes)
    shape = [_measured(node, where(apply("eq", size, -1), rest, size)) for size in sizes]
    count, flat = math.prod(shape), Tensor(x.node, (x.node.size,))
    node.checks.append(equality_check(count, x.node.size, node))
    return Tensor(loops([count], lambda i: at(flat, i)).node, tuple(shape))


def expanded(node: OnnxNode) -> Tensor:
    """Where the array has a size other than 1, the given one must be that size or 1."""
    numbers = node.numbers(1)
    x = insert_axes(node[0], range(len(numbers) - node[0].rank))
    shape = list(x.shape)
    for axis, given in enumerate(numbers, x.rank - len(numbers)):
        size = shape[axis]
        if size == 1:
            shape[axis] = node.measure(given, "a size") if isinstance(given, Tensor) else given
        elif isinstance(given, Tensor):
            differs = loops((), partial(_differs, at(given), size))
            node.checks.append(Check(differs.node, f"the shape that {node.label} is given does not fit its array"))
        elif given != 1 and not are_equal(given, size):
            raise GraphError(f"an array of shape {x.shape} cannot be broadcast to a size of {given}")
    return broadcast_to(x, shape)


def _differs(given: Expr, size: Dim) -> Expr:
    return apply("ne", given, 1) & apply("ne", given, size)
