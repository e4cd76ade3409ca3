"""What one call of a traced function has recorded so far."""

import itertools
from contextvars import ContextVar

from tilewright.ir.dtypes import Array
from tilewright.ir.errors import GraphError
from tilewright.ir.graph import Check, Tensor
from tilewright.ir.interpreter import constant_value
from tilewright.ir.sizes import Dim

from ..limits import MAX_TRACED_OPERATIONS, OperationCount
from ..ops.measuring import Measurer


class Trace:
    def __init__(self, makes_arrays: bool = False) -> None:
        self.makes_arrays = makes_arrays
        """Whether `np.zeros` and its like give traced arrays: see `creation.py`."""
        self.checks: list[Check] = []
        self.constants: dict[object, tuple[Array, Tensor]] = {}
        """Arrays that were used as constants, by their place in memory. Each is kept so that no other takes that."""
        self.operations = OperationCount(MAX_TRACED_OPERATIONS)
        self.assumes_row_major = False
        """Whether an array was changed that has a reshaped view, which for other arguments would be a copy."""
        self._measurer, self._measured = Measurer(self.checks), itertools.count()

    def require(self, check: Check) -> None:
        """A check on constants fails now, where the message can name the user's line. Any other runs with each call."""
        failed = constant_value(check.failed)
        if failed is None:
            self.checks.append(check)
        elif failed.any():
            raise GraphError(check.message)

    def measure(self, value: Tensor, bound: Dim | None = None) -> Dim:
        return self._measurer.size(value, next(self._measured), "the length of a selection", bound)


TRACE: ContextVar[Trace] = ContextVar("trace")
