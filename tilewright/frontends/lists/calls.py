"""One call of a library, as a workload. This is what the readers of all the libraries' formats share."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.ir.dtypes import INT8, UINT8, DType, dtype_named
from tilewright.ir.errors import SpecError, quote
from tilewright.ir.workload import Workload

from ..tally import SkippedError
from .specs import listed_workload


class PackedWeights(NamedTuple):
    """Weights in a blocked layout of a library's own. A log gives them no other identity."""

    layout: str
    elements: int


class Call(NamedTuple):
    workload: Workload
    repeats: int = 1
    """How many runs of the workload do the work of this one call."""
    packed_weights: PackedWeights | None = None


class BatchAxis(NamedTuple):
    """An axis along which a product is repeated. An operand that is shared along it has a stride of 0 there."""

    extent: int
    shares_a: bool = False
    shares_b: bool = False

    def swapped(self) -> "BatchAxis":
        """The same axis, for the product of the two operands in the other order."""
        return BatchAxis(self.extent, shares_a=self.shares_b, shares_b=self.shares_a)


def product_call(
    sizes: tuple[int, int, int], batch_axes: Sequence[BatchAxis], ta: bool, tb: bool, options: str
) -> Call:
    """A row-major product with the sizes M, N and K, and with `options` as a spec writes them.

    A workload's batch moves both operands. So an axis along which `b` is shared becomes more rows of `a` where those
    lie one after another, and any other axis with a shared operand becomes repeats.
    """
    m, n, k = sizes
    if 0 in (*sizes, *(axis.extent for axis in batch_axes)):
        raise SkippedError("products with a size of 0")
    axes = [axis for axis in batch_axes if axis.extent != 1]
    while axes and axes[-1].shares_b and not axes[-1].shares_a and not ta:
        m *= axes.pop().extent
    batch = math.prod(axis.extent for axis in axes if not axis.shares_a and not axis.shares_b)
    repeats = math.prod(axis.extent for axis in axes) // batch
    transposes = ":ta" * ta + ":tb" * tb
    return Call(listed_workload(f"matmul:{m}x{n}x{k}:batch={batch}{transposes}:{options}"), repeats)


def column_major_call(flags: tuple[str, str], sizes: tuple[int, int, int], batch_axis: BatchAxis, options: str) -> Call:
    """A product in BLAS's terms. It is the row-major product of the same two operands in the other order."""
    flag_a, flag_b = (flag.strip().upper() for flag in flags)
    if not {flag_a, flag_b} <= {"N", "T", "C"}:
        raise SpecError(f"expected the transpose flags N or T, but found {quote(flags[0])} and {quote(flags[1])}")
    m, n, k = sizes
    return product_call((n, m, k), [batch_axis.swapped()], ta=flag_b != "N", tb=flag_a != "N", options=options)


def operand_type(name: str) -> DType | None:
    """The type of the workload that stands for a library's products in the type `name`, if there is one.

    Libraries multiply unsigned bytes by signed ones, at the same cost as our two signed operands.
    """
    dtype = dtype_named(name)
    if dtype == UINT8:
        return INT8
    return dtype if dtype and dtype.is_operator_type else None
