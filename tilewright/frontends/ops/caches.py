"""Writing into a cache."""

import math

from tilewright.ir.dtypes import INT64
from tilewright.ir.errors import GraphError
from tilewright.ir.graph import Node, Tensor
from tilewright.ir.scatter import Scatter

from .elementwise import axis_of, convert
from .movement import reshape


def write_rows(
    x: Tensor, axis: int, places: Tensor, rows: Tensor, batch: int = 1, capacity: int | None = None
) -> Tensor:
    """`x` with these rows at these places along an axis. A place outside it is skipped: see `index_check`.

    With a `batch`, that many equal parts of `x` each have places of their own. With a `capacity`, the axis is first
    filled up to that size with zeros.
    """
    axis = axis_of(axis, x.rank)
    if rows.dtype != x.dtype:
        raise GraphError(f"rows of {rows.dtype} cannot be written into a cache of {x.dtype}")
    outer, size, inner = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    capacity = size if capacity is None else capacity
    if not outer * capacity * inner or (not places.node.size and capacity == size):
        return x
    count = places.node.size // batch
    scatter = Scatter(batch, outer // batch, size, inner, count, capacity, x.dtype)
    node = Node.of(scatter, x.node, reshape(rows, (outer, count, inner)).node, convert(places, INT64).node)
    return Tensor(node, (*x.shape[:axis], capacity, *x.shape[axis + 1 :]))
