"""Contractions on a GPU: a block's tile is split among warps, and a warp's among threads.

Each step along k copies a tile of each operand into shared memory, some steps ahead of its use.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

from tilewright.ir.contraction import Contraction
from tilewright.ir.expr import Expr
from tilewright.ir.operand import Operand

from ..knobs import Knobs
from ..layout import ceil_div
from .operands import GlobalOperand, SharedFeed, sources
from .plan import OTHER_REGISTERS


@dataclass(frozen=True)
class GpuSchedule(Knobs):
    instruction: str
    """`fma`, or for the tensor cores `mma` or `wgmma`."""
    block_m: int
    block_n: int
    warp_m: int
    warp_n: int
    thread_m: int
    thread_n: int
    layout_a: str
    layout_b: str
    """The axis along which a tile is dense in shared memory: `k`, or its `line`, which is m or n."""
    vector: int
    """The most bytes in one copy."""
    block_k: int
    padding: int
    """Bytes after each dense run in shared memory, which spread the runs over its banks."""
    stages: int
    """How many tiles of each operand shared memory holds, so that copies can run ahead of the arithmetic."""
    group: int
    """Blocks go down this many tiles of m before they move along n, so that neighbours share what they read."""
    split_k: int
    warp_groups: int = 0
    """With `wgmma`, how many groups of four warps share the block's rows."""
    swizzle: int = 0
    """With `wgmma`, the bytes in a dense run of a tile. Its pieces are permuted, which does what `padding` would."""

    def __str__(self) -> str:
        split = f", split k {self.split_k}" if self.split_k > 1 else ""
        if self.instruction == "wgmma":
            own = f"{self.warp_groups} warp groups, shared {self.layout_a}/{self.layout_b}, swizzle {self.swizzle}"
        else:
            own = (
                f"warp {self.warp_m}x{self.warp_n}, thread {self.thread_m}x{self.thread_n}, "
                f"shared {self.layout_a}/{self.layout_b}+{self.padding}, copies of {self.vector}"
            )
        return (
            f"{self.instruction}, block {self.block_m}x{self.block_n}x{self.block_k}, {own}, "
            f"{self.stages} stages, group {self.group}{split}"
        )


@dataclass(frozen=True)
class TiledProduct(ABC):
    """A launch that computes a product tile by tile, whichever way the tiles are fetched and multiplied."""

    contraction: Contraction
    schedule: GpuSchedule

    @property
    @abstractmethod
    def threads(self) -> int: ...

    @property
    @abstractmethod
    def shared_bytes(self) -> int: ...

    @property
    @abstractmethod
    def registers(self) -> int:
        """An estimate of what one thread needs."""

    @property
    def sources(self) -> tuple[GlobalOperand, GlobalOperand]:
        return sources(self.contraction, self.schedule.layout_b)

    @cached_property
    def tiles(self) -> dict[str, int]:
        sizes = {"m": self.schedule.block_m, "n": self.schedule.block_n, "k": self.schedule.block_k, "batch": 1}
        return {role: ceil_div(self.contraction.extent(role), size) for role, size in sizes.items()}

    @property
    def trips(self) -> int:
        """How many steps along k each block takes."""
        return ceil_div(self.tiles["k"], self.schedule.split_k)

    @property
    def blocks(self) -> int:
        return self.tiles["batch"] * self.tiles["m"] * self.tiles["n"] * self.schedule.split_k

    @property
    def partial_sums(self) -> Operand | None:
        out, parts = self.contraction.out.operand, self.schedule.split_k
        return Operand(f"parts of {out.name}", (parts, *out.shape), self.contraction.types.sum) if parts > 1 else None

    @property
    def longest_count(self) -> int:
        return self.blocks

    @property
    def reads(self) -> list[Expr]:
        return [each.element for each in self.sources]

    @property
    def operands(self) -> tuple[Operand, ...]:
        results = (self.contraction.out, *self.contraction.extras)
        written = (self.partial_sums,) if self.partial_sums else (each.operand for each in results)
        return (*(each.operand for each in self.reads), *written)


class ProductStep(TiledProduct):
    """A product in which every thread both copies and multiplies."""

    @cached_property
    def a(self) -> SharedFeed:
        s = self.schedule
        return SharedFeed(self.sources[0], s.layout_a, s.block_m, s.block_k, s.padding, s.vector)

    @cached_property
    def b(self) -> SharedFeed:
        s = self.schedule
        return SharedFeed(self.sources[1], s.layout_b, s.block_n, s.block_k, s.padding, s.vector)

    @property
    def threads(self) -> int:
        schedule = self.schedule
        return schedule.block_m * schedule.block_n // (schedule.thread_m * schedule.thread_n)

    @property
    def shared_bytes(self) -> int:
        return self.schedule.stages * (self.a.nbytes + self.b.nbytes)

    @property
    def copies(self) -> tuple[int, int]:
        """How many copies of `a` and of `b` each thread makes in one step along k."""
        return ceil_div(self.a.copies, self.threads), ceil_div(self.b.copies, self.threads)

    @property
    def registers(self) -> int:
        """An estimate of a thread's registers: its sums, two sets of fragments, and an address for each copy."""
        schedule = self.schedule
        words = self.contraction.types.sum.size // 4
        sums = schedule.thread_m * schedule.thread_n
        fragments = 2 * (schedule.thread_m + schedule.thread_n)
        if schedule.instruction == "fma":
            # A tile that is dense along k is read several steps at a time.
            for feed, lines in ((self.a, schedule.thread_m), (self.b, schedule.thread_n)):
                if feed.layout == "k":
                    fragments += 2 * lines
        return words * (sums + fragments) + 2 * sum(self.copies) + OTHER_REGISTERS
