"""The menu of a contraction with narrow weights. It has a contraction's knobs, with other choices for some."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilewright.ir.workload import Workload
from tilewright.targets.target import CpuTarget

from ..contraction.legality import MAX_UNROLL
from ..contraction.menu import ContractionMenu
from ..contraction.plan import step_of
from ..contraction.product import Access
from ..contraction.product_menu import ProductMenu
from ..contraction.schedule import Schedule
from ..layout import round_up
from ..menu import Chosen, Wish
from .plan import NarrowPlan, fits_words, microkernel_for, narrow_plan
from .product import Narrow, NarrowProduct, instructions_for, narrow_product

_MOST_VECTORS = 8
_MOST_PADDING = 1.05
_MAX_UNROLLED = 384
"""Multiply-accumulates in one loop body, unless a single stored word takes more."""
_PREFETCH_BYTES = (1024, 2048, 4096, 8192)
_USUAL_PREFETCH_BYTES = 4096
"""About what memory delivers during the wait for one cache line, and several times more."""


class NarrowMenu(ContractionMenu):
    def __init__(self, workload: Workload, target: CpuTarget, threads: int) -> None:
        self._form: Narrow = workload.lower()
        self._target = target
        menus = [
            NarrowProductMenu(name, widths, narrow_product(self._form, widths[max(widths)]), target, threads)
            for name, widths in instructions_for(self._form, target).items()
        ]
        self._offer(menus, workload.flops)

    def plan(self, schedule: Schedule) -> NarrowPlan:
        return narrow_plan(self._form, schedule, self._target)

    def starting_points(self) -> Iterator[Wish]:
        for wish in super().starting_points():
            menu = self._menus[wish["instruction"]]
            assert isinstance(menu, NarrowProductMenu)
            yield {**wish, **({"prefetch_b": True} if menu.product.widens_blocks else menu.streaming(wish))}


@dataclass(frozen=True)
class NarrowProductMenu(ProductMenu):
    product: NarrowProduct

    def streaming(self, tile: Wish) -> Wish:
        """The wishes of a kernel that unpacks in registers, where they differ from those of any contraction."""
        wish = {"unroll": MAX_UNROLL if self.product.groups else 4, "prefetch_b": False}
        if self.product.extents["m"] <= tile["rows"]:  # Nothing is used again, so the weights are read as they lie.
            wish |= {"block_k": self.product.extents["k"]}
        return wish | {"prefetch_steps": self._steps_ahead(tile, _USUAL_PREFETCH_BYTES)}

    def _microkernels(self, _: Chosen) -> list[str]:
        return [microkernel_for(self.product.instruction)]

    def _vectors(self, chosen: Chosen) -> list[int]:
        """A tile that is one stored vector wide would load a word of `a` for every multiply.

        Where the tile decides the width of the panels, it should not pad them much, since narrow weights save memory.
        """
        product, step = self.product, step_of(chosen["microkernel"], chosen["lanes"])
        most = self.target.unit.registers // 4 if product.groups and not product.block else _MOST_VECTORS
        counts = [count for count in super()._vectors(chosen) if count % step == 0 and step < count <= most] or [step]
        if product.weight_format:
            return counts
        padded = {count: round_up(product.extents["n"], count // step * chosen["lanes"]) for count in counts}
        return [count for count in counts if padded[count] <= _MOST_PADDING * min(padded.values())]

    def _rows(self, chosen: Chosen) -> Sequence[int]:
        """A lower tile leaves room for the scaled sums, which otherwise wait in memory."""
        usual = super()._rows(chosen)
        return range(max(1, usual[0] - 1), usual[-1] + 1) if self.product.block else usual

    def _unrolls(self, chosen: Chosen) -> list[int]:
        product, step = self.product, step_of(chosen["microkernel"], chosen["lanes"])
        if product.widens_blocks:
            return super()._unrolls(chosen)
        window = None if product.a.is_even("k") else product.a.run("k")
        lengths = range(1, MAX_UNROLL + 1) if window or product.groups else (2, 4, 8, 16)
        fitting = [x for x in lengths if fits_words(product, x * step) and (not window or window % x == 0)]
        return [x for x in fitting if x * chosen["rows"] * chosen["vectors"] <= _MAX_UNROLLED] or fitting[:1]

    def _depths(self, chosen: Chosen) -> list[int]:
        return [depth for depth in super()._depths(chosen) if depth % self.tile(chosen, "k") == 0]

    def _packings(self, chosen: Chosen, access: Access, name: str) -> list[str]:
        if access is self.product.b:
            return ["block" if self.product.widens_blocks else "once"]
        return ["block"] if self.product.block else super()._packings(chosen, access, name)

    def _prefetches(self, chosen: Chosen, access: Access, name: str) -> tuple[bool, ...]:
        if access is self.product.b and not self.product.widens_blocks:
            return (False, True) if self.spills(access) else (False,)
        return (False,) if self.product.block else super()._prefetches(chosen, access, name)

    def _prefetch_steps(self, chosen: Chosen) -> list[int]:
        if self.product.widens_blocks:
            return super()._prefetch_steps(chosen)
        return sorted({0, *(self._steps_ahead(chosen, nbytes) for nbytes in _PREFETCH_BYTES)})

    def _steps_ahead(self, chosen: Chosen, nbytes: int) -> int:
        """The stored words along k in which a tile reads about so many bytes."""
        return max(1, nbytes // (self.tile(chosen, "n") * self.product.dtype.size))
