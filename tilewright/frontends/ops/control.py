"""Loops and branches on run-time values. `ir/control.py` says how they lie in a graph."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from tilewright.ir.control import Carry, Loop, Measure, Repeat, Result, Slot
from tilewright.ir.dtypes import BOOL, INT64
from tilewright.ir.errors import GraphError
from tilewright.ir.expr import Expr
from tilewright.ir.formula import at, loops
from tilewright.ir.graph import Check, Node, Tensor
from tilewright.ir.interpreter import constant_value
from tilewright.ir.size_values import follows_from_sizes
from tilewright.ir.sizes import Dim, symbols_in

from .elementwise import each, full, is_same_shape, scalar
from .scatters import scatter_rows
from .turns import OpenBody, in_this_turn

Turn: TypeAlias = Callable[[Tensor, list[Tensor]], Sequence[Tensor]]
"""From a turn's number and the state, to the next state and any further results."""

_numbers = itertools.count()


class ChangingStateError(GraphError):
    """An array that a loop carries does not keep its shape."""


class Body:
    """A loop while its body is written. Ask for its state with `carry`, compute the next, and then call `close`."""

    def __init__(self, go: Tensor, checks: list[Check], trips: Dim = 1) -> None:
        """`checks` are the graph's. Those that are added before `close` belong to the body."""
        self._loop, self._checks, self._first_check = Loop(next(_numbers), trips), checks, len(checks)
        self._go = self.carry(in_this_turn(_flag(go), checks))
        checks.append(OpenBody(self._go.node, ""))
        self._held: dict[Node, Tensor] = {}

    def carry(self, start: Tensor | Slot) -> Tensor:
        """One more array of the state. Give its first value, or only a shape and a type if no turn needs that."""
        shape, dtype = (start.shape, start.dtype) if isinstance(start, Tensor) else start
        if not math.prod(shape):
            return full(shape, 0, dtype)
        given = [start.node] if isinstance(start, Tensor) else []
        return Tensor(Node.of(Carry(((shape, dtype),) * len(given), (shape, dtype), self._loop), *given), shape)

    def inside(self, x: Tensor) -> Tensor:
        """The same array, except that what is computed from it waits for a turn. Constants need not wait."""
        return x if follows_from_sizes(x.node) else self.held(x)

    def held(self, x: Tensor) -> Tensor:
        """The same array as part of the state, so that nothing is known of its values."""
        if x.node not in self._held:
            self._held[x.node] = self.carry(x)
        return Tensor(self._held[x.node].node, x.shape)

    def close(self, go: Tensor, state: Sequence[Tensor], following: Sequence[Tensor]) -> list[Tensor]:
        """Take whether there is another turn, and the state's values for it. Give those after the last turn."""
        _require_unchanged(state, following)
        del self._checks[self._first_check]
        pairs = [(self._go, _flag(go)), *zip(state, following, strict=True), *((x, x) for x in self._held.values())]
        turns = {old.node: new.node for old, new in pairs if old.node.size}
        inputs = [*turns, *turns.values(), *self._own_checks()]
        takes = tuple(((x.size,), x.dtype) for x in inputs)
        end = Node.of(Repeat(takes, ((), BOOL), self._loop, len(turns)), *inputs)

        def result(x: Tensor) -> Tensor:
            last = Result((((), BOOL),), (x.shape, x.dtype), list(turns).index(x.node))
            return Tensor(Node.of(last, end), x.shape)

        return [result(x) if x.node.size else x for x in state]

    def measures(self, x: Tensor) -> bool:
        """Whether the shape of an array has a size that the body itself finds."""
        own = (check.failed.workload for check in self._checks[self._first_check :])
        return any(isinstance(each, Measure) and each.symbol in symbols_in(*x.shape) for each in own)

    def _own_checks(self) -> Iterator[Node]:
        """Give the checks in the body, but not those of an inner loop, which has taken them.

        Each is made to depend on the state, so that it cannot fail unless there is a turn.
        """
        for place, check in enumerate(self._checks[self._first_check :], self._first_check):
            value = constant_value(check.failed)
            if not isinstance(check, _InLoop) and (value is None or value.any()):
                is_measure = isinstance(check.failed.workload, Measure)
                failed = check.failed if is_measure else each(Expr.__and__, Tensor(check.failed, ()), self._go).node
                self._checks[place] = _InLoop(failed, check.message)
                yield failed


class _InLoop(Check):
    pass


def _require_unchanged(state: Sequence[Tensor], following: Sequence[Tensor]) -> None:
    for old, new in zip(state, following, strict=True):
        if old.dtype != new.dtype or not is_same_shape(old.shape, new.shape):
            raise ChangingStateError(f"what a loop carries must keep its shape and type, but {old} becomes {new}")


def _flag(x: Tensor) -> Tensor:
    if x.dtype != BOOL or x.node.size != 1:
        raise GraphError(f"a condition must be one bool, not {x}")
    return Tensor(x.node, ())


def repeat(
    count: Dim, starts: Sequence[Tensor], turn: Turn, checks: list[Check], is_reversed: bool = False
) -> list[Tensor]:
    """Take `count` turns. Give the last state, and then each of the turns' further results, stacked on a new axis.

    If it `is_reversed`, the turns' numbers run down to 0, and so do their places in the stacks.
    """
    zero = scalar(0, INT64)
    body = Body(each(lambda i: i < count, zero), checks, count)
    taken, state = body.carry(zero), list(map(body.carry, starts))
    number = each(lambda i: count - 1 - i, taken) if is_reversed else taken
    results = turn(number, state)
    following, rows = results[: len(state)], results[len(state) :]
    _require_unchanged(state, following)  # This may settle a size that the body measures.
    if any(map(body.measures, rows)):
        raise ChangingStateError("the shape of what a loop collects must not follow from the values of one turn")
    stacks = [body.carry(((count, *row.shape), row.dtype)) for row in rows]
    filled = [with_row(stack, number, row) for stack, row in zip(stacks, rows, strict=True)]
    go, next_number = each(lambda i: i + 1 < count, taken), each(lambda i: i + 1, taken)
    return body.close(go, [taken, *state, *stacks], [next_number, *following, *filled])[1:]


def when(condition: Tensor, branch: Callable[[Body], Sequence[Tensor]], checks: list[Check]) -> list[Tensor]:
    """Compute a branch only if a condition holds. Otherwise its results hold any values at all.

    The branch must pass what it reads from outside through `Body.inside`.
    """
    body = Body(condition, checks)
    results = branch(body)
    return body.close(scalar(0, BOOL), [body.carry((x.shape, x.dtype)) for x in results], results)


def row_of(x: Tensor, place: Tensor, axis: int = 0) -> Tensor:
    """The slice of `x` at one place along an axis, without that axis."""
    return loops((*x.shape[:axis], *x.shape[axis + 1 :]), lambda *i: at(x, *i[:axis], at(place), *i[axis:]))


def with_row(x: Tensor, place: Tensor, row: Tensor, axis: int = 0) -> Tensor:
    """The inverse of `row_of`. In a loop that carries `x`, only that row is written."""
    rows = Tensor(x.node, (1, math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])))
    return Tensor(scatter_rows(rows, place, row).node, x.shape)
