"""Block programs on a GPU. A block's threads share each statement's points, and meet at a barrier after it."""

import itertools
import math
from collections.abc import Sequence

from tilewright.ir.blocks import Dot, Loop, Statement, Write
from tilewright.ir.dtypes import F32
from tilewright.ir.expr import Expr, reduce
from tilewright.ir.functions import REDUCTIONS
from tilewright.schedules.gpu.blocks import BlockStep
from tilewright.schedules.gpu.loops import extent_of
from tilewright.schedules.layout import ceil_div
from tilewright.targets.gpus import WARP

from ..values import Value
from .fragments import Terms, multiply, split, zero_sums
from .scope import Scope, join
from .thread import Place, Thread


def run_blocks(thread: Thread, step: BlockStep) -> None:
    program = step.program
    places = {home: thread.shared() + at for home, at in step.shared.items()}
    places |= {home: thread.homes[home.name] + thread.block * home.nbytes for home in step.spilled}
    thread.homes |= {name: places[home] for name, home in program.homes.items()}
    for number in thread.fn.loop(thread.block, program.programs, step.blocks):
        _run(thread, step, program.body, thread.unravel(thread.fn.index(number), program.grid[::-1]))


def _run(thread: Thread, step: BlockStep, body: Sequence[Statement], place: Place) -> None:
    for statement in body:
        if isinstance(statement, Loop):
            count = thread.as_index(Scope.of(thread, place).value(statement.count).lane(0).intrinsic("smax", 0))
            if statement.count.op != "constant":
                thread.barrier()  # The body may overwrite what the count was read from.
            for index in thread.fn.loop(thread.index(0), count):
                _run(thread, step, statement.body, {**place, statement.variable: thread.fn.index(index)})
            continue
        if isinstance(statement, Write):
            _write(thread, step, statement, place)
        elif statement.target.dtype == F32:
            _multiply(thread, step, statement, place)
        else:
            _write(thread, step, _as_write(statement), place)
        thread.barrier()


def _as_write(dot: Dot) -> Write:
    products = reduce("sum", dot.a * dot.b, dot.axes[2])
    return Write(dot.target, dot.axes[:2], dot.target + products if dot.accumulates else products)


def _write(thread: Thread, step: BlockStep, write: Write, place: Place) -> None:
    """A team of threads takes each point. One past the last point repeats it without storing, to meet every barrier."""
    points, team = extent_of(write.axes), _team(write, step.threads)
    member = thread.number % team
    for first in thread.fn.loop(thread.index(0), points, step.threads // team):
        point, scope = thread.number // team + first, Scope.of(thread, place)
        scope.bind(write.axes, point.intrinsic("smin", points - 1))
        if team > 1:
            scope.values[write.value] = join(thread, write.value, scope.reduce(write.value, member, team), team)
        with thread.fn.when((point < points) & member.equals(0)):
            mask = scope.value(write.mask).lane(0) if write.mask else True
            scope.store(write.target, scope.value(write.value), mask)


def _team(write: Write, threads: int) -> int:
    """A reduction gets the threads that its points leave idle, and a warp if it runs along the innermost axis."""
    if write.value.op not in REDUCTIONS:
        return 1
    (over,) = write.value.detail
    is_innermost = not write.axes or over.name > write.axes[-1].name  # Axes are named in the order in which they lie.
    wanted = min(over.extent, max(threads // extent_of(write.axes), WARP if is_innermost else 1))
    return 1 << wanted.bit_length() - 1


def _multiply(thread: Thread, step: BlockStep, dot: Dot, place: Place) -> None:
    """Multiply on the tensor cores, with each f32 as two terms of tf32. The warps take tiles of the result in turn.

    The products of the small terms have sums of their own, which an infinite operand would make NaN.
    """
    m, n, k = dot.axes
    height, width = _warp_tile(m.extent, n.extent, step.warps)
    across = ceil_div(n.extent, width)
    line, word = thread.lane // 4, thread.lane % 4

    def terms(element: Expr, axis: Expr, points: Sequence[tuple[Value, Value]]) -> Terms:
        values = []
        for own_line, own_k in points:
            inside = {axis: own_line.intrinsic("smin", axis.extent - 1), k: own_k.intrinsic("smin", k.extent - 1)}
            value = Scope.of(thread, {**place, **inside}).value(element).lane(0)
            values.append((own_k < k.extent).select(value, 0) if k.extent % 8 else value)
        return split(thread, values, F32, 1 if step.holds_halves(element) else 2)

    for tile in thread.fn.loop(thread.warp, ceil_div(m.extent, height) * across, step.warps):
        tops = [tile // across * height + x for x in range(0, height, 16)]
        lefts = [tile % across * width + x for x in range(0, width, 8)]
        count = len(tops) * len(lefts)
        sums = zero_sums(thread) * (2 * count)  # The fragments of the large products, and then those of the small.
        for first in thread.fn.loop(thread.index(0), k.extent, 8, sums):
            depths = word + first, word + first + 4
            a = [terms(dot.a, m, [(line + top + x, y) for y in depths for x in (0, 8)]) for top in tops]
            b = [terms(dot.b, n, [(line + left, y) for y in depths]) for left in lefts]
            for number, ((x, *x_rest), (y, *y_rest)) in enumerate(itertools.product(a, b)):
                large, small = _fragment(number), _fragment(count + number)
                sums[large] = multiply(thread, F32, x, y, sums[large])
                for pair in (*((each, y) for each in x_rest), *((x, each) for each in y_rest)):
                    sums[small] = multiply(thread, F32, *pair, sums[small])
        for number, (top, left) in enumerate(itertools.product(tops, lefts)):
            for at, (most, rest) in enumerate(
                zip(sums[_fragment(number)], sums[_fragment(count + number)], strict=True)
            ):
                row, column = line + top + at // 2 * 8, word * 2 + left + at % 2
                with thread.fn.when((row < m.extent) & (column < n.extent)):
                    scope = Scope.of(thread, {**place, m: row, n: column})
                    value = (most.intrinsic("fabs") < math.inf).select(most + rest, most).splat(1)
                    scope.store(dot.target, value + scope.value(dot.target) if dot.accumulates else value)


def _fragment(number: int) -> slice:
    return slice(4 * number, 4 * number + 4)


def _warp_tile(rows: int, columns: int, warps: int) -> tuple[int, int]:
    """The largest tile of which every warp gets one."""
    tiles = (32, 32), (16, 32), (16, 16), (16, 8)
    return next((x for x in tiles if (rows // x[0]) * (columns // x[1]) >= warps), tiles[-1])
