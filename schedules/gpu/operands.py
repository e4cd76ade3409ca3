"""A product's operands on a GPU: how they lie in global memory, and their tiles in shared memory."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from tilewright.ir.contraction import Axes, Contraction
from tilewright.ir.expr import Expr, axis, where
from tilewright.ir.indexing import guards, load, offset, substitute, unravel
from tilewright.ir.nest import Nest, Stage
from tilewright.targets.gpus import ALIGNMENT

from ..layout import round_up
from .loops import extent_of

MAX_COPIES = 32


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
    written_out: int = MAX_COPIES
    """A thread with more copies than this makes them in a loop, and so keeps no address of each in a register."""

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
