"""The generator of a scatter. It copies the old rows only if the result lies elsewhere."""

from collections.abc import Callable
from functools import partial

from tilewright.ir.dtypes import INT64
from tilewright.ir.functions import REDUCTIONS
from tilewright.schedules.scatter import ScatterPlan

from .elementwise import function
from .kernel import Frame, Phases
from .values import I64, Index, Pointer, Value, element_type, minimum
from .vectors import Vectors


def scatter_phases(plan: ScatterPlan) -> Phases:
    return [(partial(_scatter, plan), 1)]


def _scatter(plan: ScatterPlan, frame: Frame, _: Index) -> None:
    scatter, fn = plan.scatter, frame.fn
    vectors = Vectors(fn, element_type(scatter.dtype), plan.schedule.lanes)
    x, new, out = (frame.pointer(name, scatter.dtype) for name in ("x", "new", "out"))
    heads, rows, depth = map(frame.size, (scatter.heads, scatter.rows, scatter.depth))
    count, capacity = frame.size(scatter.count), frame.size(scatter.capacity)
    combine = partial(function, fn, REDUCTIONS[scatter.combine].combines, scatter.dtype) if scatter.combine else None
    is_in_place = x.address.convert("ptrtoint", I64).equals(out.address.convert("ptrtoint", I64))
    for head in fn.loop(0, frame.size(scatter.batch * scatter.heads)):
        cache, kept = out + head * capacity * depth, minimum(rows, capacity)
        with fn.when(~is_in_place):
            _copy(vectors, x + head * rows * depth, cache, kept * depth)
        if scatter.capacity != scatter.rows:
            _copy(vectors, None, cache + kept * depth, (capacity - kept) * depth)
        for row in fn.loop(0, count):
            place = (frame.pointer("at", INT64) + head // heads * count + row).load()
            with fn.when((place >= 0) & (place < capacity)):
                _copy(vectors, new + (head * count + row) * depth, cache + place * depth, depth, combine)


def _copy(
    vectors: Vectors,
    source: Pointer | None,
    destination: Pointer,
    count: Index,
    combine: Callable[[Value, Value], Value] | None = None,
) -> None:
    """With no source, it writes zeros."""

    def move(start: Index, used: Index) -> None:
        values = vectors.load(source + start, used) if source else vectors.zero()
        if combine:
            values = combine(vectors.load(destination + start, used), values)
        vectors.store(destination + start, values, used)

    whole = count // vectors.lanes * vectors.lanes
    for start in vectors.fn.loop(0, whole, vectors.lanes):
        move(start, vectors.lanes)
    if (has_edge := whole < count) is not False:
        with vectors.fn.when(has_edge):
            move(whole, count - whole)
