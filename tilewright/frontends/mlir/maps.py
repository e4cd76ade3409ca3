"""MLIR's affine maps, as expressions."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from iree.compiler import ir

from tilewright.ir.dtypes import INT64
from tilewright.ir.errors import GraphError
from tilewright.ir.expr import Expr, constant

_AFFINE_STEPS: Mapping[Any, Callable[[Expr, Expr], Expr]] = {
    ir.AffineAddExpr: operator.add,
    ir.AffineMulExpr: operator.mul,
    ir.AffineModExpr: operator.mod,
    ir.AffineFloorDivExpr: operator.floordiv,
    ir.AffineCeilDivExpr: lambda x, y: (x + y - 1) // y,
}


def affine_results(map_: Any, operands: Sequence[Expr]) -> list[Expr]:
    """`operands` are the values of the map's dimensions, and then those of its symbols."""
    return [_index(each, operands[: map_.n_dims], operands[map_.n_dims :]) for each in map_.results]


def _index(node: Any, axes: Sequence[Expr], symbols: Sequence[Expr]) -> Expr:
    if symbols and (symbol := as_kind(ir.AffineSymbolExpr, node)) is not None:
        return symbols[int(symbol.position)]
    if (dimension := as_kind(ir.AffineDimExpr, node)) is not None:
        return axes[int(dimension.position)]
    if (number := as_kind(ir.AffineConstantExpr, node)) is not None:
        return constant(number.value, INT64)
    for kind, combine in _AFFINE_STEPS.items():
        if (step := as_kind(kind, node)) is not None:
            return combine(_index(step.lhs, axes, symbols), _index(step.rhs, axes, symbols))
    raise GraphError("a map with symbols is not supported")


def as_kind(kind: Any, node: Any) -> Any:
    """An affine expression as this subclass, or None if it is of another. Older bindings only give the base class."""
    try:
        return kind(node)
    except ValueError:
        return None
