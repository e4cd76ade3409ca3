"""A schedule: every choice about how a contraction is computed that leaves its meaning alone."""

from dataclasses import dataclass

from tilewright.targets.instructions import SCALABLE

from ..knobs import Knobs

VECTOR_AXES = {"outer-n": "n", "outer-m": "m", "pairs-n": "n", "dot": "k", "tiles": "n"}
"""The microkernel families, and the axis that each one's vectors run along.

`pairs-n` is an outer product that takes two steps along k at once, in neighbouring lanes. It halves the
broadcasts, which limit a tile that is only one or two vectors wide. `tiles` is for instructions on tile
registers, which take as many steps at once as a vector has lanes.
"""

ORDERS = ("mkn", "nkm", "mnk", "nmk")
PACKINGS = ("none", "block", "ahead", "once")
"""Read in place; copy each block before its arithmetic, or during the previous block's; or copy all once."""


@dataclass(frozen=True)
class Schedule(Knobs):
    """Sizes count elements, and along k words."""

    microkernel: str
    lanes: int
    tile_m: int
    tile_n: int
    block_m: int
    block_n: int
    block_k: int
    unroll: int = 1
    order: str = "mkn"
    """The loops over blocks, outermost first."""
    sweep: str = "m"
    """The axis along which one tile follows another within a block."""
    pack_a: str = "none"
    pack_b: str = "none"
    prefetch_a: bool = False
    """Fetch the operand's next block into the second-level cache during this block's arithmetic."""
    prefetch_b: bool = False
    prefetch_out: bool = False
    """Fetch a tile's results before its sums begin."""
    prefetch_steps: int = 0
    """Fetch vectors into the first-level cache this many steps along k before they are used."""
    threads_batch: int = 1
    threads_m: int = 1
    threads_n: int = 1
    threads_k: int = 1
    instruction: str = "fma"

    @property
    def threads(self) -> int:
        return self.threads_batch * self.threads_m * self.threads_n * self.threads_k

    @property
    def sharing(self) -> tuple[int, ...]:
        return self.threads, self.threads_batch, self.threads_m, self.threads_n, self.threads_k

    @property
    def is_scalable(self) -> bool:
        return self.instruction.startswith(SCALABLE)

    def __str__(self) -> str:
        prefetched = [name for name in ("a", "b", "out") if getattr(self, f"prefetch_{name}")]
        prefetched += [f"+{self.prefetch_steps}"] if self.prefetch_steps else []
        grid = {axis: getattr(self, f"threads_{axis}") for axis in ("batch", "m", "n", "k")}
        words = [
            "" if self.instruction == "fma" else self.instruction,
            f"{self.microkernel} tile={self.tile_m}x{self.tile_n} lanes={self.lanes} unroll={self.unroll}",
            f"block={self.block_m}x{self.block_n}x{self.block_k} order={self.order}/{self.sweep}",
            f"pack={self.pack_a},{self.pack_b}",
            f"prefetch={','.join(prefetched)}" if prefetched else "",
            *(f"threads_{axis}={count}" for axis, count in grid.items() if count > 1),
        ]
        return " ".join(filter(None, words))
