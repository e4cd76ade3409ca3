"""Writing to places that indices give.

Updates take effect in row-major order, so of two for one place the later wins. With `combine`, which is `sum`, `prod`,
`max` or `min`, each is combined with what is there. A negative index counts from the end. An update that is out of
range is dropped: see `index_check`.
"""

import math
from collections.abc import Mapping, Sequence

from tilewright.ir.assumptions import is_at_most
from tilewright.ir.dtypes import BOOL, INT64, UINT8
from tilewright.ir.errors import GraphError
from tilewright.ir.expr import Expr, apply, constant, where
from tilewright.ir.formula import at, loops
from tilewright.ir.graph import Check, Node, Tensor
from tilewright.ir.scatter import Scatter

from .elementwise import axis_of, broadcast_at, broadcast_shape, convert, each, fold, widen
from .movement import broadcast_to, insert_axes, reshape, transpose, wrapped
from .scans import cumulative_sum


def put(x: Tensor, indices: Mapping[int, Tensor], values: Tensor, combine: str | None = None) -> Tensor:
    """`x` after NumPy's `x[:, i, j] = values`, for `indices={1: i, 2: j}`, or with `combine` after `ufunc.at`.

    `values` broadcasts to the shape of `x[:, i, j]`. In that, the axes of the indices come first unless the axes that
    they index are neighbours.
    """
    axes = sorted(indices)
    first, end = axes[0], axes[-1] + 1
    if end - first > len(axes):
        order = [*axes, *(axis for axis in range(x.rank) if axis not in indices)]
        moved = put(transpose(x, order), dict(enumerate(indices[axis] for axis in axes)), values, combine)
        return transpose(moved, list(map(order.index, range(x.rank))))
    before, indexed, after = x.shape[:first], x.shape[first:end], x.shape[end:]
    shape = broadcast_shape(*(index.shape for index in indices.values()))

    def place(*i: Expr) -> Expr:
        return flat_place([wrapped(broadcast_at(indices[axis], i), x.shape[axis]) for axis in axes], indexed)

    values = broadcast_to(without_leading_ones(values, len(before + shape + after)), (*before, *shape, *after))
    rows = Tensor(x.node, (1, math.prod(before), math.prod(indexed), math.prod(after)))
    return Tensor(scatter_rows(rows, loops(shape, place), values, combine).node, x.shape)


def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, axis: int, combine: str | None = None) -> Tensor:
    """The inverse of `gather_elements`. Of `updates`, only the part that `indices` covers is used."""
    axis = axis_of(axis, x.rank)
    limits = [*updates.shape, *(size for each, size in enumerate(x.shape) if each != axis)]
    sizes = [*indices.shape, *(size for each, size in enumerate(indices.shape) if each != axis)]
    if not indices.rank == updates.rank == x.rank or not all(map(is_at_most, sizes, limits)):
        raise GraphError(f"indices of shape {indices.shape} do not fit the array {x} and the updates {updates}")

    def place(*i: Expr) -> Expr:
        return flat_place([*i[:axis], wrapped(at(indices, *i), x.shape[axis]), *i[axis + 1 :]], x.shape)

    used = loops(indices.shape, lambda *i: at(updates, *i))
    rows = Tensor(x.node, (1, 1, x.node.size, 1))
    return Tensor(scatter_rows(rows, loops(indices.shape, place), used, combine).node, x.shape)


def put_where(x: Tensor, mask: Tensor, values: Tensor, first: int = 0) -> tuple[Tensor, list[Check]]:
    """`x` after NumPy's `x[mask] = values`, for a mask over the axes from `first` on, and what must be checked."""
    end = first + mask.rank
    if len(x.shape[first:end]) != mask.rank or broadcast_shape(mask.shape, x.shape[first:end]) != mask.shape:
        raise GraphError(f"a mask of shape {mask.shape} does not fit an array of shape {x.shape}")
    flat, rank = reshape(mask, [mask.node.size]), x.rank - mask.rank + 1
    values = without_leading_ones(values, rank)
    values = insert_axes(values, range(rank - values.rank))
    count = values.shape[first]
    values = broadcast_to(values, (*x.shape[:first], count, *x.shape[end:]))
    seen = cumulative_sum(convert(flat, INT64), 0)
    rows = Tensor(x.node, (*x.shape[:first], mask.node.size, *x.shape[end:]))

    def element(*i: Expr) -> Expr:
        source = 0 if count == 1 else at(seen, i[first]) - 1
        return where(at(flat, i[first]), at(values, *i[:first], source, *i[first + 1 :]), at(rows, *i))

    result = Tensor(loops(rows.shape, element).node, x.shape)
    if count == 1:
        return result, []
    differs = each(lambda total: apply("ne", total, count), fold("sum", convert(flat, INT64), [0]))
    return result, [Check(differs.node, f"{count} values are assigned through a mask that picks another number")]


def scatter_rows(x: Tensor, places: Tensor, new: Tensor, combine: str | None = None) -> Tensor:
    """The `Scatter` workload on `x`, which is (batch, heads, rows, depth). The others may have any shape."""
    if new.dtype != x.dtype:
        raise GraphError(f"values of {new.dtype} cannot be written into an array of {x.dtype}")
    if not x.node.size or not new.node.size:
        return x
    if combine and x.dtype == BOOL:
        logical = {"sum": "max", "prod": "min"}.get(combine, combine)
        return convert(scatter_rows(convert(x, UINT8), places, convert(new, UINT8), logical), BOOL)
    if combine and x.dtype.kind == "half":
        return convert(scatter_rows(widen(x), places, widen(new), combine), x.dtype)
    batch, heads, rows, depth = x.shape
    workload = Scatter(batch, heads, rows, depth, places.node.size // batch, rows, x.dtype, combine)
    return Tensor(Node.of(workload, x.node, new.node, places.node), x.shape)


def flat_place(indices: Sequence[Expr], shape: Sequence[int]) -> Expr:
    """The row-major position of an element, or one outside the array if an index is."""
    if len(indices) == 1:
        return indices[0]
    place = constant(0, INT64)
    for index, size in zip(indices, shape, strict=True):
        place = place * size + index
    for index, size in zip(indices, shape, strict=True):
        place = place if index.op == "axis" else where((index >= 0) & (index < size), place, -1)
    return place


def without_leading_ones(values: Tensor, rank: int) -> Tensor:
    """What is assigned may have more dimensions than its destination, if those have a size of 1."""
    extra = max(0, values.rank - rank)
    return Tensor(values.node, values.shape[extra:]) if all(size == 1 for size in values.shape[:extra]) else values
