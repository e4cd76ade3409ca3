"""Picking the elements at which a mask is true. How many there are is only known at run time."""

from collections.abc import Callable

from tilewright.ir.dtypes import BOOL, INT64
from tilewright.ir.expr import where
from tilewright.ir.formula import at, loops
from tilewright.ir.graph import Tensor
from tilewright.ir.interpreter import constant_value
from tilewright.ir.sizes import Dim

from .elementwise import convert, fold, full
from .scans import cumulative_sum
from .scatters import scatter_rows


def true_places(mask: Tensor, measure: Callable[[Tensor, Dim], Dim]) -> Tensor:
    """The flat positions of the elements that are not zero. `measure` takes their count and its bound."""
    flat = Tensor(convert(mask, BOOL).node, (mask.node.size,))
    if (known := constant_value(flat.node)) is not None:
        return Tensor.constant(known.nonzero()[0])
    ones = convert(flat, INT64)
    count, seen = measure(fold("sum", ones, [0]), flat.node.size), cumulative_sum(ones, 0)
    places = loops(flat.shape, lambda i: where(at(flat, i), at(seen, i) - 1, -1))
    positions = scatter_rows(full((1, 1, count, 1), 0, INT64), places, loops(flat.shape, lambda i: i))
    return Tensor(positions.node, (count,))
