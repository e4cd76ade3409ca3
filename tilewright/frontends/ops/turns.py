"""Keeping work that may fail or never end inside the loop or the branch that it was written in.

A graph computes before a loop whatever does not depend on the loop's state. So such work is made to depend on it.
While a body is being written, a mark among the graph's checks says so.
"""

from collections.abc import Sequence

from tilewright.ir.expr import where
from tilewright.ir.graph import Check, Tensor

from .elementwise import each


class OpenBody(Check):
    """It holds the flag that is true in each of the body's turns."""


def present_turn(checks: Sequence[Check]) -> Tensor | None:
    """The flag of the innermost body that is being written, if there is one."""
    return next((Tensor(each.failed, ()) for each in reversed(checks) if isinstance(each, OpenBody)), None)


def in_this_turn(x: Tensor, checks: Sequence[Check]) -> Tensor:
    """The same number, but only computed in a turn of the innermost body that is being written."""
    turn = present_turn(checks)
    return each(lambda go, value: where(go, value, 0), turn, x) if turn else x
