"""The schedule of an attention, and the plan that follows from it.

Vectors run along the queries. So keys and values are broadcast from where they lie, and each step of the
softmax is done lane by lane, with no sum across a vector.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from tilewright.ir.attention import Attention
from tilewright.ir.errors import ScheduleError
from tilewright.ir.expr import cast
from tilewright.ir.indexing import load
from tilewright.ir.nest import Nest, Stage
from tilewright.ir.operand import Operand
from tilewright.targets.limits import MAX_THREADS
from tilewright.targets.target import CACHE_LINE, CpuTarget

from ..contraction.legality import MAX_UNROLL
from ..contraction.plan import registers_needed
from ..knobs import Knobs
from ..layout import ceil_div, round_up
from ..storage import Packing, Storage


@dataclass(frozen=True)
class AttentionSchedule(Knobs):
    lanes: int
    vectors: int
    """How many vectors of queries make one task. A task goes through all the keys."""
    key_rows: int
    """How many keys a register tile of scores covers."""
    value_rows: int
    """How many columns of `v` a register tile of results covers."""
    block_keys: int
    """How many keys have their scores held in the scratch at once."""
    unroll: int = 1
    split: int = 1

    @property
    def threads(self) -> int:
        return self.split

    def __str__(self) -> str:
        tiles = f"queries={self.vectors}x{self.lanes} keys={self.key_rows} values={self.value_rows}"
        threads = f" threads={self.split}" if self.split > 1 else ""
        return f"{tiles} block={self.block_keys} unroll={self.unroll}{threads}"


class AttentionPlan:
    """The sizes that follow from a schedule. Making a plan checks that the schedule is legal."""

    def __init__(self, attention: Attention, schedule: AttentionSchedule, target: CpuTarget) -> None:
        def require(condition: bool, rule: str) -> None:
            if not condition:
                raise ScheduleError(f"illegal schedule for {target}: {rule}")

        self.attention = attention
        self.schedule = schedule
        self.target = target
        self.dtype = attention.dtype.wide

        require(all(0 < size < 2**20 for size in vars(schedule).values()), "sizes must be positive")
        require(schedule.lanes * self.dtype.bits in target.widths, "no vectors of that width")
        self.instruction = target.instructions(self.dtype)["fma"][schedule.lanes * self.dtype.bits]
        needed = registers_needed(max(schedule.key_rows, schedule.value_rows), schedule.vectors, self.instruction)
        require(needed <= target.unit.registers and schedule.unroll <= MAX_UNROLL, "the tile is too large")
        require(schedule.block_keys % schedule.key_rows == 0, "a block of keys is not whole tiles")
        is_whole = schedule.block_keys % schedule.lanes == 0 or schedule.block_keys >= attention.keys
        require(is_whole or not attention.mask, "a mask is transposed in whole vectors")

        self.width = schedule.lanes * schedule.vectors
        self.query_blocks = ceil_div(attention.queries, self.width)
        self.tasks = attention.batch * attention.heads * self.query_blocks
        require(schedule.split <= min(self.tasks, MAX_THREADS), "a thread has no work")
        self.lines = {"queries": attention.depth, "results": attention.depth, "scores": schedule.block_keys, "state": 4}
        """The arrays in one thread's scratch, each with its length in lines of `width` elements."""
        self.thread_bytes = round_up(sum(self.lines.values()) * self.width * self.dtype.size, CACHE_LINE)

    @cached_property
    def storage(self) -> Storage:
        """Inputs of half precision are first copied into the workspace in the wider type."""

        def widened(x: Operand) -> Stage:
            return Stage.of(f"{x.name}_wide", x, Nest.of(x.shape, lambda *at: cast(load(x, *at), self.dtype)))

        stages = [widened(operand) for operand in self.attention.inputs if operand.dtype != self.dtype]
        return Storage(stages, self.thread_bytes * self.schedule.split)

    @property
    def workspace_bytes(self) -> int:
        return self.storage.workspace_bytes

    def packings(self, operands: Sequence[Operand]) -> dict[str, Packing]:
        return {}
