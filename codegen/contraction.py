"""The contraction generator: from a plan to a module with one entry point.

    void kernel(void **arguments)

`arguments` holds the contraction's operands in order, then the workspace. The kernel packs what is packed
once, computes, and, if k is split among threads, adds up the parts.
"""

from collections.abc import Callable

from ..ir.contraction import Contraction
from ..schedules.plan import Plan
from ..targets.target import CACHE_LINE
from .builder import Function, Module, Span
from .epilogue import View, epilogue_pass
from .nest import Nest, share
from .panels import Panels, pack
from .pool import call_on_threads
from .values import I8, I64, PTR, Index, Pointer, float_type
from .vectors import Vectors

ENTRY = "tilewright_kernel"

VERSION = 1
"""Raise this whenever a stored schedule would compile to other code. Older records then count as stale."""


def generate(plan: Plan) -> Module:
    module = Module(plan.target)
    entry = module.function(ENTRY, [PTR], exported=True)

    def on_every_thread(phase: Callable[[_Frame, Index], None]) -> None:
        if plan.schedule.threads == 1:
            phase(_Frame(entry, plan), 0)
            return
        task = module.function(f"tilewright{phase.__name__}", [PTR, I64])
        phase(_Frame(task, plan), task.arguments[1])
        task.ret()
        call_on_threads(entry, task, plan.schedule.threads)

    if any(source.packing == "once" and not source.prepacked for source in plan.sources):
        on_every_thread(_pack_once)
    on_every_thread(_compute)
    if plan.k.threads > 1:
        frame = _Frame(entry, plan)
        parts = [frame.partial_sums(part) for part in range(plan.k.threads)]
        epilogue_pass(frame.vectors, plan.contraction, frame.views, parts)
    entry.ret()
    return module


def operand_views(fn: Function, contraction: Contraction) -> dict[str, View]:
    """The operands in the array that `fn` takes as its first argument."""
    arguments, element = Pointer(fn.arguments[0], PTR), float_type(contraction.dtype)
    return {
        access.name: View((arguments + index).follow(element), access)
        for index, access in enumerate(contraction.operands)
    }


class _Frame:
    """A kernel's arguments, as one function sees them."""

    def __init__(self, fn: Function, plan: Plan) -> None:
        self.plan = plan
        self.vectors = Vectors(fn, float_type(plan.contraction.dtype), plan.schedule.lanes)
        self.views = operand_views(fn, plan.contraction)
        workspace = (Pointer(fn.arguments[0], PTR) + len(self.views)).follow(I8)
        slack = (0 - workspace.address.convert("ptrtoint", I64)) & (CACHE_LINE - 1)
        self.workspace = (workspace + slack).to(self.vectors.element)

    def packed(self, thread: Index) -> dict[str, Pointer]:
        layout, buffers = self.plan.workspace, {}
        for source in self.plan.sources:
            name = source.name
            if source.prepacked:
                buffers[name] = self.views[name].origin
            elif source.packing != "none":
                own = thread * layout.thread_stride if source.packs_blocks else 0
                buffers[name] = self.workspace + layout.offsets[name] + own
        return buffers

    def partial_sums(self, part: Index) -> View:
        out = self.plan.contraction.out
        return View(self.workspace + self.plan.workspace.offsets[out.name] + part * self.plan.result_elements, out)


def _pack_once(frame: _Frame, thread: Index) -> None:
    plan = frame.plan
    for source in plan.sources:
        if source.packing == "once" and not source.prepacked:
            stored = Panels(frame.views[source.name].origin, source.stored)
            packed = Panels(frame.packed(thread)[source.name], source.layout)
            lines = share(source.axis, thread, plan.schedule.threads)
            with frame.vectors.fn.when(lines.start < lines.stop):
                pack(frame.vectors, stored, packed, lines, Span.whole(plan.k.extent))


def _compute(frame: _Frame, thread: Index) -> None:
    plan, views = frame.plan, dict(frame.views)
    shares, rest = {}, thread
    for axis in plan.axes.values():
        part, rest = rest % axis.threads, rest // axis.threads
        shares[axis.name] = share(axis, part, axis.threads)
        if axis is plan.k and axis.threads > 1:
            views[plan.contraction.out.name] = frame.partial_sums(part)
    Nest(frame.vectors, plan, frame.packed(thread), shares).emit(views)
