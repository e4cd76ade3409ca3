"""Contractions on a GPU: a block's tile is split among warps, and a warp's among threads.

Each step along k copies a tile of each operand into shared memory, some steps ahead of its use.
"""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from tilewright.ir.contraction import SUM, Axes, Contraction
from tilewright.ir.dtypes import F32
from tilewright.ir.errors import ScheduleError
from tilewright.ir.expr import Expr, axis, loads, reduce, where
from tilewright.ir.indexing import guards, load, offset, substitute, unravel
from tilewright.ir.nest import Nest, Stage
from tilewright.ir.operand import Operand
from tilewright.targets.gpus import ALIGNMENT, BLOCK_THREADS, TENSOR_INSTRUCTIONS, WARP, GpuTarget

from ..knobs import Knobs
from ..layout import ceil_div, round_up
from .loops import Rows, default_step, extent_of
from .plan import MAX_BLOCKS, GpuPlan, register_limit

TENSOR_DEPTH = 32
"""The bytes along k that one `mma` takes."""
MAX_COPIES = 32
MAX_STAGES = 6
_OTHER_REGISTERS = 24
"""What a thread is assumed to need for its counters and pointers."""


@dataclass(frozen=True)
class GpuSchedule(Knobs):
    instruction: str
    """`fma`, or `mma` for the tensor cores."""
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

    def __str__(self) -> str:
        split = f", split k {self.split_k}" if self.split_k > 1 else ""
        return (
            f"{self.instruction}, block {self.block_m}x{self.block_n}x{self.block_k}, "
            f"warp {self.warp_m}x{self.warp_n}, thread {self.thread_m}x{self.thread_n}, "
            f"shared {self.layout_a}/{self.layout_b}+{self.padding}, copies of {self.vector}, "
            f"{self.stages} stages, group {self.group}{split}"
        )


@dataclass(frozen=True)
class GlobalOperand:
    """An operand in global memory."""

    element: Expr
    batch: Axes
    line: Axes
    k: Axes
    stage: Stage | None = None

    @cached_property
    def runs(self) -> dict[str, int]:
        return {"k": dense_run(self.element, self.k), "line": dense_run(self.element, self.line)}

    @cached_property
    def along(self) -> str:
        """The role whose neighbours lie nearest in memory."""
        form = offset(self.element)

        def stride(role: Axes) -> int:
            last = _last(role)
            return abs(form.coefficient(last)) if last else 2**62  # A role of one element has no neighbours.

        return "k" if stride(self.k) <= stride(self.line) else "line"


@dataclass(frozen=True)
class SharedFeed:
    """An operand's tile in shared memory, and how it gets there."""

    source: GlobalOperand
    layout: str
    lines: int
    depth: int
    padding: int
    vector: int

    @property
    def size(self) -> int:
        return self.source.element.dtype.size

    @property
    def width(self) -> int:
        """The elements in one copy."""
        return max(1, min(self.source.runs[self.layout], self.vector // self.size))

    @property
    def pitch(self) -> int:
        """The elements from one dense run to the next."""
        return (self.depth if self.layout == "k" else self.lines) + self.padding // self.size

    @property
    def nbytes(self) -> int:
        return (self.lines if self.layout == "k" else self.depth) * self.pitch * self.size

    @property
    def copies(self) -> int:
        return self.lines * self.depth // self.width

    @property
    def is_asynchronous(self) -> bool:
        """Whether the copies can use `cp.async`, which moves only 4, 8 or 16 bytes."""
        return self.width * self.size >= 4


@dataclass(frozen=True)
class ProductStep:
    contraction: Contraction
    schedule: GpuSchedule
    a: SharedFeed
    b: SharedFeed

    @property
    def threads(self) -> int:
        schedule = self.schedule
        return schedule.block_m * schedule.block_n // (schedule.thread_m * schedule.thread_n)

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
        return words * (sums + fragments) + 2 * sum(self.copies) + _OTHER_REGISTERS

    @property
    def partial_sums(self) -> Operand | None:
        out, parts = self.contraction.out.operand, self.schedule.split_k
        return Operand(f"parts of {out.name}", (parts, *out.shape), self.contraction.types.sum) if parts > 1 else None

    @property
    def operands(self) -> tuple[Operand, ...]:
        results = (self.contraction.out, *self.contraction.extras)
        written = (self.partial_sums,) if self.partial_sums else (each.operand for each in results)
        return (self.a.source.element.operand, self.b.source.element.operand, *written)


def product_step(contraction: Contraction, schedule: GpuSchedule) -> ProductStep:
    a, b = sources(contraction, schedule.layout_b)
    copying = (schedule.block_k, schedule.padding, schedule.vector)
    feeds = (
        SharedFeed(a, schedule.layout_a, schedule.block_m, *copying),
        SharedFeed(b, schedule.layout_b, schedule.block_n, *copying),
    )
    return ProductStep(contraction, schedule, *feeds)


def product_plan(contraction: Contraction, schedule: GpuSchedule, target: GpuTarget, fast: bool) -> GpuPlan:
    _check_knobs(contraction, schedule, fast)
    step = product_step(contraction, schedule)
    if excess := exceeded(step, target):
        raise ScheduleError(f"it needs too many {excess}")
    packed = (stage,) if (stage := step.b.source.stage) else ()
    if not (parts := step.partial_sums):
        return GpuPlan(target, (step,), step, (), packed)

    # Since k is split, a second step adds up the partial sums and applies the epilogue.
    c = contraction
    part = axis("part", schedule.split_k)
    given = {SUM: reduce("sum", load(parts, part, *c.out.arguments), part)} | {each.name: each for each in c.extras}
    value = substitute(c.epilogue, {each: given[each.name] for each in loads(c.epilogue)})
    axes = sorted((*c.batch, *c.m, *c.n), key=lambda each: -offset(c.out).coefficient(each))
    joining = default_step(Rows(tuple(axes), value, c.out), target)
    return GpuPlan(target, (step, joining), step, (parts,), packed)


def exceeded(step: ProductStep, target: GpuTarget) -> str | None:
    """Name a resource that the step needs too much of, or return None if it fits."""
    limits = {
        "threads": step.threads > BLOCK_THREADS,
        "bytes of shared memory": step.shared_bytes > target.shared_bytes,
        "copies in each thread": max(step.copies) > MAX_COPIES,
        "registers": step.registers > register_limit(step.threads),
        "blocks": step.blocks > MAX_BLOCKS,
    }
    return next((name for name, is_over in limits.items() if is_over), None)


def instructions(contraction: Contraction, fast: bool) -> list[str]:
    """List the instructions that can multiply these types. Tensor cores round f32 to tf32, so f32 needs `fast`."""
    dtype = contraction.a.dtype
    has_tensor = (
        contraction.types.b == dtype
        and contraction.types.sum == dtype.wide
        and dtype in TENSOR_INSTRUCTIONS
        and (fast or dtype != F32)
    )
    return ["mma", "fma"] if has_tensor else ["fma"]


def layouts(instruction: str, element: Expr) -> list[str]:
    """List the layouts that an instruction can read. For `mma`, `ldmatrix` transposes only elements of 16 bits."""
    return ["k"] if instruction == "mma" and element.dtype.size != 2 else ["k", "line"]


def dense_run(element: Expr, role: Axes) -> int:
    """How many neighbours along a role make one aligned vector that lies wholly inside or outside the operand."""
    form, last = offset(element), _last(role)
    if not last or form.coefficient(last) != 1 or any(index.coefficient(last) for index, _ in guards(element)):
        return 1
    numbers = [last.extent, form.constant, *(factor for atom, factor in form.terms if atom is not last)]
    return max(run for run in (1, 2, 4, 8, 16) if not any(number % run for number in numbers))


@lru_cache(maxsize=256)
def sources(contraction: Contraction, layout_b: str) -> tuple[GlobalOperand, GlobalOperand]:
    """Return `a` and `b` as the kernel finds them in global memory.

    A constant `b` is rearranged to lie as its tiles do, and is padded so that every copy is a whole vector.
    """
    c = contraction
    a = GlobalOperand(c.a, c.batch, c.m, c.k)
    if not c.b.operand.constant:
        return a, GlobalOperand(c.b, c.batch, c.n, c.k)
    roles = {"batch": tuple(x for x in c.batch if x in c.b.axes), "n": c.n, "k": c.k}
    order = ("batch", "n", "k") if layout_b == "k" else ("batch", "k", "n")
    shape = [extent_of(roles[role]) for role in order]
    shape[-1] = round_up(shape[-1], ALIGNMENT // c.b.dtype.size)

    def element(*at: Expr) -> Expr:
        indices: dict[Expr, Expr] = {}
        for role, flat_index in zip(order, at, strict=True):
            axes = roles[role]
            indices.update(zip(axes, unravel(flat_index, [each.extent for each in axes]), strict=True))
        return where(at[-1] < extent_of(roles[order[-1]]), substitute(c.b, indices), 0)

    stage = Stage.of("packed b", c.b.operand, Nest.of(shape, element))
    flat = {role: axis(f"packed_{role}", size) for role, size in zip(order, shape, strict=True)}
    packed = GlobalOperand(load(stage.copy, *flat.values()), c.batch, (flat["n"],), (flat["k"],), stage)
    # The batch axes that `b` depends on are the last ones, so a batch's number wraps round to its weights.
    return a, replace(packed, batch=(axis("repeat", extent_of(c.batch) // shape[0]), flat["batch"]))


def _last(role: Axes) -> Expr | None:
    return next((each for each in reversed(role) if each.extent > 1), None)


def _check_knobs(contraction: Contraction, s: GpuSchedule, fast: bool) -> None:
    sides = (s.thread_m, s.warp_m, s.block_m), (s.thread_n, s.warp_n, s.block_n)
    size = min(contraction.a.dtype.size, contraction.b.dtype.size)
    if s.instruction not in instructions(contraction, fast):
        raise ScheduleError("its instruction does not multiply these types")
    if any(x < 1 or x.bit_count() != 1 for x in (*sides[0], *sides[1], s.block_k, s.vector)) or s.vector > ALIGNMENT:
        raise ScheduleError("tiles are powers of two, and so are copies, of up to 16 bytes")
    if any(sorted(side) != list(side) for side in sides) or s.warp_m * s.warp_n != WARP * s.thread_m * s.thread_n:
        raise ScheduleError("a block's tile is whole warps' tiles, and a warp's is 32 threads'")
    least_depth = max(4, ALIGNMENT // size)
    if min(s.block_m, s.block_n) < 16 or not least_depth <= s.block_k <= 256 or s.padding not in (0, 16, 32):
        raise ScheduleError("runs in shared memory, and their padding, are multiples of 16 bytes")
    for layout, element in ((s.layout_a, contraction.a), (s.layout_b, contraction.b)):
        if layout not in layouts(s.instruction, element):
            raise ScheduleError("its instruction cannot read that layout")
    is_tensor_tile = s.warp_m == 8 * s.thread_m and min(s.warp_m, s.warp_n) >= 16 and s.block_k * size >= TENSOR_DEPTH
    if s.instruction == "mma" and not is_tensor_tile:
        raise ScheduleError("the tensor cores need warps of 8 by 4 threads, on tiles of 16 by 16 by 32 bytes")
    if not 2 <= s.stages <= MAX_STAGES or not 1 <= s.group <= 64 or not 1 <= s.split_k <= 1024:
        raise ScheduleError("its stages, group or split are out of range")
