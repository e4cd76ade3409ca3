"""Windows of bytes times weights, as a quantised depthwise convolution has, on the instructions of contractions.

Such an instruction multiplies words of several elements. Here each lane is a channel, and its word holds the taps of
one column of the window. Neighbouring results share those words, so a tile puts each together only once.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any, ClassVar

from tilewright.ir import expr as ex
from tilewright.ir.contraction import Types
from tilewright.ir.dtypes import DTYPES, INT8, INT32, UINT8
from tilewright.ir.errors import ScheduleError
from tilewright.ir.expr import Expr
from tilewright.ir.indexing import load, substitute
from tilewright.ir.nest import Nest, Stage
from tilewright.ir.workload import Workload
from tilewright.targets.instructions import Instruction
from tilewright.targets.target import CpuTarget

from ..contraction.product import word_of
from ..knobs import Knobs
from ..layout import ceil_div
from ..menu import Chosen
from .form import form_of
from .menu import LoopMenu, stretched_loops
from .plan import Dot, LoopPlan, LoopSchedule, WordProducts

ELEMENTWISE = "widen"
"""The instruction that widens every element to 32 bits, as any other nest does."""
_MAX_HEIGHT = 16
"""A column of the window is written out, so a taller one would make too much code."""


@dataclass(frozen=True)
class WindowSchedule(LoopSchedule):
    instruction: str = ELEMENTWISE

    def __str__(self) -> str:
        return f"{self.instruction} {super().__str__()}"


@dataclass(frozen=True)
class _Window:
    """A nest whose one reduction is the sum of `int32(data) * taps`, where `taps` loads a widened copy of bytes."""

    nest: Nest
    data: Expr
    taps: Expr
    column: Expr
    """The reduced axis along which words are made."""

    @staticmethod
    def of(nest: Nest) -> "_Window | None":
        if len(nest.reductions) != 1 or len(nest.stages) != 1:
            return None
        (total,), (stage,) = nest.reductions, nest.stages
        if total.op != "sum" or total.dtype != INT32 or (term := total.arguments[0]).op != "mul":
            return None
        data, taps = term.arguments
        are_bytes = all(x.op == "cast" and x.arguments[0].dtype in (INT8, UINT8) for x in (data, stage.nest.value))
        column = next((each for each in total.detail if each in taps.arguments and each.extent <= _MAX_HEIGHT), None)
        if not (are_bytes and column and taps.op == "load" and taps.operand == stage.copy):
            return None
        return _Window(nest, data.arguments[0], taps, column)

    def instructions(self, target: CpuTarget) -> dict[str, Mapping[int, Instruction]]:
        """Those that take the bytes as they are, on plain vectors. The one with most elements in a word is first."""
        types = Types(self.data.dtype, self.nest.stages[0].source.dtype, INT32, INT32)

        def fits(each: Instruction) -> bool:
            is_plain = not (each.on_tiles or each.by_lane or each.by_halves) and each.rows == 1
            return is_plain and each.element is not None and not each.shift(types.a)

        found = [
            (name, widths) for name, widths in target.instructions(types).items() if all(map(fits, widths.values()))
        ]
        return dict(sorted(found, key=lambda each: -_widest(each[1]).group(INT32)))

    def in_words(self, instruction: Instruction) -> tuple[Nest, Expr, tuple[Dot, ...]]:
        """The same nest with its weights staged as words, its new reduction, and that one's term as dot products."""
        (total,), (stage,), element = self.nest.reductions, self.nest.stages, instruction.element
        assert element
        group, height, dimension = instruction.group(INT32), self.column.extent, self.taps.arguments.index(self.column)
        old = stage.nest.axes[dimension]
        new = ex.axis(old.name, ceil_div(height, group))
        weights = [substitute(stage.nest.value.arguments[0], {old: group * new + place}) for place in range(group)]
        axes = tuple(new if each is old else each for each in stage.nest.axes)
        words = Stage.of(stage.copy.name, stage.source, Nest(axes, word_of([ex.cast(x, element) for x in weights])))

        dots, products = [], []
        for number, first in enumerate(range(0, height, group)):
            word = load(words.copy, *(number if each is self.column else each for each in self.taps.arguments))
            rows = (ex.constant(row, self.column.dtype) for row in range(first, min(first + group, height)))
            dots.append(Dot(tuple(substitute(self.data, {self.column: row}) for row in rows), word))
            for place, data in enumerate(dots[-1].elements):
                weight = ex.cast(ex.apply("shr", word, place * element.bits), DTYPES[f"uint{element.bits}"])
                products.append(ex.cast(data, INT32) * ex.cast(ex.bits(weight, element), INT32))
        others = [each for each in total.detail if each is not self.column]
        new_total = ex.reduce("sum", reduce(lambda x, y: x + y, products), *others)
        return Nest(self.nest.axes, substitute(self.nest.value, {total: new_total}), (words,)), new_total, tuple(dots)


def is_byte_window(workload: Workload) -> bool:
    return _Window.of(workload.lower()) is not None


class WindowMenu(LoopMenu):
    """Only the target's best instruction is offered. A stored schedule may name any."""

    family: ClassVar[type[Knobs]] = WindowSchedule

    def __init__(self, workload: Workload, target: CpuTarget, threads: int) -> None:
        self._nest = workload.lower()
        self._instruction = next(iter(_instructions(self._nest, target)), ELEMENTWISE)
        super().__init__(_rewritten(self._nest, self._instruction, target)[0], target, threads)

    @property
    def knobs(self) -> dict[str, Callable[[Chosen], Sequence[Any]]]:
        return super().knobs | {"along": lambda _: ["result"]}

    def schedule(self, chosen: Chosen) -> WindowSchedule:
        return WindowSchedule(**super().schedule(chosen).knobs(), instruction=self._instruction)

    def plan(self, schedule: LoopSchedule) -> LoopPlan:
        assert isinstance(schedule, WindowSchedule)
        nest, products = _rewritten(self._nest, schedule.instruction, self._target)
        return LoopPlan(form_of(nest), schedule, self._target).multiplying(products)


def stretched_window(workload: Workload, schedule: WindowSchedule, target: CpuTarget, threads: int) -> LoopPlan:
    nest, products = _rewritten(workload.lower(), schedule.instruction, target)
    return stretched_loops(nest, schedule, target, threads).multiplying(products)


def _instructions(nest: Nest, target: CpuTarget) -> dict[str, Mapping[int, Instruction]]:
    window = _Window.of(nest)
    return window.instructions(target) if window else {}


@lru_cache(maxsize=256)
def _rewritten(nest: Nest, instruction: str, target: CpuTarget) -> tuple[Nest, WordProducts | None]:
    if instruction == ELEMENTWISE:
        return nest, None
    window, widths = _Window.of(nest), _instructions(nest, target).get(instruction)
    if not window or not widths:
        raise ScheduleError(f"illegal schedule for {target}: no such instruction for these types")
    in_words, total, dots = window.in_words(_widest(widths))
    return in_words, WordProducts(total, dots, widths)


def _widest(widths: Mapping[int, Instruction]) -> Instruction:
    return widths[max(widths)]
