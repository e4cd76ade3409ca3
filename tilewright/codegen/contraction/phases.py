"""The contraction generator's phases: pack what is packed once, compute, and if k is split add up the parts."""

from dataclasses import replace
from functools import partial
from typing import Any

from tilewright.ir.dtypes import INT64
from tilewright.ir.update import CALL
from tilewright.schedules.contraction.plan import Plan
from tilewright.schedules.contraction.product import Access, Product

from ..builder import Span
from ..kernel import Frame, Phases
from ..values import Index, Pointer, element_type
from ..vectors import Vectors
from .epilogue import UNFINISHED, View, epilogue_pass
from .grid import open_shares
from .nest import ThreadNest, share, stored_panels, thread_share
from .panels import Panels
from .scaling import update_pass
from .structured import pack_source


def contraction_phases(plan: Plan, nest: type[ThreadNest] = ThreadNest) -> Phases:
    if plan.grids:
        return [(partial(_compute, plan, nest), plan.grids.threads)]
    packs = any(source.packing == "once" and not source.prepacked for source in plan.sources)
    phases: Phases = [(partial(_pack_once, plan), plan.schedule.threads)] if packs else []
    phases.append((partial(_compute, plan, nest), plan.schedule.threads))
    if plan.k.threads > 1:
        phases.append((partial(_add_parts, plan), 1))
    return phases


def operand_views(frame: Frame, product: Product) -> dict[str, View]:
    return {access.name: _view(frame, access) for access in product.accesses}


def _view(frame: Frame, access: Access) -> View:
    return View(frame.pointer(access.home, access.dtype), _sized(frame, access))


def _sized(frame: Frame, access: Access) -> Access:
    """An operand with the strides that this call supplies, which are values of the generated code."""
    digits: dict[str, Any] = {
        axis: tuple((frame.size(extent), frame.size(stride)) for extent, stride in own)
        for axis, own in access.digits.items()
    }
    for axis, (word, factor) in access.supplied.items():
        digits[axis] = ((access.run(axis), (frame.pointer(CALL, INT64) + word).load() * factor),)
    return replace(access, digits=digits)


def _pack_once(plan: Plan, frame: Frame, thread: Index) -> None:
    for source in plan.sources:
        if source.packing == "once" and not source.prepacked:
            stored = stored_panels(source, _view(frame, source.access))
            packed = Panels(_scratch(plan, frame, source.name), source.layout)
            lines = share(source.axis, thread, plan.schedule.threads)
            with frame.fn.when(lines.start < lines.stop):
                pack_source(_vectors(plan, frame), plan, source, stored, packed, lines, Span.whole(plan.k.extent))


def _compute(plan: Plan, nest: type[ThreadNest], frame: Frame, thread: Index) -> None:
    views, shares, rest = operand_views(frame, plan.product), {}, thread
    for axis in plan.axes.values():
        part, rest = rest % axis.threads, rest // axis.threads
        shares[axis.name] = thread_share(frame.fn, axis, part)
        if axis is plan.k and plan.keeps_sums_apart:
            views[UNFINISHED] = _partial_sums(plan, frame, part if axis.threads > 1 else 0)
    if plan.grids:
        shares = open_shares(frame, plan, plan.grids, thread)
    buffers = {}
    for source in plan.sources:
        if source.prepacked:
            buffers[source.name] = views[source.name].origin
        elif source.packing != "none":
            own = thread * plan.scratch.thread_stride if source.packs_blocks else 0
            buffers[source.name] = _scratch(plan, frame, source.name) + own
    nest(_vectors(plan, frame), plan, buffers, shares).emit(views)


def _add_parts(plan: Plan, frame: Frame, _: Index) -> None:
    parts = [_partial_sums(plan, frame, part) for part in range(plan.k.threads)]
    finish = update_pass if plan.product.update else epilogue_pass
    finish(_vectors(plan, frame), plan.product, operand_views(frame, plan.product), parts)


def _vectors(plan: Plan, frame: Frame) -> Vectors:
    return Vectors(frame.fn, element_type(plan.product.dtype), plan.schedule.lanes)


def _scratch(plan: Plan, frame: Frame, name: str) -> Pointer:
    return frame.scratch.to(element_type(plan.product.dtype)) + frame.size(plan.scratch.offsets[name])


def _partial_sums(plan: Plan, frame: Frame, part: Index) -> View:
    start = _scratch(plan, frame, "out") + part * frame.size(plan.result_elements)
    return View(start, plan.product.waiting or _sized(frame, plan.product.out))
