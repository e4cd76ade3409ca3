"""The schedule of an attention, and the plan that follows from it.

For many queries, vectors run along the queries. So keys and values are broadcast from where they lie, and each step of
the softmax is done lane by lane, with no sum across a vector. A few queries would leave those vectors mostly empty,
so there they run along the depth.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tilewright.ir.attention import Attention
from tilewright.ir.errors import ScheduleError
from tilewright.ir.expr import cast
from tilewright.ir.indexing import load
from tilewright.ir.nest import Nest, Stage
from tilewright.ir.operand import Operand
from tilewright.ir.sizes import Dim, greatest, is_fixed, maximum, minimum
from tilewright.targets.limits import MAX_THREADS
from tilewright.targets.target import CACHE_LINE, CpuTarget

from ..contraction.legality import MAX_UNROLL
from ..contraction.plan import registers_needed
from ..knobs import Knobs
from ..layout import round_up
from ..storage import Packing, Storage

FLOPS_PER_THREAD = 1 << 17
"""With less work than this, a thread costs more to start than it saves."""
_LEAST_BLOCK = 32
"""A block of fewer keys spends much of its time on scaling the earlier results down."""


@dataclass(frozen=True)
class AttentionSchedule(Knobs):
    lanes: int
    vectors: int
    """How many vectors of queries make one task. A task goes through all the keys.

    Along the depth, it is how many vectors a register tile of results has for each head.
    """
    key_rows: int
    """How many keys a register tile of scores covers."""
    value_rows: int
    """How many columns of `v` a register tile of results covers. Along the depth, how many heads it covers."""
    block_keys: int
    """How many keys have their scores held in the scratch at once."""
    unroll: int = 1
    split: int = 1
    along: str = "queries"
    """What a vector's lanes run along. With `depth`, the knobs `key_rows`, `block_keys` and `unroll` are all 1."""

    @property
    def threads(self) -> int:
        return self.split

    def __str__(self) -> str:
        threads = f" threads={self.split}" if self.split > 1 else ""
        if self.along == "depth":
            return f"depth={self.vectors}x{self.lanes} heads={self.value_rows}{threads}"
        tiles = f"queries={self.vectors}x{self.lanes} keys={self.key_rows} values={self.value_rows}"
        return f"{tiles} block={self.block_keys} unroll={self.unroll}{threads}"


class AttentionPlan:
    """The sizes that follow from a schedule. Making a plan checks that the schedule is legal."""

    def __init__(self, attention: Attention, schedule: AttentionSchedule, target: CpuTarget) -> None:
        self.attention = attention
        self.schedule = schedule
        self.target = target
        self.dtype = attention.dtype.wide
        self.has_fixed_edges = is_fixed(attention.queries, attention.keys) and not attention.past
        """Whether the size of every tile is known while generating."""

        numbers = (value for value in vars(schedule).values() if isinstance(value, int))
        self._require(all(0 < size < 2**20 for size in numbers), "sizes must be positive")
        self._require(schedule.along in ("queries", "depth"), "vectors run along the queries or the depth")
        self._require(schedule.lanes * self.dtype.bits in target.widths, "no vectors of that width")
        self.instruction = target.instructions(self.dtype)["fma"][schedule.lanes * self.dtype.bits]
        needed = registers_needed(max(schedule.key_rows, schedule.value_rows), schedule.vectors, self.instruction)
        self._require(needed <= target.unit.registers and schedule.unroll <= MAX_UNROLL, "the tile is too large")

        self.width = schedule.lanes * schedule.vectors
        self.tasks, elements = self._along_depth() if schedule.along == "depth" else self._along_queries()
        self.thread_bytes = round_up(elements * self.dtype.size, CACHE_LINE)
        self._require(schedule.split <= min(greatest(self.tasks), MAX_THREADS), "a thread has no work")
        self.threads: Dim = schedule.split
        """How many threads a call uses. Where its sizes vary, a small call takes fewer than the schedule allows."""
        if attention.symbols:
            worthwhile = maximum(effort(attention) // FLOPS_PER_THREAD, 1)
            self.threads = minimum(minimum(worthwhile, schedule.split), maximum(self.tasks, 1))

    def _along_queries(self) -> tuple[Dim, Dim]:
        """Return the number of tasks, and of the elements in one thread's scratch."""
        attention, schedule = self.attention, self.schedule
        self._require(schedule.block_keys % schedule.key_rows == 0, "a block of keys is not whole tiles")
        if attention.mask and self.has_fixed_edges:
            is_whole = schedule.block_keys % schedule.lanes == 0 or schedule.block_keys >= attention.keys
            self._require(is_whole, "a mask is transposed in whole vectors")
        self.query_blocks = (attention.queries + self.width - 1) // self.width
        # Where the edges are not fixed, whole squares are transposed into the scratch.
        step = 1 if self.has_fixed_edges else schedule.lanes
        depth, keys = round_up(attention.depth, step), round_up(schedule.block_keys, step)
        self.lines = {"queries": depth, "results": attention.depth, "scores": keys, "state": 4}
        """The arrays in one thread's scratch, each with its length in lines of `width` elements."""
        return attention.batch * attention.heads * self.query_blocks, sum(self.lines.values()) * self.width

    def _along_depth(self) -> tuple[Dim, Dim]:
        attention, schedule = self.attention, self.schedule
        self._require(schedule.key_rows == schedule.block_keys == schedule.unroll == 1, "keys are not cut into tiles")
        self._require(attention.group % schedule.value_rows == 0, "a tile's heads must share their keys")
        self.row_of_scores = (attention.keys + schedule.lanes - 1) // schedule.lanes * schedule.lanes
        """The scratch holds one such row for each head of a tile."""
        tasks = attention.batch * (attention.heads // schedule.value_rows) * attention.queries
        return tasks, schedule.value_rows * self.row_of_scores

    def _require(self, condition: bool, rule: str) -> None:
        if not condition:
            raise ScheduleError(f"illegal schedule for {self.target}: {rule}")

    @cached_property
    def storage(self) -> Storage:
        """Inputs of half precision are first copied into the workspace in the wider type."""

        def widened(x: Operand) -> Stage:
            return Stage.of(f"{x.name}_wide", x, Nest.of(x.shape, lambda *at: cast(load(x, *at), self.dtype)))

        stages = [widened(operand) for operand in self.attention.inputs if operand.dtype.kind == "half"]
        return Storage(stages, self.thread_bytes * self.schedule.split)

    @property
    def workspace_bytes(self) -> int:
        return self.storage.workspace_bytes

    def packings(self, operands: Sequence[Operand]) -> dict[str, Packing]:
        return {}


def effort(attention: Attention) -> Dim:
    """An attention's time, in operations at full speed. Reading a key and its value counts as a few more queries."""
    return (
        4
        * attention.batch
        * attention.keys
        * attention.depth
        * (attention.heads * attention.queries + 8 * attention.key_heads)
    )


def stretched_attention(
    attention: Attention, schedule: AttentionSchedule, target: CpuTarget, threads: int
) -> AttentionPlan:
    """Plan an attention whose sizes are only known at run time, by a schedule that was chosen for one set of them."""
    if schedule.along == "queries" and schedule.key_rows > 0:
        schedule = replace(schedule, block_keys=max(schedule.block_keys, round_up(_LEAST_BLOCK, schedule.key_rows)))
    tasks = AttentionPlan(attention, replace(schedule, split=1), target).tasks
    return AttentionPlan(attention, replace(schedule, split=min(threads, greatest(tasks))), target)
