"""The contraction's loop nest, with the feeds and the loop along k that narrow weights need."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeAlias

from tilewright.schedules.contraction.plan import PanelSource
from tilewright.schedules.narrow.plan import NarrowPlan

from ..builder import Span
from ..contraction.epilogue import View
from ..contraction.feeds import Feed
from ..contraction.microkernel import Tile, finish_tile, prefetch_results
from ..contraction.nest import ThreadNest
from ..contraction.panels import Panels
from ..contraction.phases import contraction_phases
from ..kernel import Phases
from ..values import Index
from .activations import quantise_rows
from .microkernel import HalfTile, NarrowTile
from .runs import FloatTile, IntegerTile
from .weights import widen_block

_Pack: TypeAlias = Callable[[Panels, Panels, Span, Span], None]


def narrow_phases(plan: NarrowPlan) -> Phases:
    return contraction_phases(plan, _NarrowNest)


class _ConvertingFeed(Feed):
    """Packs each block by converting it."""

    def __init__(self, nest: ThreadNest, source: PanelSource, convert: _Pack) -> None:
        super().__init__(nest.vectors, nest.plan, source, nest.buffers[source.name])
        self._convert = convert

    def pack(self, home: Panels, packed: Panels, lines: Span, depth: Span) -> None:
        self._convert(home, packed, lines, depth)


class _NarrowNest(ThreadNest):
    plan: NarrowPlan

    def emit(self, operands: Mapping[str, View]) -> None:
        self._operands = operands
        super().emit(operands)

    def _feed(self, source: PanelSource) -> Feed:
        if source is self.plan.a and self.plan.product.block:
            return _ConvertingFeed(self, source, partial(quantise_rows, self.vectors, self.plan))
        if source is self.plan.b and self.plan.product.widens_blocks:
            return _ConvertingFeed(self, source, self._widen)
        return super()._feed(source)

    def _widen(self, home: Panels, packed: Panels, lines: Span, depth: Span) -> None:
        widen_block(self.vectors, self.plan, self._operands, home, packed, lines, depth)

    def _home(self, source: PanelSource, view: View, batch: Index) -> Panels:
        if source is self.plan.a:
            return super()._home(source, view, batch)
        start = self._operands[source.name].origin + batch % source.batches * source.home.batch_stride
        return Panels(start, source.home, is_subdivided=source.home.width > source.axis.tile)

    def _compute(self, tile: Tile) -> None:
        if self.plan.product.widens_blocks:
            super()._compute(tile)
            return
        prefetch_results(self.vectors, self.plan, tile)
        product = self.plan.product
        kind: type[NarrowTile] = IntegerTile if product.block else FloatTile if product.groups else HalfTile
        finish_tile(self.vectors, self.plan, tile, kind(self.vectors, self.plan, tile).accumulate())
