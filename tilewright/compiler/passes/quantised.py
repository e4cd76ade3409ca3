"""The forms by which the passes know quantising and dequantising steps. `frontends/ops/quantisation.py` writes them."""

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.frontends.ops.quantisation import code_of, value_of
from tilewright.ir.dtypes import F32, Array, DType
from tilewright.ir.expr import Expr, cast, loads, widened
from tilewright.ir.formula import Formula, at, fresh, node_of
from tilewright.ir.graph import Node, Tensor
from tilewright.ir.indexing import guards, pad, substitute
from tilewright.ir.interpreter import constant_value
from tilewright.ir.loops import Loops


def is_code(dtype: DType) -> bool:
    """Whether it is an integer type all of whose values an f32 holds."""
    return dtype.kind in ("int", "uint") and dtype.size < F32.size


@dataclass(frozen=True)
class Dequantised:
    """A node whose elements are `(codes - zero) * scale`, each in the place of its code."""

    codes: Node
    axes: tuple[Expr, ...]
    scale: Expr
    zero: Expr
    """The scale is an f32, and the zero point has the type of the codes. Both are expressions of the axes."""
    dtype: DType

    @staticmethod
    def of(node: Node) -> "Dequantised | None":
        if not isinstance(node.workload, Loops) or not _dequantising(node.workload.nest.value):
            return None
        formula = Formula.of(node)
        assert formula
        parts = _dequantising(formula.value)
        assert parts
        code, scale, zero = parts
        if not formula.is_in_place(code):
            return None
        return Dequantised(node_of(code), formula.axes, scale, zero, node.dtype)

    def parameters_at(self, element: Expr) -> tuple[Expr, Expr]:
        """The scale and the zero point of the element that a load of this node reads, in whatever shape."""
        axes = list(map(fresh, element.operand.shape))
        places = dict(zip(axes, element.arguments, strict=True))
        scale, zero = (substitute(Formula(self.axes, x).reshaped(axes).value, places) for x in (self.scale, self.zero))
        return scale, zero

    def code_at(self, element: Expr) -> Expr:
        """The code of that element. Outside the array a load gives 0, whose code is the zero point."""
        code = at(Tensor(self.codes, element.operand.shape), *element.arguments)
        return pad(code, self.parameters_at(element)[1]) if guards(element) else code

    def value(self, code: Expr, scale: Expr, zero: Expr) -> Expr:
        return cast(value_of(code, scale, zero), self.dtype)


def _dequantising(value: Expr) -> tuple[Expr, Expr, Expr] | None:
    """The load of the code, the scale and the zero point, if an expression has the form that `value_of` gives."""
    if value.op == "cast" and value.dtype.kind == "half":
        (value,) = value.arguments
    if value.op != "mul" or value.dtype != F32 or value.reduces:
        return None
    steps, scale = value.arguments
    if steps.op != "sub" or any(each.op != "cast" for each in steps.arguments):
        return None
    code, zero = (each.arguments[0] for each in steps.arguments)
    return (code, scale, zero) if code.op == "load" and is_code(code.dtype) and zero.dtype == code.dtype else None


@dataclass(frozen=True)
class Quantised:
    """A node that holds the codes of another, all with one scale and one zero point."""

    values: Node
    scale: Expr
    zero: Expr

    @staticmethod
    def of(node: Node) -> "Quantised | None":
        if not isinstance(node.workload, Loops) or not rounding_in(node.workload.nest.value):
            return None
        formula = Formula.of(node)
        assert formula
        parts = rounding_in(formula.value)
        assert parts
        steps, zero = parts
        if steps.op != "div" or zero.op != "cast" or zero.arguments[0].dtype != node.dtype:
            return None
        value, scale = steps.arguments
        element = value.arguments[0] if value.op == "cast" and value.arguments[0].dtype.kind == "half" else value
        if element.op != "load" or not formula.is_in_place(element) or scale.axes or zero.axes:
            return None
        return Quantised(node_of(element), scale, zero.arguments[0])

    def code(self, value: Expr) -> Expr:
        return code_of(widened(value) / self.scale, self.zero)

    def undoes(self, source: Dequantised) -> bool:
        return source.dtype == F32 and source.scale is self.scale and source.zero is self.zero


def rounding_in(code: Expr) -> tuple[Expr, Expr] | None:
    """The steps and the zero point, both as floats, if an expression has the form that `code_of` gives."""
    if code.op != "cast" or not is_code(code.dtype) or code.arguments[0].op != "add":
        return None
    rounded, zero = code.arguments[0].arguments
    return (rounded.arguments[0], zero) if rounded.op == "round" and rounded.dtype == F32 else None


def known_values(value: Expr, axes: Sequence[Expr]) -> Array | None:
    """An expression's values, if they do not depend on the inputs. They have a dimension for each of these axes.

    That dimension has one element if the expression does not depend on the axis.
    """
    own = tuple(axis for axis in axes if axis in value.axes)
    if len(own) < len(value.axes) or any(constant_value(node_of(each)) is None for each in loads(value)):
        return None
    values = constant_value(Formula(own, value).node())
    return None if values is None else values.reshape([axis.extent if axis in own else 1 for axis in axes])


def is_positive(scale: Expr, axes: Sequence[Expr] = ()) -> bool:
    """Whether a scale is known to be above zero, so that the codes are in the order of their values."""
    values = known_values(scale, axes)
    return values is not None and bool((values > 0).all())
