"""Fold the constants on the way from codes to codes, so that each integer is multiplied once and nothing is divided.

Between two quantised layers a model dequantises, adds a bias and perhaps a residual, clips, and quantises again. All
that is `round(sum * a + residual * b + c)`. It rounds a little differently from the steps as they were written, which
can move a code by one. A value that comes straight from the model's inputs is still divided, as ONNX defines.
"""

from dataclasses import dataclass

import numpy as np

from tilewright.ir.dtypes import F32, Array, DType
from tilewright.ir.expr import Expr, apply, cast, constant, loads, nodes
from tilewright.ir.formula import Formula, at, node_of
from tilewright.ir.graph import Graph, Node, Tensor
from tilewright.ir.indexing import rewrite
from tilewright.ir.loops import Loops

from .patterns import is_moderate
from .quantised import is_code, known_values, rounding_in

_MAX_STEPS = 2.0**12
"""Terms of more quantisation steps than this could cancel, and leave a rounding error that is near to a step."""
_NEARLY_WHOLE = 1e-9
_FINEST_RATIO = 2.0**16


def fold_requantising(graph: Graph) -> Graph:
    def fold(node: Node, _: object) -> Node | None:
        if not isinstance(node.workload, Loops) or not any(map(rounding_in, nodes(node.workload.nest.value))):
            return None
        formula = Formula.of(node)
        assert formula
        value = rewrite(formula.value, _Folding(formula.axes).change)
        return None if value is formula.value else Formula(formula.axes, value).node()

    return graph.rewrite(fold)


@dataclass(frozen=True)
class _Linear:
    """A constant plus multiples of whole numbers. Each array has a dimension for every axis of the nest."""

    terms: tuple[tuple[Expr, Array], ...]
    shift: Array

    def __add__(self, other: "_Linear") -> "_Linear":
        return _Linear((*self.terms, *other.terms), self.shift + other.shift)

    @property
    def arrays(self) -> list[Array]:
        return [self.shift, *(factor for _, factor in self.terms)]


class _Folding:
    def __init__(self, axes: tuple[Expr, ...]) -> None:
        self._axes = axes
        self._known: dict[Expr, Array | None] = {}
        self._whole: set[Expr] = set()
        """The floats that stand for codes."""

    def change(self, node: Expr) -> Expr:
        if parts := rounding_in(node):
            return self._code(*parts, node.dtype) or node
        if node.op == "cast" and node.dtype == F32:
            (code,) = node.arguments
            if code.op == "constant" and is_code(code.dtype):
                return constant(code.detail, F32)
            return self._without_narrowing(code) or node
        return node

    def _without_narrowing(self, code: Expr) -> Expr | None:
        """A code that is widened as soon as it is made can stay a float. It only has to be clamped."""
        if code.op != "cast" or not is_code(code.dtype):
            return None
        rounded, zero = code.arguments[0], 0.0
        if rounded.op == "add" and rounded.arguments[1].op == "constant":
            rounded, zero = rounded.arguments[0], rounded.arguments[1].detail
        if rounded.op != "round" or rounded.dtype != F32:
            return None
        least, most = code.dtype.limits
        # With the constant first, each of these is one instruction.
        clamped = apply("minimum", most - zero, apply("fmax", least - zero, rounded))
        self._whole.add(clamped)
        return clamped + zero if zero else clamped

    @np.errstate(all="ignore")  # What leaves the range of a type is found afterwards.
    def _code(self, steps: Expr, zero: Expr, dtype: DType) -> Expr | None:
        zeros = self._values(zero)
        if zeros is None:
            return None
        scales = self._values(steps.arguments[1]) if steps.op == "div" else None
        if scales is not None and all(map(is_moderate, scales.ravel().tolist())) and scales.min() > 0:
            # Ties go to even numbers, so adding an odd number before the rounding would send each the other way.
            early = zeros // 2 * 2 if self._has_many_ties(steps) else zeros
            if folded := self._steps(steps.arguments[0], 1 / scales, early, zeros - early, dtype):
                steps, zeros = folded, zeros - early
            elif _is_inexact(steps):
                steps = steps.arguments[0] * self._expr(1 / scales)
        if (found := self._as_code(steps, zeros)) and found.dtype == dtype:
            return found
        rounded = apply("round", steps)
        return cast(rounded + self._expr(zeros) if zeros.any() else rounded, dtype)

    def _has_many_ties(self, steps: Expr) -> bool:
        """Whether its scales are in simple ratios. With others, a value is halfway between codes only by chance."""
        value, scale = steps.arguments
        while clip := self._clip(value):
            value = clip[1]
        scales = self._values(scale)
        linear = None if scales is None else self._linear(value, _FINEST_RATIO / scales)
        return bool(linear and all((factor % 1 == 0).any() for _, factor in linear.terms))

    def _as_code(self, steps: Expr, zeros: Array) -> Expr | None:
        """The integer that `round(steps) + zeros` is, if quantising only undoes a dequantising."""
        linear = self._linear(steps, np.ones_like(zeros))
        if not linear or len(linear.terms) != 1 or (linear.shift + zeros).any():
            return None
        ((term, factor),) = linear.terms
        return term.arguments[0] if term.op == "cast" and (factor == 1).all() else None

    def _steps(self, value: Expr, factor: Array, before: Array, after: Array, dtype: DType) -> Expr | None:
        """`value * factor + before`, folded. A clip is dropped if saturating the code does the same."""
        if clip := self._clip(value):
            function, inner, limit = clip
            if not (steps := self._steps(inner, factor, before, after, dtype)):
                return None
            limit = limit * factor + before
            codes, (least, most) = np.rint(limit) + after, dtype.limits
            is_implied = (codes <= least).all() if function == "maximum" else (codes >= most).all()
            return steps if is_implied else apply(function, self._expr(limit), steps)
        linear = self._linear(value, factor)
        if not linear or not linear.terms or not all((np.abs(each) <= _MAX_STEPS).all() for each in linear.arrays):
            return None
        shift = linear.shift + before
        shift = np.where(np.abs(shift - np.rint(shift)) < _NEARLY_WHOLE, np.rint(shift), shift)
        # The sum is built from the shift outwards, so that each term is one fused multiply-add.
        total = self._expr(shift) if shift.any() else None
        for term, multiple in reversed(linear.terms):
            product = term if (multiple.astype(np.float32) == 1).all() else term * self._expr(multiple)
            total = product + total if total else product
        return total

    def _clip(self, value: Expr) -> tuple[str, Expr, Array] | None:
        """The function, its argument and the limit, if a value is the larger or smaller of another and a constant."""
        if value.op == "relu":
            return "maximum", value.arguments[0], np.zeros([1] * len(self._axes))
        if value.op in ("maximum", "minimum") and value not in self._whole:
            for inner, limit in (value.arguments, value.arguments[::-1]):
                if (limits := self._values(limit)) is not None:
                    return value.op, inner, limits
        return None

    def _linear(self, value: Expr, factor: Array) -> _Linear | None:
        """`value * factor`, if it is linear in integers."""
        if (values := self._values(value)) is not None:
            return _Linear((), values * factor)
        if value in self._whole or _is_widened(value):
            return _Linear(((value, factor),), np.zeros([1] * len(self._axes)))
        if value.op in ("add", "sub"):
            left = self._linear(value.arguments[0], factor)
            right = left and self._linear(value.arguments[1], factor if value.op == "add" else -factor)
            return left + right if left and right else None
        if value.op in ("mul", "div"):
            orders = (value.arguments, value.arguments[::-1]) if value.op == "mul" else (value.arguments,)
            for inner, other in orders:
                if (values := self._values(other)) is not None:
                    return self._linear(inner, factor * values if value.op == "mul" else factor / values)
        return None

    def _values(self, value: Expr) -> Array | None:
        if value not in self._known:
            if value.op == "constant":
                self._known[value] = np.full([1] * len(self._axes), float(value.detail))
            else:
                values = known_values(value, self._axes)
                self._known[value] = None if values is None else values.astype(np.float64)
        return self._known[value]

    def _expr(self, values: Array) -> Expr:
        if (values == values.flat[0]).all():
            return constant(float(values.flat[0]), F32)
        own = [axis for axis, size in zip(self._axes, values.shape, strict=True) if size > 1]
        return at(Tensor.constant(values.astype(np.float32).reshape([axis.extent for axis in own])), *own)


def _is_widened(value: Expr) -> bool:
    return value.op == "cast" and value.dtype == F32 and value.arguments[0].dtype.kind in ("int", "uint")


def _is_inexact(value: Expr) -> bool:
    """Whether it comes from codes, from a sum or from a named operator. The rounding of none of these is fixed."""
    workloads = (node_of(each).workload for each in loads(value))
    if value.reduces or any(each is not None and not isinstance(each, Loops) for each in workloads):
        return True
    return any(_is_widened(each) and is_code(each.arguments[0].dtype) and each.axes for each in nodes(value))
