"""Products on Hopper: one warp fetches tiles with the tensor memory accelerator (TMA), and warp groups multiply them.

The accelerator copies a *box* of an array that a tensor map describes, and fills what lies outside it with zeros. A
box's dense runs are as long as the swizzle, so a tile is several boxes side by side.
"""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property

from tilewright.ir.contraction import Axes
from tilewright.ir.expr import Expr
from tilewright.ir.indexing import guards, offset
from tilewright.targets.gpus import ALIGNMENT, WARP, WARP_GROUP

from ..layout import round_up
from .loops import extent_of
from .operands import GlobalOperand
from .plan import OTHER_REGISTERS
from .product import TiledProduct

SWIZZLES = (32, 64, 128)
TILE_ALIGNMENT = 1024
"""The widest swizzle repeats after this many bytes."""
BARRIER_BYTES = 8
MAX_BOX = 256
"""The most elements along one side of a box."""
_MAX_RANK = 5
_MAX_SIZE = 2**30
"""Coordinates have 32 bits, and those of an edge tile go past the end."""


@dataclass(frozen=True)
class BoxFeed:
    """An operand's tile in shared memory, and the boxes in which it gets there."""

    source: GlobalOperand
    layout: str
    lines: int
    depth: int
    swizzle: int

    @property
    def size(self) -> int:
        return self.source.element.dtype.size

    @property
    def nbytes(self) -> int:
        return self.lines * self.depth * self.size

    @property
    def box(self) -> tuple[int, int]:
        """The elements in a dense run, and the number of runs."""
        return self.swizzle // self.size, self.lines if self.layout == "k" else self.depth

    @property
    def box_bytes(self) -> int:
        return self.swizzle * self.box[1]

    @cached_property
    def batch(self) -> tuple[Expr, ...]:
        """The batch axes along which the operand changes. Each is one more dimension of its tensor map."""
        form = offset(self.source.element)
        return tuple(sorted(filter(form.coefficient, self.source.batch), key=form.coefficient))

    @cached_property
    def dimensions(self) -> list[tuple[int, int]]:
        """The size and the stride in bytes of each dimension of the tensor map, the dense one first."""
        source = self.source
        dense, other = (source.k, source.line) if self.layout == "k" else (source.line, source.k)
        found = [(extent_of(dense), _stride(source.element, dense) * self.size)]
        for role in (other, *((each,) for each in self.batch)):
            # A dimension of one element has no stride of its own, so it gets the least that is legal.
            least = round_up(math.prod(found[-1]), ALIGNMENT)
            found.append((extent_of(role), _stride(source.element, role) * self.size if extent_of(role) > 1 else least))
        return found

    @property
    def start(self) -> int:
        """The bytes from the array's start to the operand's first element."""
        return offset(self.source.element).constant * self.size


def mappable_layouts(source: GlobalOperand) -> list[str]:
    """List the layouts in which a tensor map can describe an operand. A padded or unaligned one has none."""

    def is_mappable(feed: BoxFeed) -> bool:
        (_, dense), *others = feed.dimensions
        is_aligned = all(stride % ALIGNMENT == 0 for _, stride in others) and not feed.start % ALIGNMENT
        is_small = len(feed.dimensions) <= _MAX_RANK and all(size <= _MAX_SIZE for size, _ in feed.dimensions)
        is_nested = all(math.prod(inner) <= stride for inner, (_, stride) in itertools.pairwise(feed.dimensions))
        return dense == feed.size and is_aligned and is_nested and is_small

    if guards(source.element) or not offset(source.element).is_plain:
        return []
    return [layout for layout in ("k", "line") if is_mappable(BoxFeed(source, layout, 0, 0, 0))]


def _stride(element: Expr, role: Axes) -> int:
    """The elements from one value of a role's flat index to the next, or 0 if they are not evenly spaced."""
    form, live = offset(element), [each for each in role if each.extent > 1]
    is_even = all(form.coefficient(x) == form.coefficient(y) * y.extent for x, y in itertools.pairwise(live))
    return form.coefficient(live[-1]) if live and is_even else 0


class GroupStep(TiledProduct):
    """Shared memory holds a ring of stages, and after them each stage's two barriers: one for full, one for empty.

    A block takes one tile after another, so that it fetches the next while it stores the last.
    """

    @cached_property
    def a(self) -> BoxFeed:
        s = self.schedule
        return BoxFeed(self.sources[0], s.layout_a, s.block_m, s.block_k, s.swizzle)

    @cached_property
    def b(self) -> BoxFeed:
        s = self.schedule
        return BoxFeed(self.sources[1], s.layout_b, s.block_n, s.block_k, s.swizzle)

    @property
    def threads(self) -> int:
        return self.schedule.warp_groups * WARP_GROUP + WARP

    @property
    def stage_bytes(self) -> int:
        return self.a.nbytes + self.b.nbytes

    @property
    def shared_bytes(self) -> int:
        return TILE_ALIGNMENT + self.schedule.stages * (self.stage_bytes + 2 * BARRIER_BYTES)

    @property
    def registers(self) -> int:
        """The operands stay in shared memory, so a thread holds little but its sums."""
        return self.schedule.thread_m * self.schedule.thread_n + OTHER_REGISTERS
