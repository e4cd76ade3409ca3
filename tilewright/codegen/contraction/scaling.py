"""Finishing an update: `out = alpha * sums + beta * out`, from a tile in registers or from sums in memory.

Every block along k adds its part to the result, and only the first applies beta. A beta of 0 skips the read.
"""

from collections.abc import Mapping, Sequence
from functools import reduce

from tilewright.ir.update import CALL, Kind
from tilewright.schedules.contraction.plan import Plan
from tilewright.schedules.contraction.product import Access, Product
from tilewright.schedules.layout import round_up

from ..values import Index, Value, maximum, minimum, negated
from ..vectors import Vectors
from .epilogue import UNFINISHED, Strip, View
from .microkernel import Tile, accumulate, arrange, prefetch_results, strips_of
from .scalars import Scalar, combined


def update_tile(vectors: Vectors, plan: Plan, tile: Tile) -> None:
    prefetch_results(vectors, plan, tile)
    fn, product, strips = vectors.fn, plan.product, strips_of(vectors, plan, tile)
    sums = arrange(vectors, plan, tile, accumulate(vectors, plan, tile))
    along = strips[0].axis
    width = len(vectors.split(tile.sizes[along]))
    lines = combined(vectors, product, [sums[i : i + width] for i in range(0, len(sums), width)], along)
    sums = [vector for line in lines for vector in line]

    if plan.k.threads > 1:  # Alpha and beta wait until the threads' parts are added up.
        one, zero = Scalar.known(vectors, 1.0), Scalar.known(vectors, 0.0)
        _update_strips(vectors, strips, tile.views[UNFINISHED], sums, one, zero.one_if(tile.continues))
        return
    alpha, beta = scalars_of(vectors, product, tile.views)
    beta, out = beta.one_if(tile.continues), tile.views["out"]
    if not product.out.structure:
        _update_strips(vectors, strips, out, sums, alpha, beta)
        return
    assert product.triangle
    low, high = product.triangle.low, product.triangle.high
    is_clear_of_diagonal = tile.start[low] + tile.sizes[low] <= tile.start[high]
    if is_clear_of_diagonal is not False:
        with fn.when(is_clear_of_diagonal):
            _update_strips(vectors, strips, out, sums, alpha, beta)
    with fn.when(negated(is_clear_of_diagonal)):
        spilled = _on_stack(vectors, product, tile, strips, sums)
        update_lines(vectors, product, out, [spilled], alpha, beta, tile.sizes, tile.start["m"] - tile.start["n"])


def scalars_of(vectors: Vectors, product: Product, views: Mapping[str, View]) -> tuple[Scalar, Scalar]:
    """Alpha and beta. A product that overwrites its operand has a beta of 0."""
    call = views[CALL].origin
    beta = Scalar.known(vectors, 0.0) if product.ordered_axis else Scalar.of_call(vectors, product, call, "beta")
    return Scalar.of_call(vectors, product, call, "alpha"), beta


def update_pass(vectors: Vectors, product: Product, views: Mapping[str, View], parts: Sequence[View]) -> None:
    """Update the whole result with the total of these sums, in a fixed order. With none, only beta is applied."""
    alpha, beta = scalars_of(vectors, product, views)
    for batch in vectors.fn.loop(0, product.extents["batch"]):
        out, *sums = (view.at(batch=batch) for view in (views["out"], *parts))
        update_lines(vectors, product, out, sums, alpha, beta, product.extents, 0)


def update_lines(
    vectors: Vectors,
    product: Product,
    out: View,
    parts: Sequence[View],
    alpha: Scalar,
    beta: Scalar,
    sizes: Mapping[str, int],
    diagonal: Index,
) -> None:
    """Update a rectangle line by line, under masks that keep to the result's triangle if it has one.

    `diagonal` is the column in which the rectangle's first row meets the diagonal.
    """
    fn, structure = vectors.fn, product.out.structure
    outer, inner = ("n", "m") if product.extents["n"] == product.parts else ("m", "n")
    reads_old = (~beta.equals(0.0)).splat(vectors.lanes)
    for line in fn.loop(0, sizes[outer], product.parts):
        first: Index = 0
        stop: Index = sizes[inner]
        if structure and structure.upper:
            first = maximum(first, diagonal + line)
        elif structure:
            stop = minimum(stop, diagonal + line + product.parts)
        for place in fn.loop(first, stop, vectors.lanes):
            result, *sums = (view.at(**{outer: line, inner: place}).origin for view in (out, *parts))
            left = minimum(stop - place, vectors.lanes)
            is_inside = is_computed = vectors.counting(0) < vectors.counting(left, step=0)
            if structure and structure.kind is Kind.HERMITIAN:  # The diagonal has no imaginary parts.
                is_computed &= ~vectors.counting(place - (diagonal + line)).equals(1)
            total = vectors.zero()
            if sums:
                total = alpha.times(reduce(Value.__add__, (vectors.load_where(each, is_inside) for each in sums)))
            total = beta.times(vectors.load_where(result, is_computed & reads_old), plus=total)
            vectors.store_where(result, is_computed.select(total, 0.0), is_inside)


def _update_strips(
    vectors: Vectors, strips: Sequence[Strip], out: View, sums: Sequence[Value], alpha: Scalar, beta: Scalar
) -> None:
    results = list(sums)
    with vectors.fn.when(~alpha.equals(1.0), carry=results):
        results[:] = map(alpha.times, results)
    with vectors.fn.when(~beta.equals(0.0), carry=results):
        results[:] = [beta.times(strip.load(vectors, out), plus=x) for strip, x in zip(strips, results, strict=True)]
    for strip, result in zip(strips, results, strict=True):
        strip.store(vectors, out, result)


def _on_stack(vectors: Vectors, product: Product, tile: Tile, strips: Sequence[Strip], sums: Sequence[Value]) -> View:
    """A copy of a tile's sums, whose lines a loop can then go through."""
    stride = round_up(tile.sizes["n"], vectors.lanes) // product.parts
    digits = {"m": ((tile.sizes["m"], stride),), "n": ((tile.sizes["n"], 1),)}
    stack = vectors.fn.local(vectors.element, tile.sizes["m"] * stride)
    view = View(stack, Access(UNFINISHED, UNFINISHED, digits, product.dtype))
    for strip, vector in zip(strips, sums, strict=True):
        view.at(**strip.position).origin.store(vector)
    return view
