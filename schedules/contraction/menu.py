"""A contraction's menu. The instruction is chosen first, and each has a menu of its own for the other knobs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from tilewright.ir.contraction import Contraction
from tilewright.ir.errors import UnsupportedError
from tilewright.targets.instructions import Instruction
from tilewright.targets.target import CpuTarget

from ..knobs import Knobs
from ..menu import Chosen, Hints, Wish
from .defaults import starting_points
from .legality import legal_plan
from .plan import Plan
from .product import product_of, word_format
from .product_menu import ProductMenu
from .schedule import Schedule

HINTS = Hints(
    stand_ins={"ahead": "block", "once": "block", "nmk": "nkm", "mnk": "mkn"},
    least_stays=frozenset({"block_m", "block_n"}),
    most_stays=frozenset({"block_m", "block_n", "block_k"}),
)
_SMALL_FLOPS = 1 << 20
"""In a smaller contraction edges matter most, and whether narrow vectors pay there differs between processors."""


class ContractionMenu:
    family: ClassVar[type[Knobs]] = Schedule

    def __init__(self, contraction: Contraction, target: CpuTarget, threads: int) -> None:
        self._contraction, self._target = contraction, target
        menus = [
            ProductMenu(name, widths, product_of(contraction, widths[max(widths)]), target, threads)
            for name, widths in _instructions(contraction, target).items()
        ]
        self._offer(menus, contraction.flops)

    def _offer(self, menus: Sequence[ProductMenu], flops: int) -> None:
        self.hints = replace(HINTS, worth_measuring=_one_of_each_width) if flops < _SMALL_FLOPS else HINTS
        self._menus = {menu.name: menu for menu in menus if menu.knobs["microkernel"]({})}

    @property
    def knobs(self) -> dict[str, Callable[[Chosen], Sequence[Any]]]:
        each = {name: menu.knobs for name, menu in self._menus.items()}

        def of_its_menu(knob: str) -> Callable[[Chosen], Sequence[Any]]:
            return lambda chosen: each[chosen["instruction"]][knob](chosen)

        return {"instruction": lambda _: list(each), **{knob: of_its_menu(knob) for knob in next(iter(each.values()))}}

    def schedule(self, chosen: Chosen) -> Schedule:
        return self._menus[chosen["instruction"]].schedule(chosen)

    def chosen(self, schedule: Any) -> dict[str, Any]:
        return (self._menus.get(schedule.instruction) or next(iter(self._menus.values()))).chosen(schedule)

    def plan(self, schedule: Schedule) -> Plan:
        return legal_plan(self._contraction, schedule, self._target)

    def starting_points(self) -> Iterator[Wish]:
        return starting_points(list(self._menus.values()))

    def economies(self, chosen: Chosen) -> Iterator[Wish]:
        return self._menus[chosen["instruction"]].economies(chosen)


def _instructions(contraction: Contraction, target: CpuTarget) -> Mapping[str, Mapping[int, Instruction]]:
    """The target's instructions for the contraction's types, without those that cannot read its weight format."""
    found, wanted = target.instructions(contraction.types, scalable=True), contraction.weight_format
    if not found:
        types = contraction.types
        raise UnsupportedError(
            f"{target} has no instruction that sums products of {types.a} and {types.b} in {types.sum}"
        )
    if not wanted:
        return found
    formats = {name: word_format(each[max(each)], contraction.types, wanted.panel) for name, each in found.items()}
    if wanted not in formats.values():
        others = " or ".join(dict.fromkeys(f"format={each}" for each in formats.values()))
        raise UnsupportedError(f"{target} has no instruction that reads weights as {wanted}; use {others}")
    return {name: widths for name, widths in found.items() if formats[name] == wanted}


def _one_of_each_width(starts: Sequence[Schedule]) -> list[Schedule]:
    """The first starting point of each microkernel, at the two widest vectors."""
    firsts: dict[tuple[int, str], Schedule] = {}
    for start in starts:
        firsts.setdefault((start.lanes, start.microkernel), start)
    widest = max(lanes for lanes, _ in firsts)
    return [start for start in firsts.values() if 2 * start.lanes >= widest]
