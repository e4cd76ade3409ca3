"""From a contraction's schedule on a GPU to its plan, and what makes a schedule illegal."""

from tilewright.ir.contraction import SUM, Contraction
from tilewright.ir.dtypes import F32
from tilewright.ir.errors import ScheduleError
from tilewright.ir.expr import axis, loads, reduce
from tilewright.ir.indexing import load, offset, substitute
from tilewright.targets.gpus import (
    ALIGNMENT,
    BLOCK_THREADS,
    GROUP_INSTRUCTIONS,
    GROUP_ROWS,
    TENSOR_DEPTH,
    TENSOR_INSTRUCTIONS,
    WARP,
    GpuTarget,
)

from .loops import Rows, default_step
from .operands import MAX_COPIES, sources
from .plan import MAX_BLOCKS, GpuPlan, register_limit
from .product import GpuSchedule, ProductStep, TiledProduct
from .warp_groups import MAX_BOX, SWIZZLES, TILE_ALIGNMENT, GroupStep, mappable_layouts

MAX_STAGES = 8


def product_step(contraction: Contraction, schedule: GpuSchedule) -> ProductStep | GroupStep:
    return (GroupStep if schedule.instruction == "wgmma" else ProductStep)(contraction, schedule)


def product_plan(contraction: Contraction, schedule: GpuSchedule, target: GpuTarget, fast: bool) -> GpuPlan:
    _check_knobs(contraction, schedule, target, fast)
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


def exceeded(step: TiledProduct, target: GpuTarget) -> str | None:
    """Name a resource that the step needs too much of, or return None if it fits."""
    limits = {
        "threads": step.threads > BLOCK_THREADS,
        "bytes of shared memory": step.shared_bytes > target.shared_bytes,
        "copies in each thread": isinstance(step, ProductStep) and max(step.copies) > MAX_COPIES,
        "registers": step.registers > register_limit(step.threads),
        "blocks": step.blocks > MAX_BLOCKS,
    }
    return next((name for name, is_over in limits.items() if is_over), None)


def has_tensor_types(contraction: Contraction, fast: bool) -> bool:
    """Whether the tensor cores multiply these types. They round f32 to tf32, so f32 needs `fast`."""
    dtype, types = contraction.a.dtype, contraction.types
    return types.b == dtype and types.sum == dtype.wide and dtype in TENSOR_INSTRUCTIONS and (fast or dtype != F32)


def instructions(contraction: Contraction, target: GpuTarget, fast: bool) -> list[str]:
    """List the instructions that can compute a product, the fastest first."""
    if not has_tensor_types(contraction, fast):
        return ["fma"]
    has_groups = target.has_warp_groups and contraction.a.dtype in GROUP_INSTRUCTIONS
    return ["wgmma", "mma", "fma"] if has_groups and all(layouts(contraction, "wgmma")) else ["mma", "fma"]


def layouts(contraction: Contraction, instruction: str) -> tuple[list[str], list[str]]:
    """List the layouts of `a` and of `b` that an instruction can read. Tensor cores transpose only 16-bit elements."""
    readable = ["k", "line"] if instruction == "fma" or contraction.a.dtype.size == 2 else ["k"]
    if instruction != "wgmma":
        return readable, readable
    a, b = (mappable_layouts(each) for each in sources(contraction, "k"))
    return [each for each in a if each in readable], [each for each in b if each in readable]


def has_whole_boxes(step: GroupStep) -> bool:
    """Whether both tiles divide into boxes that the accelerator can copy, and that begin where the swizzle does."""
    return all(
        feed.nbytes % feed.box_bytes == feed.box_bytes % TILE_ALIGNMENT == 0 and feed.box[1] <= MAX_BOX
        for feed in (step.a, step.b)
    )


def _check_knobs(contraction: Contraction, s: GpuSchedule, target: GpuTarget, fast: bool) -> None:
    sides = (s.thread_m, s.warp_m, s.block_m), (s.thread_n, s.warp_n, s.block_n)
    size = min(contraction.a.dtype.size, contraction.b.dtype.size)
    if s.instruction not in instructions(contraction, target, fast):
        raise ScheduleError("its instruction does not multiply these operands on this target")
    if any(x < 1 or x.bit_count() != 1 for x in (*sides[0], *sides[1], s.block_k, s.vector)) or s.vector > ALIGNMENT:
        raise ScheduleError("tiles are powers of two, and so are copies, of up to 16 bytes")
    if any(sorted(side) != list(side) for side in sides) or s.warp_m * s.warp_n != WARP * s.thread_m * s.thread_n:
        raise ScheduleError("a block's tile is whole warps' tiles, and a warp's is 32 threads'")
    least_depth = max(4, ALIGNMENT // size)
    if min(s.block_m, s.block_n) < 16 or not least_depth <= s.block_k <= 256 or s.padding not in (0, 16, 32):
        raise ScheduleError("runs in shared memory, and their padding, are multiples of 16 bytes")
    for layout, readable in zip((s.layout_a, s.layout_b), layouts(contraction, s.instruction), strict=True):
        if layout not in readable:
            raise ScheduleError("its instruction cannot read that layout")
    is_tensor_tile = s.warp_m == 8 * s.thread_m and min(s.warp_m, s.warp_n) >= 16 and s.block_k * size >= TENSOR_DEPTH
    if s.instruction != "fma" and not is_tensor_tile:
        raise ScheduleError("the tensor cores need warps of 8 by 4 threads, on tiles of 16 by 16 by 32 bytes")
    if not 2 <= s.stages <= MAX_STAGES or not 1 <= s.group <= 64 or not 1 <= s.split_k <= 1024:
        raise ScheduleError("its stages, group or split are out of range")
    if s.instruction == "wgmma":
        _check_groups(GroupStep(contraction, s))
    elif s.warp_groups or s.swizzle:
        raise ScheduleError("only wgmma has warp groups and a swizzle")


def _check_groups(step: GroupStep) -> None:
    s = step.schedule
    if s.block_m != 4 * s.warp_m * s.warp_groups or s.block_m % GROUP_ROWS or s.warp_n != s.block_n or s.block_n > 256:
        raise ScheduleError("the warp groups share the block's rows, 64 at a time, and each takes up to 256 columns")
    if s.swizzle not in SWIZZLES or s.padding or s.vector != ALIGNMENT or not has_whole_boxes(step):
        raise ScheduleError("with wgmma, a tile is whole runs of 32, 64 or 128 swizzled bytes, with no padding")
