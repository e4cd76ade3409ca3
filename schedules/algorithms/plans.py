"""The plans of Winograd's and Strassen's algorithms, and of a call to BLAS.

The first two transform their operands into *planes*, multiply these as one batch of the usual contraction, and
transform the products back.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property, reduce

from tilewright.ir.contraction import SUM, Contraction
from tilewright.ir.conv2d import Conv2d
from tilewright.ir.expr import Expr, axis, constant, symbol, where
from tilewright.ir.indexing import load
from tilewright.ir.matmul import Matmul
from tilewright.ir.nest import Nest, Stage
from tilewright.ir.operand import Operand
from tilewright.targets.target import CACHE_LINE, CpuTarget

from ..contraction.legality import legal_plan
from ..contraction.plan import Plan
from ..contraction.schedule import Schedule
from ..layout import ceil_div
from ..storage import Packing, Storage, offsets_of
from .bilinear import Bilinear, strassen, winograd

DIRECT, BLAS = "direct", "blas"

_BYTES_PER_CYCLE = 10
"""The rate at which data arrives from beyond the second-level cache."""
_CYCLES_PER_VECTOR = 2
"""The cost of transforming one vector of a plane."""


@dataclass(frozen=True)
class AlgorithmSchedule(Schedule):
    """A choice of algorithm. The inherited knobs schedule the contraction that multiplies its planes."""

    algorithm: str = DIRECT
    """One of `direct`, `blas`, `winograd2` to `winograd4` (the side of a tile) and `strassen1` or `2` (the levels)."""
    bands: int = 0
    """Winograd's tiles are cut into this many bands, and one thread takes a band through all three steps.

    With 0 there are no bands, and the threads share each step.
    """
    threads_outer: int = 1
    """The threads that share the bands, or that the library gets."""

    @property
    def threads(self) -> int:
        return self.threads_outer * super().threads

    @property
    def calls_library(self) -> bool:
        return self.algorithm == BLAS

    @property
    def inner(self) -> Schedule:
        return Schedule(**{each.name: getattr(self, each.name) for each in fields(Schedule)})

    def __str__(self) -> str:
        threads = f" threads={self.threads_outer}" if self.threads_outer > 1 else ""
        if self.algorithm == BLAS:
            return f"library call to BLAS{threads}"
        bands = f" bands={self.bands}" if self.bands > 0 else ""
        return f"{self.algorithm}{bands}{threads}, {self.inner}"


@dataclass(frozen=True)
class Planes:
    """A stack of `count` matrices. They lie an odd number of cache lines apart, to spread over a cache's sets."""

    name: str
    count: int
    shape: tuple[int, int]
    like: Operand

    @property
    def stride(self) -> int:
        line = CACHE_LINE // self.like.dtype.size
        return (ceil_div(math.prod(self.shape), line) | 1) * line

    @property
    def operand(self) -> Operand:
        return Operand(self.name, (self.count * self.stride,), self.like.dtype)

    def at(self, plane: Expr, row: Expr, column: Expr) -> Expr:
        return load(self.operand, plane * self.stride + row * self.shape[1] + column)


class Transformed:
    """What the two algorithms have in common."""

    tables: Bilinear
    planes: Sequence[Planes]
    """The planes that lie in the scratch. The products come last."""
    contraction: Contraction
    stages: Sequence[Stage] = ()
    repeats = 1

    def cycles(self, target: CpuTarget) -> float:
        """Estimate roughly the time on one core."""
        nbytes = sum(each.operand.nbytes for each in self.planes)
        # Planes that do not stay in the second-level cache are written out and read back.
        moving = 2 * nbytes / _BYTES_PER_CYCLE if nbytes > target.caches.l2 // 2 else 0.0
        adding = _CYCLES_PER_VECTOR * nbytes * 8 / target.vector_bits
        return self.repeats * (direct_cycles(self.contraction, target) + max(moving, adding))


def direct_cycles(contraction: Contraction, target: CpuTarget) -> float:
    """Estimate roughly a contraction's time on one core that issues two vector multiply-adds in a cycle."""
    weights = contraction.b.operand
    multiplies = math.prod(map(contraction.extent, contraction.roles))
    arithmetic = multiplies * weights.dtype.bits / 2 / target.vector_bits
    streaming = weights.nbytes / _BYTES_PER_CYCLE if weights.nbytes > target.caches.l2 else 0.0
    return math.hypot(arithmetic, streaming)


def _batched(count: int, sizes: Sequence[int]) -> list[Expr]:
    return list(map(axis, ("batch", "m", "n", "k"), (count, *sizes)))


class Winograd(Transformed):
    """A convolution with a 3 by 3 filter, computed in tiles of `tile` by `tile` results."""

    def __init__(self, conv: Conv2d, tile: int, bands: int) -> None:
        self.conv = conv
        self.tile = tile
        self.tables = winograd(tile)
        self.repeats = max(1, bands)
        self.grid = (conv.images, *(ceil_div(size, tile) for size in conv.output_size))
        self.tiles = math.prod(self.grid)
        self.band = ceil_div(self.tiles, self.repeats)
        """How many tiles one band has."""
        x, w = conv.inputs[:2]
        count = (tile + 2) ** 2
        self.planes = [
            Planes("pixels", count, (self.band, conv.channels), x),
            Planes("products", count, (self.band, conv.filters), x),
        ]
        self.stages = [Stage.of("taps", w, Nest.of((tile + 2, tile + 2, conv.filters, conv.channels), self._tap))]
        plane, m, n, k = _batched(count, (self.band, conv.filters, conv.channels))
        taps = load(Operand("taps", (count, conv.filters, conv.channels), w.dtype, constant=True), plane, n, k)
        pixels = self.planes[0].at(plane, m, k)
        products = self.planes[1].at(plane, m, n)
        self.contraction = Contraction((plane,), (m,), (n,), (k,), pixels, taps, products, symbol(SUM, x.dtype))

    def _tap(self, row: Expr, column: Expr, filter_: Expr, channel: Expr) -> Expr:
        """Return one element of a transformed filter, which is `G w G^T` with `G` the table `right`."""
        w = self.conv.inputs[1]

        def transformed(index: Expr, terms: Sequence[Expr]) -> Expr:
            # `index` is symbolic, so its line of the table is picked by a chain of selections.
            factors = [constant(0, w.dtype)] * 3
            for place, line in enumerate(self.tables.right):
                factors = [where(index < place, old, new) for old, new in zip(factors, line, strict=True)]
            return reduce(Expr.__add__, map(Expr.__mul__, factors, terms))

        filter_rows = [[load(w, filter_, channel, r, s) for s in range(3)] for r in range(3)]
        return transformed(row, [transformed(column, taps) for taps in filter_rows])


class Strassen(Transformed):
    def __init__(self, matmul: Matmul, levels: int) -> None:
        self.matmul = matmul
        self.side = 2**levels
        self.tables = strassen(levels)
        operands = (*matmul.inputs[:2], matmul.output)
        count = 7**levels
        self.planes = [
            Planes(f"{x.name} planes", count, (x.shape[0] >> levels, x.shape[1] >> levels), x) for x in operands
        ]
        plane, m, n, k = _batched(count, [each >> levels for each in (matmul.m, matmul.n, matmul.k)])
        a_place = (k, m) if matmul.ta else (m, k)
        b_place = (n, k) if matmul.tb else (k, n)
        places = (a_place, b_place, (m, n))
        a, b, out = (each.at(plane, *place) for each, place in zip(self.planes, places, strict=True))
        self.contraction = Contraction((plane,), (m,), (n,), (k,), a, b, out, symbol(SUM, matmul.dtype))


class TransformedPlan:
    def __init__(self, algorithm: Transformed, schedule: AlgorithmSchedule, target: CpuTarget, gain: float) -> None:
        self.algorithm = algorithm
        self.schedule = schedule
        self.target = target
        self.gain = gain
        self.inner: Plan = legal_plan(algorithm.contraction, schedule.inner, target)

    @cached_property
    def offsets(self) -> list[int]:
        """The offsets in one band's scratch of each stack of planes, of the product's own scratch, and of the end."""
        return offsets_of([*(each.operand.nbytes for each in self.algorithm.planes), self.inner.scratch.nbytes])

    @cached_property
    def storage(self) -> Storage:
        return Storage(self.algorithm.stages, self.schedule.threads_outer * self.offsets[-1])

    @property
    def workspace_bytes(self) -> int:
        return self.storage.workspace_bytes

    def packings(self, operands: Sequence[Operand]) -> Mapping[str, Packing]:
        return self.storage.packings([], self.inner.panels)


@dataclass(frozen=True)
class LibraryPlan:
    matmul: Matmul
    schedule: AlgorithmSchedule
    target: CpuTarget
    inner: Plan
    """A generated kernel's plan, which stands in for the library when the cost model ranks schedules."""
    gain: float = 1.0

    storage = Storage([])
    workspace_bytes = 0

    def packings(self, operands: Sequence[Operand]) -> Mapping[str, Packing]:
        return {}
