"""The choices that the search is offered for a loop nest."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from tilewright.ir.expr import cost
from tilewright.ir.nest import Nest
from tilewright.ir.sizes import typical, value_of
from tilewright.ir.workload import Workload
from tilewright.targets.target import CpuTarget

from ..knobs import Knobs
from ..layout import ceil_div
from ..menu import Chosen, Wish
from ..ranges.menu import Switch, widest_range
from .estimate import loop_costs
from .form import form_of
from .plan import LANES, WORK_PER_THREAD, LoopPlan, LoopSchedule

_MAX_TILE_OPERATIONS = 600
"""A larger tile gains nothing, and is slow to compile."""
_MAX_UNROLLED_TERMS = 49
"""The most terms that the search may unroll, which is enough for a window of 7 by 7."""
_DEFAULT_UNROLLED_TERMS = 9
_INNER_SHARE = 0.05
_NO_ROWS = -1
"""The choice of `row_axis` for a tile of one row."""
_LEAST_PIECE_BYTES = 256
_ONE_THREAD = (0, 1)
"""The choice of `share`, which pairs `split_axis` with `split`, for a kernel on one thread."""


class LoopMenu:
    family: ClassVar[type[Knobs]] = LoopSchedule

    def __init__(self, nest: Nest, target: CpuTarget, threads: int) -> None:
        form = form_of(nest)
        self._form = form
        self._target = target
        self._threads = threads
        self._last = form.axes[-1]
        self._operations = sum(min(cost(node), 40) + (node.op == "load") for node in form.nodes)
        self._columns = [form.live(node.detail) for node in form.reductions if self._last in node.axes]
        """The reduced axes of each reduction that varies along the row, as a pooling window does."""
        is_large = sum(operand.nbytes for operand in nest.operands) > target.caches.l2 // 4
        self._prefetches = self._form.has_rows and is_large and len(form.axes) > 1

    @property
    def knobs(self) -> dict[str, Callable[[Chosen], Sequence[Any]]]:
        return {
            "along": lambda _: ["result", "reduction"] if any(self._columns) else ["result"],
            "lanes": self._lanes,
            "unroll": self._unrolls,
            "row_axis": self._row_axes,
            "rows": self._rows,
            "vectors": self._vectors,
            "block": self._blocks,
            "prefetch": lambda _: (False, True) if self._prefetches else (False,),
            "share": self._shares,
        }

    def schedule(self, chosen: Chosen) -> LoopSchedule:
        knobs = dict(chosen)
        knobs["split_axis"], knobs["split"] = knobs.pop("share")
        knobs["row_axis"] = max(0, knobs["row_axis"])
        return LoopSchedule(**knobs)

    def chosen(self, schedule: LoopSchedule) -> dict[str, Any]:
        row_axis = schedule.row_axis if schedule.rows > 1 else _NO_ROWS
        return schedule.knobs() | {"row_axis": row_axis, "share": (schedule.split_axis, schedule.split)}

    def plan(self, schedule: LoopSchedule) -> LoopPlan:
        return LoopPlan(self._form, schedule, self._target)

    def starting_points(self) -> Iterator[Wish]:
        """Offer the tile with the lowest estimated time for each direction of vectors and each row axis."""

        def cycles(wish: Chosen) -> float:
            # Of tiles that look equally fast, the smaller is the safer.
            size: int = wish["rows"] * wish["vectors"] * max(5, self._operations)
            # Threads that share the outermost axis each keep one run of memory, as in the kernels before and after.
            inner: bool = wish["share"][1] > 1 and wish["share"][0] < len(self._form.axes) - 1
            return loop_costs(self.plan(self.schedule(wish))).total * (1 + size / 2500) * (1 + _INNER_SHARE * inner)

        best = []
        for along in self.knobs["along"]({}):
            head: dict[str, Any] = {"along": along, "block": 0, "prefetch": self._prefetches, "share": _ONE_THREAD}
            head["lanes"] = self._lanes(head)[-1]
            head["unroll"] = max(
                unroll
                for unroll in self._unrolls(head)
                if unroll < 2 or self._unrolled_terms(unroll) <= _DEFAULT_UNROLLED_TERMS
            )
            for row_axis in self._row_axes(head):
                with_axis = head | {"row_axis": row_axis}
                with_rows = [with_axis | {"rows": rows} for rows in self._rows(with_axis)]
                tiles = [wish | {"vectors": vectors} for wish in with_rows for vectors in self._vectors(wish)]
                tile = min(tiles, key=cycles)
                shares = (share for share in self._shares(tile) if not self._shares_cache_lines(*share))
                best.append(min((tile | {"share": share} for share in shares), key=cycles))
        return iter(sorted(best, key=cycles))

    def _shares_cache_lines(self, axis: int, threads: int) -> bool:
        """Whether each thread would write such short pieces of the result that they all fight for its cache lines."""
        form = self._form
        piece = math.prod(form.extents[each] for each in form.axes[~axis:]) * form.result.operand.dtype.size // threads
        return threads > 1 and axis + 1 < len(form.axes) and piece < _LEAST_PIECE_BYTES

    def economies(self, chosen: Chosen) -> Iterator[Wish]:
        return iter(())

    def _length(self, chosen: Chosen) -> int:
        """Return the extent of the longest axis that vectors run along."""
        form = self._form
        if chosen["along"] == "result":
            axes = [self._last, *(x for node in form.reductions if self._last not in node.axes for x in node.detail)]
        else:
            axes = [x for node in form.reductions for x in node.detail]
        return max(form.extents[each] for each in axes)

    def _lanes(self, chosen: Chosen) -> list[int]:
        """Offer lanes that fill a register with the widest type, and half as many, ignoring indices and flags."""
        form = self._form
        sizes = [node.dtype.size for node in form.nodes if node.dtype.is_real or node.op in ("load", "sum")]
        most = self._target.vector_bits // 8 // max([*sizes, form.result.operand.dtype.size])
        useful = [lanes for lanes in LANES if lanes <= most and (lanes == 2 or self._length(chosen) > lanes // 2)]
        return useful[-2:]

    def _unrolled_terms(self, unroll: int) -> int:
        if not unroll:
            return 1
        return sum(math.prod(self._form.extents[x] for x in axes[-unroll:]) for axes in self._columns)

    def _unrolls(self, chosen: Chosen) -> list[int]:
        most = max(map(len, self._columns), default=0) if chosen["along"] == "result" else 0
        return [unroll for unroll in range(min(most, 3) + 1) if self._unrolled_terms(unroll) <= _MAX_UNROLLED_TERMS]

    def _row_axes(self, chosen: Chosen) -> list[int]:
        """Offer the innermost axis that vectors leave free and, in a transpose, the axes along which inputs are dense.

        Several rows in a tile can share loads, hide a reduction's latency, or be transposed in registers.
        """
        if self._cells(chosen) == 1:
            return [_NO_ROWS]
        form = self._form
        first = 1 if chosen["along"] == "result" else 0
        transposes = any(stride not in (0, 1) for stride in form.strides(form.nest.value, self._last))
        axes = list(enumerate(reversed(form.live(form.axes))))[first:]
        useful = [at for at, each in axes if at == first or (transposes and 1 in form.strides(form.nest.value, each))]
        return [_NO_ROWS, *useful]

    def _cells(self, chosen: Chosen) -> int:
        """Return the most vectors that a tile should hold, over all its rows."""
        cell_operations = self._operations + 2 * self._unrolled_terms(chosen["unroll"])
        return max(1, min(32, _MAX_TILE_OPERATIONS // cell_operations))

    def _rows(self, chosen: Chosen) -> list[int]:
        if chosen["row_axis"] < 0:
            return [1]
        form = self._form
        axis = form.axes[~chosen["row_axis"]]
        is_dense = chosen["along"] == "result" and 1 in form.strides(form.nest.value, axis)
        most = self._cells(chosen)
        if is_dense:
            most = max(most, chosen["lanes"])  # A transpose works best on a square tile.
        most = min(most, form.extents[axis])
        counts = {2, 4, 8}
        if any(self._columns):
            counts |= {3, 5, 6, 7, 14}
        if is_dense:
            counts.add(min(most, 16))
        return sorted(count for count in counts if 1 < count <= most)

    def _vectors(self, chosen: Chosen) -> list[int]:
        most = min(ceil_div(self._length(chosen), chosen["lanes"]), max(1, self._cells(chosen) // chosen["rows"]))
        return [count for count in (1, 2, 3, 4, 6, 8) if count <= most]

    def _blocks(self, chosen: Chosen) -> list[int]:
        form = self._form
        tiles = ceil_div(form.extents[self._last], chosen["lanes"] * chosen["vectors"])
        is_strided = any(self._columns) or any(x not in (0, 1) for x in form.strides(form.nest.value, self._last))
        can_cut = chosen["along"] == "result" and len(form.axes) > 1 and is_strided and not self._form.has_rows
        return [0, *(block for block in (1, 4, 16) if can_cut and block < tiles)]

    def _shares(self, chosen: Chosen) -> list[tuple[int, int]]:
        """Offer one thread, and for each axis all the threads that have enough work and half of them."""
        plan = self.plan(self.schedule({**chosen, "share": _ONE_THREAD}))
        most = min(self._threads, self._form.nest.operations // WORK_PER_THREAD)
        first = 1 if self._form.has_rows else 0  # A row that is reduced as a whole stays on one thread.
        shares = [_ONE_THREAD]
        for at, axis in list(enumerate(reversed(self._form.axes)))[first:]:
            counts = dict.fromkeys(min(threads, plan.tiles(axis)) for threads in (most // 2, most))
            shares += [(at, count) for count in counts if count > 1]
        return shares


def default_plan(nest: Nest, target: CpuTarget, threads: int) -> LoopPlan:
    """Plan a nest that is part of another kernel, and so has no schedule of its own."""
    form = form_of(nest)
    menu = LoopMenu(nest if form.is_fixed else nest.resized(typical), target, threads)
    schedule = menu.schedule(next(menu.starting_points()))
    return menu.plan(schedule) if form.is_fixed else stretched_loops(nest, schedule, target, threads)


def loop_switch(workload: Workload) -> Switch:
    """Where a size of 1 would leave vectors nearly empty, or turn a transpose into a copy, it gets its own kernel."""
    switch, form = widest_range(workload), form_of(workload.lower())
    last = form.axes[-1]
    strides = [each for each in form.strides(form.nest.value, last) if each is not None]
    is_short = len(form.axes) > 1 and value_of(form.extents[last], {switch.symbol.name: 1}) == 1
    becomes_dense = any(each != 1 and value_of(each, {switch.symbol.name: 1}) == 1 for each in strides)
    return replace(switch, sizes=(1, *switch.sizes)) if is_short or becomes_dense else switch


def stretched_loops(nest: Nest, schedule: LoopSchedule, target: CpuTarget, threads: int) -> LoopPlan:
    """Plan a nest whose sizes are only known at run time, by a schedule that was chosen for some values of them."""
    form = form_of(nest)
    outermost = len(form.axes) - 1
    # At one set of sizes, axes may merge or vanish that in general do not. So the schedule's numbers are only a guide.
    row_axis = min(schedule.row_axis, outermost)
    rows = 1 if row_axis == 0 and schedule.along == "result" else schedule.rows
    split_axis = min(schedule.split_axis, outermost) if schedule.split > 1 else outermost
    if form.has_rows and split_axis == 0:  # A row that is reduced as a whole stays on one thread.
        split_axis, threads = outermost, threads if outermost else 1
    block = 0 if form.has_rows else schedule.block
    stretched = replace(schedule, rows=rows, row_axis=row_axis, block=block, split_axis=split_axis, split=threads)
    return LoopPlan(form, stretched, target)
