"""The menu of a workload with ranges. The search never walks it: it tunes fixed sizes, and the winners are joined."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import Any, ClassVar, TypeAlias, cast

from tilewright.ir.contracting import Contracting
from tilewright.ir.errors import ScheduleError, SpecError, UnsupportedError, quote
from tilewright.ir.nest import Nest
from tilewright.ir.sizes import OPEN, Symbol, typical
from tilewright.ir.weight_format import PANEL_STEP, WeightFormat
from tilewright.ir.workload import Workload
from tilewright.targets.limits import MAX_THREADS
from tilewright.targets.target import CpuTarget

from ..goal import Goal
from ..knobs import Knobs
from ..layout import round_up
from ..menu import Chosen, CpuPlan, Wish, format_of
from ..space import Space
from .cover import Cover, CoverPlan, Piece

Stretch: TypeAlias = Callable[[Any, Any, CpuTarget, int], CpuPlan]
"""From a workload with ranges, a schedule for one of its sizes, a target and the most threads, to a plan for all sizes.

It raises `ScheduleError` if the schedule only works at a fixed size.
"""

_ROUND = 24
"""The end of a range is rounded up to a multiple of this, so that its edge does not sway the choice of a tile."""
_REACH = 8
"""A schedule that was chosen for one size is taken to beat a default that was chosen within this factor of it."""


@dataclass(frozen=True)
class Switch:
    """The symbol that bears most on a workload's schedule, and the values at which the default ones are chosen.

    Each default serves the sizes up to its own, and the last one all the rest.
    """

    symbol: Symbol
    sizes: tuple[int, ...]


def widest_range(workload: Workload) -> Switch:
    """Of equal ranges it takes the last, which usually belongs to an inner axis."""
    symbol = max(reversed(workload.symbols), key=lambda each: each.high - each.low)
    return Switch(symbol, (typical(symbol.size),))


class CoverMenu:
    family: ClassVar[type[Knobs]] = Cover

    def __init__(
        self,
        workload: Workload,
        target: CpuTarget,
        threads: int,
        *,
        space: Callable[[Workload, CpuTarget, int], Space],
        schedule: type[Knobs],
        stretch: Stretch,
        switch: Switch,
    ) -> None:
        """`space`, `schedule` and `stretch` are those of the family that the pieces come from."""
        # An option that the range has no use for would send its fixed sizes to another family.
        self._workload = workload.exact if isinstance(workload, Contracting) and not workload.may_mix_sums else workload
        self._target, self._threads = target, threads
        self._space, self._schedule, self._stretch = space, schedule, stretch
        self.symbol = switch.symbol
        high = self.symbol.high if self.symbol.high <= _ROUND else round_up(self.symbol.high, _ROUND)
        self.sizes = sorted({max(self.symbol.low, min(size, high)) for size in switch.sizes})
        """Where the default's pieces are chosen."""
        self._defaults: dict[bool, Cover] = {}

    @property
    def knobs(self) -> dict[str, Callable[[Chosen], Sequence[Any]]]:
        return {"frugal": lambda _: (False, True)}

    def schedule(self, chosen: Chosen) -> Cover:
        """The default, or if it is `frugal`, the one whose pieces need the least workspace."""
        if (frugal := chosen["frugal"]) not in self._defaults:
            self._defaults[frugal] = self._default(Goal("memory") if frugal else Goal())
        return self._defaults[frugal]

    def chosen(self, schedule: Cover) -> dict[str, Any]:
        return {"frugal": False}

    def starting_points(self) -> Iterator[Wish]:
        yield {"frugal": False}

    def economies(self, chosen: Chosen) -> Iterator[Wish]:
        yield {"frugal": True}

    def read(self, knobs: Mapping[str, Any]) -> Cover:
        return Cover.read(knobs, self._schedule.from_knobs)

    def plan(self, cover: Cover) -> CoverPlan:
        workload = self._formatted(cover.format)
        symbol = next((each for each in workload.symbols if each.name == cover.by), None)
        if not symbol:
            raise ScheduleError(f"it switches by {quote(cover.by)}, which is not one of the workload's sizes")
        if not all(1 <= piece.threads <= MAX_THREADS for piece in cover.pieces):
            raise ScheduleError(f"a piece must have from 1 to {MAX_THREADS} threads")
        parts = [(part, self._plan(workload.at({part.name: part.size}), piece)) for part, piece in cover.parts(symbol)]
        first, *others = (plan.packings(workload.operands) for _, plan in parts)
        if any(each != first for each in others):
            raise ScheduleError("its pieces would each need their own copy of the weights")
        return CoverPlan(cover, self._target, workload.operands, workload.symbols, parts)

    def joined(self, known: Mapping[int, Knobs], weights: str) -> Cover:
        """A cover made without measuring, from schedules for some sizes. Each serves up to twice its size.

        The defaults serve the sizes that lie far from those, and wherever a schedule cannot be a piece.
        """
        far = [size for size in self.sizes if all(max(size, x) > _REACH * min(size, x) or size == 1 < x for x in known)]
        offers: dict[int, Iterable[Knobs]] = {size: self._starts(size, weights, Goal()) for size in far}
        offers |= {x: chain([schedule], self._starts(x, weights, Goal())) for x, schedule in known.items()}
        *smaller, largest = sorted(offers)
        ends = {size: min(2 * size, following - 1) if size > 1 else 1 for size, following in pairwise(sorted(offers))}
        covers = (Cover(self.symbol.name, (Piece(OPEN, each, self._threads),), weights) for each in offers[largest])
        cover = next(filter(self.admits, covers), None) or self.schedule({"frugal": False})
        for size in reversed(smaller):
            cover = self._extended(cover, ends[size], offers[size])
        return cover

    def around(self, schedule: Knobs, size: int) -> Cover:
        """A cover in which a schedule for one size serves those near it, and decides the format of the weights."""
        if not (alone := self.alone(schedule)):
            raise ScheduleError("its schedule only works at a fixed size")
        cover = self.joined({size: schedule}, alone.format)
        if all(piece.schedule != schedule for piece in cover.pieces):
            raise ScheduleError("no kernel for the other sizes can share its weights")
        return cover

    def alone(self, schedule: Knobs) -> Cover | None:
        """The cover that has one schedule serve every size, if that is legal."""
        cover = Cover(self.symbol.name, (Piece(OPEN, schedule, self._threads),))
        try:
            plan = self._plan(self._workload, cover.pieces[0])
        except ScheduleError:
            return None
        weights = format_of(plan)
        if weights and weights.panel % PANEL_STEP:  # Other sizes could not be asked to read such a panel.
            return None
        return replace(cover, format=str(weights or ""))

    def admits(self, cover: Cover) -> bool:
        try:
            self.plan(cover)
        except ScheduleError:
            return False
        return True

    def fixed(self, size: int, weights: str, others: Mapping[str, int] | None = None) -> Workload:
        """The workload at one size, with weights in this format. Other symbols are typical, unless they are given.

        An extent such as `stop - start` may be 0 there, and no kernel is planned for that. A symbol is then made least.
        """
        workload, values = self._formatted(weights), {**(others or {}), self.symbol.name: size}
        changes = [{}, *({each.name: each.low} for each in workload.symbols)]
        tried = (workload.at(values | change).typical for change in changes)
        return next(filter(_has_work, tried), None) or workload.at(values).typical

    def _default(self, goal: Goal) -> Cover:
        """The piece for the most sizes comes first, and the others must read the weights as it does."""
        *smaller, largest = self.sizes
        cover = next(filter(None, map(self.alone, self._starts(largest, "", goal))), None)
        if not cover:
            raise UnsupportedError(f"no kernel for {self._target} runs {self._workload} at every size")
        for size in reversed(smaller):
            cover = self._extended(cover, size, self._starts(size, cover.format, goal))
        return cover

    def _extended(self, cover: Cover, up_to: int, schedules: Iterable[Knobs]) -> Cover:
        """Give the smallest sizes to the first of these schedules that can join a cover, if one can."""
        covers = (replace(cover, pieces=(Piece(up_to, each, self._threads), *cover.pieces)) for each in schedules)
        return next(filter(self.admits, covers), cover)

    def _starts(self, size: int, weights: str, goal: Goal) -> Iterator[Knobs]:
        space = self._space(self.fixed(max(size, 1), weights), self._target, self._threads)
        yield from space.within(goal).starting_points()

    def _formatted(self, weights: str) -> Workload:
        workload = self._workload
        if not weights or not isinstance(workload, Contracting) or workload.weight_format:
            return workload
        try:
            return replace(workload, weight_format=WeightFormat.parse(weights))
        except SpecError as error:
            raise ScheduleError(str(error)) from None

    def _plan(self, workload: Workload, piece: Piece) -> CpuPlan:
        if not isinstance(piece.schedule, self._schedule):
            raise ScheduleError("a piece is for another family of kernels")
        if workload.symbols:
            return self._stretch(workload, piece.schedule, self._target, piece.threads)
        return cast(CpuPlan, self._space(workload, self._target, piece.threads).plan(piece.schedule))


def _has_work(workload: Workload) -> bool:
    form = workload.lower()
    reduced = (x for node in form.reductions for x in node.detail) if isinstance(form, Nest) else ()
    return bool(workload.output.size) and all(each.extent for each in reduced)
