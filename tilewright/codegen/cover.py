"""The generator of a cover: one function for each piece, and the tests that pick one of them by the call's size."""

from collections.abc import Callable
from functools import partial
from typing import Any

from tilewright.schedules.ranges.cover import CoverPlan
from tilewright.schedules.ranges.repeated import RepeatedPlan

from .generate import with_staging
from .kernel import Frame, Phases, Signature, emit_phases
from .values import I8, PTR, VOID, Index, Pointer


def cover_phases(phases_of: Callable[[Any], Phases], plan: CoverPlan) -> Phases:
    """`phases_of` is the generator of the family that the pieces come from."""
    return [(partial(_dispatch, phases_of, plan), 1)]


def _dispatch(phases_of: Callable[[Any], Phases], cover: CoverPlan, frame: Frame, _: Index) -> None:
    fn = frame.fn
    size = frame.size(next(each for each in cover.symbols if each.name == cover.schedule.by).size)
    for number, (part, plan) in enumerate(cover.parts):
        name = f"{fn.raw.name}_piece{number}"
        signature = Signature(cover.operands, plan.storage, plan.packings(cover.operands), cover.symbols)
        emit_phases(fn.module.function(name, [PTR]), signature, with_staging(plan, phases_of(plan)), f"{name}_phase")
        if number == len(cover.parts) - 1:
            fn.call(name, VOID, fn.arguments[0])
        else:
            with fn.when(size <= part.high):
                fn.call(name, VOID, fn.arguments[0])
                fn.ret()


def repeated_phases(phases_of: Callable[[Any], Phases], plan: RepeatedPlan) -> Phases:
    return [(partial(_repeat, phases_of, plan), 1)]


def _repeat(phases_of: Callable[[Any], Phases], plan: RepeatedPlan, frame: Frame, _: Index) -> None:
    fn, inner, operands = frame.fn, plan.inner, plan.unit.operands
    name, signature = f"{fn.raw.name}_unit", Signature(operands, inner.storage, inner.packings(operands))
    emit_phases(fn.module.function(name, [PTR]), signature, with_staging(inner, phases_of(inner)), f"{name}_phase")
    given, table = Pointer(fn.arguments[0], PTR), fn.local(PTR, len(operands) + 1)
    for turn in fn.loop(0, frame.size(plan.count)):
        for slot, stride in enumerate([*plan.strides, 0]):  # The last slot holds the workspace.
            (table + slot).store(((given + slot).follow(I8) + turn * stride).address)
        fn.call(name, VOID, table)
