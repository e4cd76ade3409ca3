"""An update's menu: a contraction's, without the choices that complex numbers and triangles rule out."""

from collections.abc import Sequence

from tilewright.ir.routines import Routine
from tilewright.targets.target import CpuTarget

from ..contraction.legality import MAX_UNROLL
from ..contraction.menu import ContractionMenu
from ..contraction.product import Access
from ..contraction.product_menu import ProductMenu
from ..contraction.schedule import Schedule
from ..menu import Chosen
from .plan import UpdatePlan, legal_update_plan
from .product import update_product


class UpdateMenu(ContractionMenu):
    def __init__(self, routine: Routine, target: CpuTarget, threads: int) -> None:
        self._update, self._target = routine.lower(), target
        product = update_product(self._update)
        instructions = target.instructions(product.types)
        self._offer(
            [_ProductMenu(name, widths, product, target, threads) for name, widths in instructions.items()],
            routine.flops,
        )

    def plan(self, schedule: Schedule) -> UpdatePlan:
        return legal_update_plan(self._update, schedule, self._target)


class _ProductMenu(ProductMenu):
    def _microkernels(self, chosen: Chosen) -> list[str]:
        product = self.product
        if product.solves:
            return ["outer-n" if product.ordered_axis == "m" else "outer-m"]
        offered = super()._microkernels(chosen)
        if product.a.structure or product.b.structure:
            return [name for name in offered if name.startswith("outer")]
        return offered

    def _vectors(self, chosen: Chosen) -> list[int]:
        """A dot product has one column in each vector."""
        step = self.product.parts if chosen["microkernel"] == "dot" else 1
        return [count for count in super()._vectors(chosen) if count % step == 0]

    def _rows(self, chosen: Chosen) -> Sequence[int]:
        return [rows for rows in super()._rows(chosen) if rows % self.product.parts == 0]

    def _most_threads(self, chosen: Chosen) -> dict[str, int]:
        side = self.product.ordered_axis
        return super()._most_threads(chosen) | ({side: 1, "k": 1} if side else {})

    def _grids_of(self, count: int, limits: Sequence[int]) -> list[tuple[int, ...]]:
        grids = super()._grids_of(count, limits)
        return [grid for grid in grids if 1 in grid[1:3]] if self.product.out.structure else grids

    def _unrolls(self, chosen: Chosen) -> list[int]:
        usual, side = super()._unrolls(chosen), self.product.ordered_axis
        if not side:
            return usual
        steps = self.tile(chosen, side) // self.product.parts
        return [unroll for unroll in range(1, min(max(usual), MAX_UNROLL) + 1) if steps % unroll == 0]

    def _depths(self, chosen: Chosen) -> list[int]:
        """Shallow blocks that are not whole tiles would cut through the squares of a diagonal."""
        tile = self.tile(chosen, "k") if self.product.ordered_axis else 1
        return [depth for depth in super()._depths(chosen) if depth % tile == 0]

    def _packings(self, chosen: Chosen, access: Access, name: str) -> list[str]:
        if access.paired and chosen["microkernel"] == "dot":
            return ["none"]
        ruled_out = {"ahead"} if access.structure or self.product.triangle else set()
        if self.product.solves and not access.structure:
            ruled_out.add("once")
        return [packing for packing in super()._packings(chosen, access, name) if packing not in ruled_out]
