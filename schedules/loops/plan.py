"""The schedule of a loop nest, and the plan that follows from it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

from tilewright.ir.dtypes import INT32
from tilewright.ir.errors import ScheduleError
from tilewright.ir.expr import Expr, nodes, operations
from tilewright.ir.operand import Operand
from tilewright.ir.sizes import Dim, is_fixed, maximum, minimum
from tilewright.targets.instructions import Instruction
from tilewright.targets.limits import MAX_THREADS
from tilewright.targets.target import CpuTarget

from ..knobs import Knobs
from ..layout import ceil_div
from ..storage import Packing, Storage
from .form import Address, LoopForm

LANES = (2, 4, 8, 16, 32, 64)
MAX_CELLS = 64
MAX_UNROLLED = 2048
"""The most terms of reductions that one tile may unroll."""
MAX_STRIDE = 4
"""Up to this stride, a vector is read with dense loads and a shuffle that drops the elements between."""
WORK_PER_THREAD = 1 << 14
"""Fewer operations than these take no longer than handing them to another thread."""


@dataclass(frozen=True)
class LoopSchedule(Knobs):
    """How to tile a nest. A tile has `rows` rows of `vectors` vectors each.

    Axes are numbered after merging, from the innermost, which is 0.
    """

    along: str
    """Vectors run along the `result`'s last axis, or only along each `reduction`.

    A reduction that is the same for all of a vector's results always has vectors of its own.
    """
    lanes: int
    vectors: int = 1
    rows: int = 1
    row_axis: int = 0
    unroll: int = 0
    """How many of each reduction's innermost axes are fully unrolled."""
    block: int = 0
    """If this is not 0, the last axis is cut into blocks of this many tiles, and the loop over them is outermost."""
    prefetch: bool = False
    """During a row's costliest reduction, fetch what the next tile of rows will read there."""
    split_axis: int = 0
    split: int = 1
    """How many threads share `split_axis`."""

    @property
    def threads(self) -> int:
        return self.split

    @property
    def sharing(self) -> tuple[int, ...]:
        return self.split, self.split_axis

    def __str__(self) -> str:
        words = [f"along={self.along} lanes={self.lanes} vectors={self.vectors}"]
        if self.rows > 1:
            words.append(f"rows={self.rows}@{self.row_axis}")
        if self.unroll > 0:
            words.append(f"unroll={self.unroll}")
        if self.block > 0:
            words.append(f"block={self.block}")
        if self.prefetch:
            words.append("prefetch")
        if self.split > 1:
            words.append(f"threads={self.split}@{self.split_axis}")
        return " ".join(words)


class ReductionLoops(NamedTuple):
    """A reduction's axes, sorted by how the kernel goes along them."""

    looped: tuple[Expr, ...]
    unrolled: tuple[Expr, ...]
    in_vectors: Expr | None


class Dot(NamedTuple):
    """Some bytes, each times its own element of a word."""

    elements: tuple[Expr, ...]
    word: Expr


class WordProducts(NamedTuple):
    """A sum whose term is the sum of some dot products, and an instruction for those in each of its widths."""

    total: Expr
    dots: tuple[Dot, ...]
    widths: Mapping[int, Instruction]


class LoopPlan:
    """The tiles that follow from a schedule. Making a plan checks that the schedule is legal."""

    dots: Mapping[Expr, tuple[Dot, ...]] = {}
    """For a sum that `instruction` computes, its term."""
    instruction: Instruction | None = None

    def __init__(self, form: LoopForm, schedule: LoopSchedule, target: CpuTarget) -> None:
        def require(condition: bool, rule: str) -> None:
            if not condition:
                raise ScheduleError(f"illegal schedule for {target}: {rule}")

        self.form = form
        self.schedule = schedule
        self.target = target
        require(schedule.along in ("result", "reduction"), "vectors run along the result or a reduction")
        require(schedule.lanes in LANES, "no vectors of that width")
        require(min(schedule.rows, schedule.vectors) > 0 and schedule.rows * schedule.vectors <= MAX_CELLS, "bad tile")
        require(0 <= schedule.unroll <= 8 and 0 <= schedule.block < 2**31, "the unrolling or the block is out of range")
        require(all(0 <= at < len(form.axes) for at in (schedule.row_axis, schedule.split_axis)), "no such axis")

        self.row_axis = form.axes[-1 - schedule.row_axis]
        self.split_axis = form.axes[-1 - schedule.split_axis]
        self.vector_axis = form.axes[-1] if schedule.along == "result" else None
        require(schedule.rows == 1 or self.row_axis is not self.vector_axis, "rows and vectors need an axis each")
        self.tile = dict.fromkeys(form.axes, 1) | {self.row_axis: schedule.rows}
        if self.vector_axis:
            self.tile[self.vector_axis] = schedule.lanes * schedule.vectors
        self.kept = form.kept if self.vector_axis else {}

        most_threads = min(MAX_THREADS, self.tiles(self.split_axis)) if form.is_fixed else MAX_THREADS
        require(1 <= schedule.split <= most_threads, "a thread has no work")
        is_cut = schedule.block > 0 or (schedule.split > 1 and schedule.split_axis == 0)
        require(not (self.kept and is_cut), "a row whose terms are kept must be done in one piece")
        unrolled = sum(math.prod(form.extents[x] for x in self.loops(node).unrolled) - 1 for node in form.reductions)
        require(unrolled * schedule.rows * schedule.vectors <= MAX_UNROLLED, "too many terms are written out")

    def multiplying(self, products: WordProducts | None) -> Self:
        """Compute a sum with its instruction, if that has vectors of the schedule's width."""
        if products and self.vector_axis in products.total.axes:
            self.instruction = products.widths.get(self.schedule.lanes * INT32.bits)
            self.dots = {products.total: products.dots} if self.instruction else {}
        return self

    def tiles(self, axis: Expr) -> int:
        return ceil_div(self.form.extents[axis], self.tile[axis])

    @cached_property
    def threads(self) -> Dim:
        """Where sizes are only known at run time, a call takes no more threads than it has work for."""
        if self.form.is_fixed:
            return self.schedule.split
        return minimum(self.schedule.split, maximum(1, self.form.nest.operations // WORK_PER_THREAD))

    @cached_property
    def split_axes(self) -> list[Expr]:
        """The axes that threads may share, the preferred one first. A call takes the first that is long enough."""
        if self.form.is_fixed:
            return [self.split_axis]
        others = self.form.axes[:-1] if self.form.has_rows else self.form.axes
        return list(dict.fromkeys([self.split_axis, *others]))

    def loops(self, reduction: Expr) -> ReductionLoops:
        """Decide how a reduction runs. If its terms are not vectors yet, it gets vectors along an axis of its own."""
        axes = self.form.live(reduction.detail)
        has_result_vectors = self.vector_axis in reduction.axes
        has_outer_vectors = any(self._has_vectors(each, reduction) for each in self.form.reductions)
        if axes and not has_result_vectors and not has_outer_vectors:
            dense = [each for each in axes if set(self.form.strides(reduction.arguments[0], each)) == {1}]
            in_vectors = (dense or axes)[-1]
            return ReductionLoops(tuple(each for each in axes if each is not in_vectors), (), in_vectors)
        unroll = self.schedule.unroll if has_result_vectors else 0
        looped = max(0, len(axes) - unroll)
        while not is_fixed(*(self.form.extents[each] for each in axes[looped:])):
            looped += 1
        return ReductionLoops(axes[:looped], axes[looped:], None)

    def reading(self, address: Address, axis: Expr | None) -> str:
        """How a vector along an axis is read: `single`, `dense`, `strided`, `transposed` or `gathered`."""
        stride = address.stride(axis) if axis else 0
        if stride == 0 and not any(axis and form.coefficient(axis) for form in address.forms):
            return "single"
        if stride == 1:
            return "dense"
        is_square = axis is self.vector_axis and 4 <= self.schedule.rows <= self.schedule.lanes
        if stride and is_square and address.stride(self.row_axis) == 1:
            return "transposed"
        return "strided" if stride and is_fixed(stride) and 1 < stride <= MAX_STRIDE else "gathered"

    @cached_property
    def prefetches(self) -> dict[Expr, list[tuple[Address, int]]]:
        """Maps the costliest reduction over rows to the addresses that it prefetches and how many elements ahead."""
        form = self.form
        vector_axes = {node: axis for node in form.reductions if (axis := self.loops(node).in_vectors)}
        outer = form.axes[:-1] if self.vector_axis else form.axes
        if not (self.schedule.prefetch and vector_axes and outer):
            return {}
        node = max(vector_axes, key=lambda each: operations(each.arguments[0]))
        next_rows = outer[-1]
        read = [form.addresses[x] for x in nodes(node, children=form.parts) if x.op == "load"]
        dense = [x for x in read if x.stride(vector_axes[node]) == 1 and not x.atoms and x.stride(next_rows)]
        return {node: [(x, x.offset.coefficient(next_rows) * self.tile[next_rows]) for x in dense]}

    @cached_property
    def storage(self) -> Storage:
        return Storage(self.form.nest.stages)

    @property
    def workspace_bytes(self) -> int:
        return self.storage.workspace_bytes

    def packings(self, operands: Sequence[Operand]) -> dict[str, Packing]:
        return self.storage.packings([], {})

    def _has_vectors(self, outer: Expr, inner: Expr) -> bool:
        """Whether `inner` depends on an axis along which `outer` has vectors."""
        is_nested = outer.depth > inner.depth and bool(inner.axes & set(outer.detail))
        return is_nested and self.loops(outer).in_vectors in inner.axes
