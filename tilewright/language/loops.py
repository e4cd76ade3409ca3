"""Loops that run in the kernel, and the variables that their bodies change.

A body is first traced for nothing but to see which variables change, and how. One that only advances by a fixed step,
as a block of pointers does, stays an affine expression. Any other lives in an array.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from tilewright.ir.blocks import Loop, Statement, Write
from tilewright.ir.dtypes import INT64
from tilewright.ir.errors import KernelError
from tilewright.ir.expr import Expr, where
from tilewright.ir.indexing import Affine, affine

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
    carried = _changes([name for name in names if name in scope], scope, most, body)
    scope |= {name: each.after(variable) for name, each in carried.items()}
    with trace.nested(variable) as statements:
        body(Block((), affine(variable).expr))
        kept = {each.array: _numbers(scope[name]) for name, each in carried.items() if each.array is not None}
        _hand_on(trace, statements, kept)
    trace.add(Loop(variable, trips, tuple(statements)))
    _restore(scope, before)
    made = trips if affine(trips).bounds[0] >= 0 else _at_least_zero(trips)
    scope |= {name: each.after(made) for name, each in carried.items()}


def _changes(
    names: Collection[str], scope: dict[str, Any], trips: int, body: Callable[[Block], None]
) -> dict[str, _Carried]:
    """A variable takes on the widest type and shape that the loop makes of it, which may come through another."""
    forms = {name: _numbers(scope[name]) for name in names if isinstance(scope[name], Block | Pointers | Real)}
    for _ in range(len(forms) + 8):
        changed = _probe(names, forms, scope, trips, body)
        wider = {name: _widest(old, new) for name, (old, new) in changed.items()}
        if all((each.shape, each.dtype) == (forms[name].shape, forms[name].dtype) for name, each in wider.items()):
            break
        forms |= wider
    carried = {}
    for name, (old, new) in changed.items():
        start, is_index = scope[name], old.dtype == new.dtype == INT64 and _numbers(scope[name]).shape == new.shape
        if is_index and not (step := Affine.sum([(affine(new.value), 1), (affine(old.value), -1)])).terms:
            carried[name] = _Carried(start, step.constant)
        else:
            first = as_block(start.offsets if isinstance(start, Pointers) else start, old.dtype).to(old.dtype)
            carried[name] = _Carried(start, 0, Block(old.shape, first.value).kept())
    return carried


def _probe(
    names: Collection[str], forms: dict[str, Block], scope: dict[str, Any], trips: int, body: Callable[[Block], None]
) -> dict[str, tuple[Block, Block]]:
    """For each variable that changes, a stand-in for its old value and what became of that."""
    trace, before = current(), dict(scope)
    with trace.nested(variable := trace.variable(trips)):
        unknown = {name: Block(each.shape, trace.array(each.shape, each.dtype)) for name, each in forms.items()}
        scope |= {name: _like(scope[name], each) for name, each in unknown.items()}
        probes = dict(scope)
        body(Block((), variable))
    changed = {name: scope[name] for name in names if name in scope and scope[name] is not probes[name]}
    _restore(scope, before)
    for name, new in changed.items():
        if name not in unknown or not isinstance(new, Block | Pointers | Real) or _array(new) != _array(scope[name]):
            raise KernelError(f"{name} changes in a loop or a branch, so it must stay a block, or point into one array")
    return {name: (unknown[name], _numbers(new)) for name, new in changed.items()}


def _widest(old: Block, new: Block) -> Block:
    dtype = max(old.dtype, new.dtype, key=lambda each: (each.is_real, each.kind != "bool", each.size))
    return Block(common_shape(old, new), old.to(dtype).value)


def _hand_on(trace: Trace, statements: list[Statement], values: dict[Block, Block]) -> None:
    """Leave each new value in its variable's array. All are computed before any is overwritten."""
    copies: dict[Block, Expr] = {}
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
