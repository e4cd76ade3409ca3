"""Winograd's and Strassen's algorithms: the transforms before and after the planes' product."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from tilewright.ir.contraction import SUM
from tilewright.ir.expr import Expr
from tilewright.ir.operand import Role
from tilewright.ir.workload import Fused
from tilewright.schedules.algorithms.bilinear import Table
from tilewright.schedules.algorithms.plans import LibraryPlan, Planes, Strassen, TransformedPlan, Winograd
from tilewright.schedules.contraction.plan import Plan
from tilewright.schedules.ranges.repeated import RepeatedPlan

from ..builder import Span
from ..cover import repeated_phases
from ..elementwise import evaluate
from ..kernel import Frame, Phase, Phases
from ..values import Index, Pointer, Value, both, element_type, even_share, minimum
from ..vectors import Vectors
from .library import call_library
from .phases import contraction_phases


def algorithm_phases(plan: Plan | TransformedPlan | LibraryPlan | RepeatedPlan) -> Phases:
    if isinstance(plan, RepeatedPlan):
        return repeated_phases(algorithm_phases, plan)
    if isinstance(plan, LibraryPlan):
        return [(partial(call_library, plan), 1)]
    return _transformed_phases(plan) if isinstance(plan, TransformedPlan) else contraction_phases(plan)


def _transformed_phases(plan: TransformedPlan) -> Phases:
    algorithm, threads = plan.algorithm, plan.schedule.threads
    if isinstance(algorithm, Winograd) and plan.schedule.bands:
        return [(partial(_bands, plan, algorithm), threads)]
    if isinstance(algorithm, Winograd):
        before, after = (partial(_shared_tiles, each, algorithm, threads) for each in (_pixels_in, _pixels_out))
    else:
        assert isinstance(algorithm, Strassen)
        before, after = (partial(each, algorithm, threads) for each in (_blocks_in, _blocks_out))
    phases: Phases = [(before, threads), *contraction_phases(plan.inner), (after, threads)]
    return [(partial(_with_planes, plan, phase), count) for phase, count in phases]


def _with_planes(plan: TransformedPlan, phase: Phase, frame: Frame, thread: Index) -> None:
    phase(_planes_at(plan, frame, frame.scratch), thread)


def _planes_at(plan: TransformedPlan, frame: Frame, scratch: Pointer) -> Frame:
    homes = {each.name: scratch + at for each, at in zip(plan.algorithm.planes, plan.offsets, strict=False)}
    return frame.within(homes, scratch + plan.offsets[-2])


def _vectors(frame: Frame, workload: Fused) -> Vectors:
    return Vectors(frame.fn, element_type(workload.dtype), frame.fn.module.target.vector_bits // workload.dtype.bits)


def _combination(factors: Sequence[float], term: Callable[[int], Value]) -> Value:
    """It begins with a term that needs no multiplication, if there is one."""
    first, *rest = sorted((at for at, factor in enumerate(factors) if factor), key=lambda at: factors[at] != 1)
    total = term(first) * factors[first]
    for at in rest:
        factor = factors[at]
        if factor == 1:
            total += term(at)
        elif factor == -1:
            total -= term(at)
        else:
            total = term(at).multiply_add(factor, total)
    return total


def _finished(frame: Frame, workload: Fused, total: Value, column: Index, position: Index, count: int) -> None:
    """Apply the epilogue, and store the results from a flat position on."""
    vectors = _vectors(frame, workload)

    def read(symbol: Expr) -> Value:
        if symbol.name == SUM:
            return total
        place = column if symbol.operand.role is Role.BIAS else position
        return vectors.load(frame.pointer(symbol.name, symbol.dtype) + place, count)

    result = evaluate(frame.fn, workload.epilogue, read)
    vectors.store(frame.pointer("out", workload.dtype) + position, result, count)


def _bands(plan: TransformedPlan, algorithm: Winograd, frame: Frame, thread: Index) -> None:
    """A short last band multiplies some rows that an earlier one left, and never reads their products."""
    frame = _planes_at(plan, frame, frame.scratch + thread * plan.offsets[-1])
    for band in frame.fn.loop(*even_share(algorithm.repeats, thread, plan.schedule.threads)):
        first = band * algorithm.band
        stop = minimum(first + algorithm.band, algorithm.tiles)
        _pixels_in(algorithm, frame, first, stop, first)
        for phase, _ in contraction_phases(plan.inner):
            phase(frame, 0)
        _pixels_out(algorithm, frame, first, stop, first)


def _shared_tiles(step: Callable[..., None], algorithm: Winograd, threads: int, frame: Frame, thread: Index) -> None:
    step(algorithm, frame, *even_share(algorithm.tiles, thread, threads), 0)


def _tiles(algorithm: Winograd, frame: Frame, start: Index, stop: Index) -> Iterator[tuple[Index, Index, list[Index]]]:
    """Each tile's number, its image, and the row and the column of its first result."""
    _, down, across = algorithm.grid
    for number in frame.fn.loop(start, stop):
        yield (
            number,
            number // (down * across),
            [number // across % down * algorithm.tile, number % across * algorithm.tile],
        )


def _is_inside(start: Index, step: int, last_start: int, size: int) -> Value | bool:
    """Whether `start + step` lies in a side of an image. It is only tested if some tile could fail."""
    return both(step >= 0 or start + step >= 0, last_start + step < size or start + step < size)


def _on_both_sides(table: Table, square: Sequence[Sequence[Value]]) -> Iterator[tuple[int, int, Value]]:
    """`square` is given by columns."""
    halfway = [[_combination(line, column.__getitem__) for line in table] for column in square]
    for i in range(len(table)):
        for j, line in enumerate(table):
            yield i, j, _combination(line, [column[i] for column in halfway].__getitem__)


def _pixels_in(algorithm: Winograd, frame: Frame, start: Index, stop: Index, first: Index) -> None:
    """Padding is read from a row of zeros."""
    conv, planes, side, fn = algorithm.conv, algorithm.planes[0], algorithm.tile + 2, frame.fn
    vectors, x = _vectors(frame, conv), frame.pointer("x", conv.dtype)
    zeros = fn.value(fn.module.constant("tilewright_padding", bytes(conv.channels * conv.dtype.size)))
    for number, image, corner in _tiles(algorithm, frame, start, stop):
        rows, columns = (
            [_is_inside(at, step - before, (count - 1) * algorithm.tile, size) for step in range(side)]
            for at, before, count, size in zip(corner, conv.pad, algorithm.grid[1:], conv.size, strict=False)
        )
        origin = (
            x
            + ((image * conv.size[0] + corner[0] - conv.pad[0]) * conv.size[1] + corner[1] - conv.pad[1])
            * conv.channels
        )

        def pixel(i: int, j: int) -> Pointer:
            own, is_inside = origin + (i * conv.size[1] + j) * conv.channels, both(rows[i], columns[j])  # noqa: B023
            if is_inside is True:
                return own
            return Pointer(is_inside.select(own.address, zeros) if isinstance(is_inside, Value) else zeros, own.element)

        pixels = [[pixel(i, j) for i in range(side)] for j in range(side)]
        row = frame.pointer(planes.name, conv.dtype) + (number - first) * conv.channels
        for channel, count in fn.tiles(Span.whole(conv.channels), vectors.lanes):
            square, written = (
                [[vectors.load(each + channel, count) for each in column] for column in pixels],
                row + channel,
            )
            for i, j, value in _on_both_sides(algorithm.tables.left, square):
                vectors.store(written + (i * side + j) * planes.stride, value, count)


def _pixels_out(algorithm: Winograd, frame: Frame, start: Index, stop: Index, first: Index) -> None:
    conv, planes, side, fn = algorithm.conv, algorithm.planes[1], algorithm.tile + 2, frame.fn
    vectors, (height, width) = _vectors(frame, conv), conv.output_size
    for number, image, corner in _tiles(algorithm, frame, start, stop):
        rows, columns = (
            [_is_inside(at, step, (count - 1) * algorithm.tile, size) for step in range(algorithm.tile)]
            for at, count, size in zip(corner, algorithm.grid[1:], conv.output_size, strict=True)
        )
        origin = ((image * height + corner[0]) * width + corner[1]) * conv.filters
        row = frame.pointer(planes.name, conv.dtype) + (number - first) * conv.filters
        for filter_, count in fn.tiles(Span.whole(conv.filters), vectors.lanes):
            read = row + filter_
            square = [
                [vectors.load(read + (i * side + j) * planes.stride, count) for i in range(side)] for j in range(side)
            ]
            for i, j, value in _on_both_sides(algorithm.tables.results, square):
                with fn.when(both(rows[i], columns[j])):
                    _finished(frame, conv, value, filter_, origin + filter_ + (i * width + j) * conv.filters, count)


def _blocks_in(algorithm: Strassen, threads: int, frame: Frame, thread: Index) -> None:
    """One row of every block stays in the cache while each plane's row is made from them."""
    matmul, side, vectors = algorithm.matmul, algorithm.side, _vectors(frame, algorithm.matmul)
    tables = (algorithm.tables.left, algorithm.tables.right)
    for planes, table, is_transposed in zip(algorithm.planes, tables, (matmul.ta, matmul.tb), strict=False):
        blocks = [divmod(number, side)[:: -1 if is_transposed else 1] for number in range(side * side)]
        for row in frame.fn.loop(*even_share(planes.shape[0], thread, threads)):
            read = frame.pointer(planes.like.name, matmul.dtype) + row * planes.like.shape[1]
            written = frame.pointer(planes.name, matmul.dtype) + row * planes.shape[1]
            for plane, factors in enumerate(table):
                for column, count in frame.fn.tiles(Span.whole(planes.shape[1]), vectors.lanes):
                    terms = [read + column + _block_start(planes, *each) for each in blocks]
                    total = _combination(factors, partial(_load, vectors, terms, count))
                    vectors.store(written + column + plane * planes.stride, total, count)


def _blocks_out(algorithm: Strassen, threads: int, frame: Frame, thread: Index) -> None:
    matmul, planes, vectors = algorithm.matmul, algorithm.planes[-1], _vectors(frame, algorithm.matmul)
    for row in frame.fn.loop(*even_share(planes.shape[0], thread, threads)):
        read = frame.pointer(planes.name, matmul.dtype) + row * planes.shape[1]
        for number, factors in enumerate(algorithm.tables.results):
            down, across = divmod(number, algorithm.side)
            for column, count in frame.fn.tiles(Span.whole(planes.shape[1]), vectors.lanes):
                here = read + column
                total = _combination(
                    factors, partial(_load, vectors, [here + at * planes.stride for at in range(planes.count)], count)
                )
                position = row * matmul.n + column + _block_start(planes, down, across)
                _finished(frame, matmul, total, column + across * planes.shape[1], position, count)


def _block_start(planes: Planes, down: int, across: int) -> int:
    return down * planes.shape[0] * planes.like.shape[1] + across * planes.shape[1]


def _load(vectors: Vectors, pointers: Sequence[Pointer], count: int, place: int) -> Value:
    return vectors.load(pointers[place], count)
