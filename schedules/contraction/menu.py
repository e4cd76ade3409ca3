"""A contraction's menu. The instruction is chosen first, and each has a menu of its own for the other knobs."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

from tilewright.ir.contraction import Contraction
from tilewright.targets.target import CpuTarget

from ..knobs import Knobs
from ..menu import Chosen, Wish
from .defaults import starting_points
from .legality import legal_plan
from .plan import Plan
from .product import product_of
from .product_menu import ProductMenu
from .schedule import Schedule


class ContractionMenu:
    family: ClassVar[type[Knobs]] = Schedule

    def __init__(self, contraction: Contraction, target: CpuTarget, threads: int) -> None:
        self._contraction, self._target = contraction, target
        menus = (
            ProductMenu(name, widths, product_of(contraction, widths[max(widths)]), target, threads)
            for name, widths in target.instructions(contraction.a.dtype).items()
        )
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
