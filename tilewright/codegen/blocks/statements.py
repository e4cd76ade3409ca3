"""Block programs on a CPU. Threads share the grid, and a block's last axis runs in vectors.

Each row first works out how far from its start all its masks and bounds checks are sure to pass. That stretch runs
without them, and only the rest of the row tests them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from tilewright.ir.blocks import Dot, Loop, Statement, Write
from tilewright.ir.expr import Expr, apply, constant, nodes
from tilewright.ir.functions import REDUCTIONS, identity
from tilewright.ir.indexing import offset
from tilewright.schedules.blocks import BlockPlan

from .. import elementwise
from ..contraction.phases import contraction_phases
from ..kernel import Frame, Phases
from ..values import Index, Value, choose, even_share, minimum
from .values import Lanes, comparisons, conditions

UNROLL = 4


def block_phases(plan: BlockPlan) -> Phases:
    return [(partial(run_blocks, plan), plan.schedule.threads)]


def run_blocks(plan: BlockPlan, frame: Frame, thread: Index) -> None:
    """Emit one thread's share of the grid."""
    program = plan.program
    scratch = frame.scratch + thread * plan.thread_bytes
    homes = {name: scratch + plan.offsets[home] for name, home in program.homes.items()}
    frame = frame.within(homes, scratch + plan.offsets[None])
    for number in frame.fn.loop(*even_share(program.programs, thread, plan.schedule.threads)):
        places = {}
        for axis in program.grid:
            places[axis] = number % axis.extent
            number //= axis.extent
        _run(plan, program.body, Lanes(frame, places))


def _run(plan: BlockPlan, body: Sequence[Statement], outer: Lanes) -> None:
    for statement in body:
        # Each statement starts with no known values, since an earlier one may have overwritten their sources.
        here = Lanes(outer.frame, outer.places)
        if isinstance(statement, Loop):
            count = statement.count.detail if statement.count.op == "constant" else here.of(statement.count).lane(0)
            for index in here.frame.fn.loop(0, count):
                _run(plan, statement.body, here.at(statement.variable, index))
        elif isinstance(statement, Dot):
            _multiply(plan, statement, here)
        elif statement.value.op in REDUCTIONS:
            _reduce(plan, statement, here)
        else:
            _write(statement, here)


def _multiply(plan: BlockPlan, dot: Dot, here: Lanes) -> None:
    frame = here.frame
    elements = {"a": dot.a, "b": dot.b, "out": dot.target}
    homes = {name: frame.pointer(x.name, x.dtype) + here.first(offset(x)) for name, x in elements.items()}
    for phase, _ in contraction_phases(plan.product(dot)):
        phase(frame.within(homes, frame.scratch), 0)


def _write(write: Write, here: Lanes) -> None:
    parts = [write.target, write.value]
    if write.mask:
        parts.append(write.mask)
    for row in _points(write.axes[:-1], here):
        vectors = _vectors(write.axes[-1], row, parts, write.mask) if write.axes else [(0, row)]
        for _, lanes in vectors:
            lanes.store(write.target, lanes.of(write.value), write.mask)


def _reduce(plan: BlockPlan, write: Write, here: Lanes) -> None:
    fn = here.frame.fn
    node = write.value
    (over,) = node.detail
    (term,) = node.arguments
    combines = REDUCTIONS[node.op].combines
    start = identity(node.op, node.dtype)
    if write.axes and over.name < write.axes[-1].name:
        # The reduced axis is not the innermost, so whole rows are combined into the result, one after another.
        step = replace(write, value=apply(combines, write.target, term))
        loop = Loop(over, constant(over.extent, over.dtype), (step,))
        _run(plan, [replace(write, value=constant(start, node.dtype)), loop], here)
        return

    def combined(x: Value, y: Value) -> Value:
        return elementwise.function(fn, combines, node.dtype, x, y)

    for row in _points(write.axes, here):
        sums = [elementwise.constant(fn, start, node.dtype).spread(_width(over, row, [term]))] * UNROLL
        for number, lanes in _vectors(over, row, [term], carry=sums):
            folded = combined(sums[number], lanes.of(term))
            sums[number] = lanes.used.select(folded, sums[number]) if lanes.used else folded
        total = combined(combined(*sums[:2]), combined(*sums[2:]))
        row.store(write.target, total.folded(combined))


def _points(axes: Sequence[Expr], here: Lanes) -> Iterator[Lanes]:
    """Emit a loop over each axis, and yield the point inside them all."""
    if not axes:
        yield here
        return
    for index in here.frame.fn.loop(0, axes[0].extent):
        yield from _points(axes[1:], here.at(axes[0], index))


def _width(axis: Expr, row: Lanes, parts: Sequence[Expr]) -> int:
    """Choose the lanes that fill a register with the widest real type, or fewer if the axis is short."""
    bits = max((each.dtype.bits for each in nodes(*parts) if each.dtype.is_real), default=32)
    register_lanes = row.frame.fn.module.target.vector_bits // max(32, bits)
    covering_lanes = 1 << (axis.extent - 1).bit_length()
    return min(register_lanes, covering_lanes)


def _vectors(
    axis: Expr, row: Lanes, parts: Sequence[Expr], mask: Expr | None = None, carry: list[Value] | None = None
) -> Iterator[tuple[int, Lanes]]:
    """Emit the loops along a row. Yield each vector's number within an unrolled iteration, and its lanes."""
    fn = row.frame.fn
    count = _width(axis, row, parts)
    row.hoist(axis, *parts)
    holding, clear = _clear_stretch(axis, row, parts, mask)
    done: Index = 0
    # The clear stretch takes an unrolled loop and then single vectors. The last loop, with all tests, does the rest.
    whole_vectors = axis.extent // count
    unrolls = dict.fromkeys((min(UNROLL, whole_vectors), 1)) if whole_vectors else {}
    for unroll in unrolls:
        stop = clear // count // unroll * unroll * count
        for start in fn.loop(done, stop, unroll * count, carry):
            for number in range(unroll):
                yield number, replace(row.at(axis, start + number * count), along=axis, count=count, holding=holding)
        done = stop
    for start in fn.loop(done, axis.extent, count, carry):
        lanes = replace(row.at(axis, start), along=axis, count=count)
        if axis.extent % count:
            lanes = replace(lanes, used=lanes.of(axis) < axis.extent)
        yield 0, lanes


def _clear_stretch(axis: Expr, row: Lanes, parts: Sequence[Expr], mask: Expr | None) -> tuple[set[Expr], Index]:
    """Return the masks and loads whose tests are affine along a row, and for how many points they all pass."""
    holding: set[Expr] = set()
    clear: Index = axis.extent
    for node, forms in (*conditions(*parts), *(comparisons(mask) if mask else ())):
        if node in holding or not all(row.is_even(x, axis) and abs(x.coefficient(axis)) < 2**31 for x in forms):
            continue
        holding.add(node)
        for form in (each for each in forms if each.bounds[0] < 0):
            # The form must not be negative. It starts at `slack`, and changes by `slope` from one point to the next.
            slack = row.first(form)
            slope = form.coefficient(axis)
            reach = minimum(clear, minimum(slack, 2**62) // -slope + 1) if slope < 0 else clear
            clear = choose(slack < 0, 0, reach)
    return holding, clear
