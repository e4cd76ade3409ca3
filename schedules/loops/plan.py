"""The schedule of a loop nest, and the plan that follows from it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from tilewright.ir.errors import ScheduleError
from tilewright.ir.expr import Expr, nodes, operations
from tilewright.ir.operand import Operand
from tilewright.targets.limits import MAX_THREADS
from tilewright.targets.target import CpuTarget

from ..knobs import Knobs
from ..layout import ceil_div
from ..storage import Packing, Storage
from .form import Address, LoopForm

LANES = (2, 4, 8, 16, 32, 64)
MAX_CELLS = 64
MAX_UNROLLED = 2048
"""The terms of a reduction that one tile may write out."""
MAX_STRIDE = 4
"""Up to this stride, a vector is loaded whole with the elements between, and picked from."""


@dataclass(frozen=True)
class LoopSchedule(Knobs):
    """A tile is `rows` by `vectors`. Axes are counted from the last, which is 0, after neighbours have merged."""

    along: str
    """Vectors run along the `result`'s last axis, or only along each `reduction`.

    A reduction that is the same for all of a vector's results always has vectors of its own.
    """
    lanes: int
    vectors: int = 1
    rows: int = 1
    row_axis: int = 0
    unroll: int = 0
    """How many of each reduction's last axes are written out."""
    block: int = 0
    """If not 0, so many tiles of the last axis are done for all other indices before the next so many."""
    prefetch: bool = False
    """During a row's costliest reduction, fetch what the next tile of rows will read there."""
    split_axis: int = 0
    split: int = 1
    """The threads that share that axis."""

    @property
    def threads(self) -> int:
        return self.split

    def __str__(self) -> str:
        words = [
            f"along={self.along} lanes={self.lanes} vectors={self.vectors}",
            f"rows={self.rows}@{self.row_axis}" * (self.rows > 1),
            f"unroll={self.unroll}" * (self.unroll > 0),
            f"block={self.block}" * (self.block > 0),
            "prefetch" * self.prefetch,
            f"threads={self.split}@{self.split_axis}" * (self.split > 1),
        ]
        return " ".join(filter(None, words))


class LoopPlan:
    def __init__(self, form: LoopForm, schedule: LoopSchedule, target: CpuTarget) -> None:
        def require(condition: bool, rule: str) -> None:
            if not condition:
                raise ScheduleError(f"illegal schedule for {target}: {rule}")

        self.form, self.schedule, self.target = form, schedule, target
        require(schedule.along in ("result", "reduction"), "vectors run along the result or a reduction")
        require(schedule.lanes in LANES, "no vectors of that width")
        require(min(schedule.rows, schedule.vectors) > 0 and schedule.rows * schedule.vectors <= MAX_CELLS, "bad tile")
        require(0 <= schedule.unroll <= 8 and 0 <= schedule.block < 2**31, "the unrolling or the block is out of range")
        require(all(0 <= at < len(form.axes) for at in (schedule.row_axis, schedule.split_axis)), "no such axis")
        self.row_axis, self.split_axis = form.axes[~schedule.row_axis], form.axes[~schedule.split_axis]
        self.vector_axis = form.axes[-1] if schedule.along == "result" else None
        require(schedule.rows == 1 or self.row_axis is not self.vector_axis, "rows and vectors need an axis each")
        self.tile = dict.fromkeys(form.axes, 1) | {self.row_axis: schedule.rows}
        if self.vector_axis:
            self.tile[self.vector_axis] = schedule.lanes * schedule.vectors
        self.kept = form.kept if self.vector_axis else {}
        require(1 <= schedule.split <= min(MAX_THREADS, self.tiles(self.split_axis)), "a thread has no work")
        is_cut = schedule.block or (schedule.split > 1 and not schedule.split_axis)
        require(not (self.kept and is_cut), "a row whose terms are kept must be done in one piece")
        written = sum(math.prod(form.extents[each] for each in self.loops(node)[1]) - 1 for node in form.reductions)
        require(written * schedule.rows * schedule.vectors <= MAX_UNROLLED, "too many terms are written out")

    def tiles(self, axis: Expr) -> int:
        return ceil_div(self.form.extents[axis], self.tile[axis])

    def loops(self, reduction: Expr) -> tuple[tuple[Expr, ...], tuple[Expr, ...], Expr | None]:
        """A reduction's axes: those that are loops, those written out inside them, and the one in vectors, if any."""
        axes = self.form.live(reduction.detail)
        has_vectors = any(self._has_vectors(each, reduction) for each in self.form.reductions)
        if axes and self.vector_axis not in reduction.axes and not has_vectors:
            dense = [each for each in axes if set(self.form.strides(reduction.arguments[0], each)) == {1}]
            last = (dense or axes)[-1]
            return tuple(each for each in axes if each is not last), (), last
        count = max(0, len(axes) - self.schedule.unroll * (self.vector_axis in reduction.axes))
        return axes[:count], axes[count:], None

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
        return "strided" if stride and 1 < stride <= MAX_STRIDE else "gathered"

    @cached_property
    def prefetches(self) -> dict[Expr, list[tuple[Address, int]]]:
        """For a reduction, what it fetches with each term, and how many elements ahead."""
        form = self.form
        across = {node: axis for node in form.reductions if (axis := self.loops(node)[2])}
        outer = form.axes[: -1 if self.vector_axis else None]
        if not (self.schedule.prefetch and across and outer):
            return {}
        node = max(across, key=lambda each: operations(each.arguments[0]))
        read = [form.addresses[x] for x in nodes(node, children=form.parts) if x.op == "load"]
        dense = [x for x in read if x.stride(across[node]) == 1 and not x.atoms and x.stride(outer[-1])]
        return {node: [(x, x.offset.coefficient(outer[-1]) * self.tile[outer[-1]]) for x in dense]}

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
        return outer.depth > inner.depth and bool(inner.axes & set(outer.detail)) and self.loops(outer)[2] in inner.axes
