"""A first-principles estimate of a loop nest's time, which ranks tiles and feeds the cost model."""

import math
from collections import Counter
from dataclasses import dataclass

from tilewright.ir.expr import Expr, cost
from tilewright.ir.functions import REDUCTIONS

from ..layout import ceil_div
from .plan import LoopPlan

_LATENCY = 4
_HAND_OVER = 1500
_BYTES_PER_CYCLE = (64, 32, 16)
"""From each level of cache."""


@dataclass(frozen=True)
class LoopCosts:
    """In cycles of one core, for the whole nest."""

    arithmetic: float
    loads: Counter[str]
    """By the way in which they are read."""
    waiting: float
    """For one sum to finish before the next term, or for a row's reductions before its results."""
    overhead: float
    memory: float
    registers: int
    busiest: float
    """The share of the work that the busiest thread has."""
    threads: int

    @property
    def core(self) -> float:
        busy = math.hypot(self.arithmetic, self.loads.total(), self.waiting)
        return busy + self.overhead

    @property
    def total(self) -> float:
        return math.hypot(self.core, self.memory) * self.busiest + _HAND_OVER * (self.threads > 1)


def loop_costs(plan: LoopPlan) -> LoopCosts:
    form, schedule, target = plan.form, plan.schedule, plan.target
    in_vectors = {plan.vector_axis, *(plan.loops(node)[2] for node in form.reductions)}
    written = {each for node in form.reductions for each in plan.loops(node)[1]}
    tiles = math.prod(map(plan.tiles, form.axes))

    def count(node: Expr, *more: Expr) -> float:
        """How often a node is computed. What holds a reduction is not repeated in loops that it does not depend on."""
        axes = set(form.live({*node.axes, *more}))
        own = math.prod(ceil_div(form.extents[x], schedule.lanes if x in in_vectors else 1) for x in axes)
        deepest = max((at for at, each in enumerate(form.axes) if each in axes), default=-1)
        around = form.axes[: deepest + 1] if node.reduces or not axes - set(form.axes) else form.axes
        return own * math.prod(plan.tiles(each) for each in around if each not in axes)

    def width(node: Expr) -> float:
        return max(1, schedule.lanes * node.dtype.bits / target.vector_bits) if node.axes & in_vectors else 1

    arithmetic = waiting = 0.0
    loads, registers = Counter[str](), 0
    for node in form.nodes:
        if node.op == "load":
            address = form.addresses[node]
            reading = plan.reading(address, next((each for each in in_vectors if each in node.axes), None))
            squares = schedule.lanes / schedule.rows * (1 + schedule.lanes.bit_length()) / 2
            each = {"single": 0.5, "dense": 0.6, "strided": 2, "transposed": squares, "gathered": schedule.lanes}
            # Windows that are written out overlap from one row of a tile to the next.
            overlaps = any(address.offset.coefficient(x) == address.stride(plan.row_axis) != 0 for x in written)
            shared = 1 / math.sqrt(min(schedule.rows, 6)) if overlaps else 1
            loads[reading] += count(node) * each[reading] * width(node) * shared  # type: ignore[assignment]
        elif node.op in REDUCTIONS:
            terms, has_vectors = count(node, *node.detail), plan.loops(node)[2] is not None
            sums = min(schedule.rows, form.extents[plan.row_axis]) if plan.row_axis in node.axes else 1
            length = form.extents[plan.loops(node)[2] or form.axes[-1]]
            sums *= min(schedule.vectors, ceil_div(length, schedule.lanes))
            arithmetic += terms * width(node.arguments[0]) * (node.arguments[0].op != "mul") / 2
            arithmetic += count(node) * has_vectors * (schedule.vectors + 2 * schedule.lanes.bit_length()) / 2
            waiting += terms * _LATENCY / sums + has_vectors * count(node) * 30 / schedule.rows
            waiting += 0 if has_vectors or not plan.loops(node)[0] else terms / sums
            registers = max(registers, int(sums * width(node.arguments[0]) * (1 + bool(written))))
        elif node not in plan.kept.values():
            arithmetic += count(node) * cost(node) * width(node) / 2
    stores = count(form.nest.value, *form.axes)
    nbytes = form.result.operand.nbytes + sum(operand.nbytes for operand in form.nest.operands)
    level = sum(nbytes / schedule.split > size for size in (target.caches.l1, target.caches.l2))
    spilling = 1 + max(0, registers + 4 - target.unit.registers) / target.unit.registers
    parts = plan.tiles(plan.split_axis)
    return LoopCosts(
        arithmetic * spilling,
        loads,
        waiting,
        overhead=2 * tiles + stores / 2,
        memory=nbytes / _BYTES_PER_CYCLE[level],
        registers=registers,
        busiest=ceil_div(parts, schedule.split) / parts,
        threads=schedule.split,
    )
