"""The generator of a cover: one function for each piece, and the tests that pick one of them by the call's size."""

from collections.abc import Callable
from functools import partial
from typing import Any

from tilewright.schedules.ranges.cover import CoverPlan

from .generate import with_staging
from .kernel import Frame, Phases, Signature, emit_phases
from .values import PTR, VOID, Index


def cover_phases(phases_of: Callable[[Any], Phases], plan: CoverPlan) -> Phases:
    """`phases_of` is the generator of the family that the pieces come from."""
    return [(partial(_dispatch, phases_of, plan), 1)]


def _dispatch(phases_of: Callable[[Any], Phases], cover: CoverPlan, frame: Frame, _: Index) -> None:
    fn = frame.fn
    size = frame.size(next(each for each in cover.symbols if each.name == cover.schedule.by).size)
    for number, (part, plan) in enumerate(cover.parts):
        name = f"tilewright_piece{number}"
        signature = Signature(cover.operands, plan.storage, plan.packings(cover.operands), cover.symbols)
        emit_phases(fn.module.function(name, [PTR]), signature, with_staging(plan, phases_of(plan)), f"{name}_phase")
        if number == len(cover.parts) - 1:
            fn.call(name, VOID, fn.arguments[0])
        else:
            with fn.when(size <= part.high):
                fn.call(name, VOID, fn.arguments[0])
                fn.ret()
