"""A first-principles estimate of a loop nest's time, which ranks tiles and feeds the cost model."""

import math
from collections import Counter
from dataclasses import dataclass

from tilewright.ir.expr import Expr, cost, nodes
from tilewright.ir.functions import POLYNOMIALS, REDUCTIONS
from tilewright.targets.target import CACHE_LINE

from ..layout import ceil_div
from .plan import LoopPlan

_LATENCY = 4
"""The cycles before an addition's result can be added to again."""
_JOIN_LATENCY = 30
"""The cycles that it takes to reduce a vector's lanes to one value."""
_HAND_OVER = 1500
"""The cycles that it takes to start other threads and wait for them."""
_BYTES_PER_CYCLE = (64, 32, 16)
"""The bandwidth of the first-level cache, of the second, and of whatever lies beyond."""
_TEMPORARY_REGISTERS = 4
_REGISTERS_PER_POLYNOMIAL = 3
_SCATTERED_VECTORS = 0.56
"""Beginning to read in another place costs about as much as reading so many vectors more."""
_PART_OF_A_LINE = 1.25
"""The cost of taking less than a cache line from each row, since the line may be gone before the rest is read."""
_FAR_BYTES = 512
"""Rows of a tile that lie so far apart are each a stream of their own to the processor's prefetchers."""


@dataclass(frozen=True)
class LoopCosts:
    """The parts of a whole nest's time, in cycles of one core."""

    arithmetic: float
    loads: Counter[str]
    """The cycles spent on loads, for each way of reading that `LoopPlan.reading` names."""
    waiting: float
    """The cycles spent waiting for a sum before its next term, or for a row's reductions before its results."""
    overhead: float
    memory: float
    registers: int
    busiest: float
    """The share of the work that the busiest thread has."""
    threads: int

    @property
    def core(self) -> float:
        # These costs overlap in part, so they combine to more than their maximum and less than their sum.
        busy = math.hypot(self.arithmetic, self.loads.total(), self.waiting)
        return busy + self.overhead

    @property
    def total(self) -> float:
        hand_over = _HAND_OVER if self.threads > 1 else 0
        return math.hypot(self.core, self.memory) * self.busiest + hand_over


def loop_costs(plan: LoopPlan) -> LoopCosts:
    form, schedule, target = plan.form, plan.schedule, plan.target
    vector_axes = [plan.vector_axis, *(plan.loops(node).in_vectors for node in form.reductions)]
    unrolled_axes = {each for node in form.reductions for each in plan.loops(node).unrolled}
    tiles = math.prod(map(plan.tiles, form.axes))

    def count(node: Expr, *more: Expr) -> float:
        """Count how often a node is computed, if it also varies along the axes in `more`."""
        axes = set(form.live({*node.axes, *more}))
        distinct = math.prod(ceil_div(form.extents[x], schedule.lanes if x in vector_axes else 1) for x in axes)
        # A node is hoisted out of the inner loops that it does not depend on, unless it is a reduction's plain term.
        is_hoisted = node.reduces or axes <= set(form.axes)
        deepest = max((at for at, each in enumerate(form.axes) if each in axes), default=-1)
        enclosing = form.axes[: deepest + 1] if is_hoisted else form.axes
        return distinct * math.prod(plan.tiles(each) for each in enclosing if each not in axes)

    def width(node: Expr) -> float:
        """Return how many registers one value of a node fills."""
        is_scalar = node.axes.isdisjoint(vector_axes)
        return 1 if is_scalar else max(1, schedule.lanes * node.dtype.bits / target.vector_bits)

    transposing = schedule.lanes / schedule.rows * (1 + schedule.lanes.bit_length()) / 2
    load_cycles = {"single": 0.5, "dense": 0.6, "strided": 2, "transposed": transposing, "gathered": schedule.lanes}

    # Counts of instructions are halved below, because a core issues two vector instructions in a cycle.
    arithmetic = waiting = 0.0
    loads = Counter[str]()
    registers = 0
    # An instruction on words takes the place of the operations that its term is written with.
    replaced = {each for total in plan.dots for each in nodes(*total.arguments, children=form.parts)}
    for node in form.nodes:
        if node.op == "load":
            address = form.addresses[node]
            reading = plan.reading(address, next((each for each in vector_axes if each in node.axes), None))
            # Unrolled windows overlap from one row of a tile to the next, so the rows share some loads.
            overlaps = any(address.offset.coefficient(x) == address.stride(plan.row_axis) != 0 for x in unrolled_axes)
            unshared = 1 / math.sqrt(min(schedule.rows, 6)) if overlaps else 1
            loads[reading] += count(node) * load_cycles[reading] * width(node) * unshared  # type: ignore[assignment]
        elif node.op in REDUCTIONS:
            loops = plan.loops(node)
            term = node.arguments[0]
            terms = count(node, *node.detail)
            length = form.extents[loops.in_vectors or form.axes[-1]]
            accumulators = min(schedule.vectors, ceil_div(length, schedule.lanes))
            if plan.row_axis in node.axes:
                accumulators *= min(schedule.rows, form.extents[plan.row_axis])

            if dots := plan.dots.get(node):
                # A tile's rows share the words of their windows, each of which takes a shuffle for each element.
                taps = math.prod(form.extents[x] for x in loops.unrolled)
                words = (schedule.rows + taps - 1) / (schedule.rows * taps)
                arithmetic += terms * sum(1 + words * (len(dot.elements) + 1) for dot in dots) / 2
            elif term.op != "mul":  # A product's addition is fused with it, and costs nothing more.
                arithmetic += terms * width(term) / 2
            chained = terms * _LATENCY / accumulators
            if loops.in_vectors is not None:
                arithmetic += count(node) * (schedule.vectors + 2 * schedule.lanes.bit_length()) / 2
                waiting += chained + count(node) * _JOIN_LATENCY / schedule.rows
            else:
                waiting += chained
                if loops.looped:
                    waiting += terms / accumulators
            registers = max(registers, int(accumulators * width(term) * (2 if unrolled_axes else 1)))
        elif node not in plan.kept.values() and node not in replaced:
            arithmetic += count(node) * cost(node) * width(node) / 2

    if any(node.op in POLYNOMIALS for node in form.nodes):
        registers = max(registers, _REGISTERS_PER_POLYNOMIAL * min(schedule.rows * schedule.vectors, 8))

    stores = count(form.nest.value, *form.axes)
    nbytes = form.result.operand.nbytes + sum(operand.nbytes for operand in form.nest.operands)
    level = sum(nbytes / schedule.split > size for size in (target.caches.l1, target.caches.l2))
    spilled = max(0, registers + _TEMPORARY_REGISTERS - target.unit.registers)
    spilling = 1 + spilled / target.unit.registers
    parts = plan.tiles(plan.split_axis)
    return LoopCosts(
        arithmetic * spilling * _line_waste(plan),
        loads,
        waiting,
        overhead=2 * tiles + stores / 2,
        memory=nbytes / _BYTES_PER_CYCLE[level] * (_scattering(plan) if 2 * nbytes > target.caches.l2 else 1),
        registers=registers,
        busiest=ceil_div(parts, schedule.split) / parts,
        threads=schedule.split,
    )


def _scattering(plan: LoopPlan) -> float:
    """How much slower memory is if a tile takes only a few cache lines from each of several distant rows."""
    if _row_distance(plan) < _FAR_BYTES:
        return 1
    row_bytes = plan.schedule.vectors * plan.schedule.lanes * plan.form.result.operand.dtype.size
    return 1 + _SCATTERED_VECTORS * plan.target.vector_bits / 8 / row_bytes


def _line_waste(plan: LoopPlan) -> float:
    is_narrow = plan.schedule.vectors * plan.target.vector_bits < 8 * CACHE_LINE
    return _PART_OF_A_LINE if is_narrow and not plan.dots and _row_distance(plan) >= 4 * CACHE_LINE else 1


def _row_distance(plan: LoopPlan) -> int:
    """The bytes from one row of a tile to the next in the result, or 0 if it has one row or no vectors."""
    result = plan.form.result
    if plan.schedule.rows == 1 or not plan.vector_axis:
        return 0
    return (result.stride(plan.row_axis) or 0) * result.operand.dtype.size
