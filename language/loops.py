"""Loops that run in the kernel, and the variables that their bodies change.

A body is traced twice. The first time shows which variables change, and how. One that only advances by a fixed step,
as a block of pointers does, stays an affine expression. Any other lives in an array.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from ..ir.blocks import Loop, Statement, Write
from ..ir.dtypes import INT64
from ..ir.errors import KernelError
from ..ir.expr import Expr, where
from ..ir.indexing import Affine, affine
from .blocks import Block, Pointers, as_block, common_shape
from .trace import Trace, current

MAX_TRIPS = 2**40


@dataclass(frozen=True)
class _Carried:
    start: Any
    step: int
    array: Block | None = None

    def after(self, trips: Expr) -> Any:
        if self.array is not None:
            return _like(self.start, self.array)
        return _like(self.start, _numbers(self.start) + Block((), affine(trips * self.step).expr))


def run_loop(count: Block, names: Collection[str], scope: dict[str, Any], body: Callable[[Block], None]) -> None:
    """`names` are those that the body assigns. One that it introduces is gone afterwards."""
    trace, before, trips = current(), dict(scope), count.to(INT64).value
    most = 1 if count.dtype.kind == "bool" else min(affine(trips).bounds[1], MAX_TRIPS)
    if most < 1:
        return
    variable = trace.variable(most)
    carried = _changes([name for name in names if name in scope], scope, lambda: body(Block((), variable)))
    scope |= {name: each.after(variable) for name, each in carried.items()}
    with trace.nested() as statements:
        body(Block((), affine(variable).expr))
        kept = {each.array: _numbers(scope[name]) for name, each in carried.items() if each.array is not None}
        _hand_on(trace, statements, kept)
    trace.add(Loop(variable, trips, tuple(statements)))
    _restore(scope, before)
    made = trips if affine(trips).bounds[0] >= 0 else _at_least_zero(trips)
    scope |= {name: each.after(made) for name, each in carried.items()}


def _changes(names: Collection[str], scope: dict[str, Any], body: Callable[[], None]) -> dict[str, _Carried]:
    trace, before, unknown = current(), dict(scope), dict[str, Block]()
    with trace.nested():
        for name in names:
            if isinstance(scope[name], Block | Pointers | Real):
                unknown[name] = _numbers(scope[name]).kept()
                scope[name] = _like(scope[name], unknown[name])
        probes = dict(scope)
        body()
    changed = {name: scope.get(name) for name in names if scope.get(name) is not probes[name]}
    _restore(scope, before)
    carried = {}
    for name, new in changed.items():
        start = scope[name]
        if name not in unknown or not isinstance(new, Block | Pointers | Real) or _array(new) != _array(start):
            raise KernelError(f"{name} changes in a loop or a branch, so it must stay a block, or point into one array")
        old, block = unknown[name], _numbers(new)
        step = (
            Affine.sum([(affine(block.value), 1), (affine(old.value), -1)])
            if old.dtype == block.dtype == INT64
            else None
        )
        if step and not step.terms and old.shape == block.shape:
            carried[name] = _Carried(start, step.constant)
            continue
        # A number or a narrower block that a loop begins with takes on what the loop makes of it.
        dtype = max(old.dtype, block.dtype, key=lambda each: (each.is_real, each.size))
        first = as_block(start.offsets if isinstance(start, Pointers) else start, dtype).to(dtype)
        carried[name] = _Carried(start, 0, Block(common_shape(old, block), first.value).kept())
    return carried


def _hand_on(trace: Trace, statements: list[Statement], values: dict[Block, Block]) -> None:
    """Leave each new value in its variable's array. All are computed before any is overwritten."""
    copies = {}
    for array, new in values.items():
        if common_shape(array, new) != array.shape or (new.dtype.is_real and not array.dtype.is_real):
            raise KernelError(f"a variable of a loop is {array} when an iteration begins, and {new} when it ends")
        value = new.to(array.dtype).value
        is_whole = trace.is_own(value) and (value.arguments, value.operand.shape) == (
            array.value.arguments,
            array.value.operand.shape,
        )
        is_fresh = is_whole and value not in copies.values() and _first_write(statements, value) is not None
        copies[array] = value if is_fresh else trace.keep(array.shape, value)
    for array, value in copies.items():
        if _may_overwrite(statements, value, array.value):
            trace.share_home(value, array.value)
    for array, value in copies.items():
        trace.keep(array.shape, value, array.value)


def _first_write(statements: list[Statement], array: Expr) -> int | None:
    written = (None if isinstance(each, Loop) else each.target.name for each in statements)
    return next((place for place, name in enumerate(written) if name == array.name), None)


def _may_overwrite(statements: list[Statement], new: Expr, old: Expr) -> bool:
    """Whether `old` is last read by the statement that first writes `new`, and there only element for element."""
    place = _first_write(statements, new)
    assert place is not None
    first = statements[place]
    in_place = [old] if isinstance(first, Write) and not first.value.reduces else []
    later = (each for statement in statements[place + 1 :] for each in statement.reads)
    return all(x in in_place for x in first.reads if x.name == old.name) and all(x.name != old.name for x in later)


def _at_least_zero(trips: Expr) -> Expr:
    return where(trips < 0, 0, trips)


def _restore(scope: dict[str, Any], before: dict[str, Any]) -> None:
    scope.clear()
    scope.update(before)


def _array(value: Any) -> object:
    return value.array if isinstance(value, Pointers) else None


def _numbers(value: Any) -> Block:
    return value.offsets if isinstance(value, Pointers) else as_block(value)


def _like(value: Any, numbers: Block) -> Any:
    return replace(value, offsets=numbers) if isinstance(value, Pointers) else numbers
