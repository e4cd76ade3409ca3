"""Writing rows at places that the call gives, as into a cache of keys or values."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from .dtypes import F32, INT64, Array, DType
from .errors import SpecError, quote
from .expr import Expr, apply, axis, reduce, where
from .functions import REDUCTIONS, identity
from .indexing import load
from .nest import Nest
from .operand import Operand
from .workload import Workload, spell_sizes, with_ranges

COMBINATIONS = ("sum", "prod", "max", "min")


@dataclass(frozen=True)
class Scatter(Workload):
    """The array `x`, with `out[b, h, at[b, r]] = new[b, h, r]` for each of the `count` new rows.

    A place outside the result is skipped, and of two equal places the later one wins. If the result is `x` itself,
    only the new rows are touched.
    """

    operator: ClassVar[str] = "scatter"

    batch: int
    heads: int
    rows: int
    depth: int
    count: int
    capacity: int
    """The result's rows for each head. Those that `x` lacks are zero."""
    dtype: DType = F32
    combine: str | None = None
    """A reduction. With one, each new row is combined with what is in its place, in their order."""

    def __post_init__(self) -> None:
        if self.combine is not None and self.combine not in COMBINATIONS:
            raise SpecError(f"combine must be one of {', '.join(COMBINATIONS)}, not {quote(self.combine)}")
        if self.combine and self.dtype.kind not in ("float", "int", "uint"):
            raise SpecError(f"combine takes f32, f64 or integers, not {self.dtype}")

    def __str__(self) -> str:
        options = {
            f"count={self.count}": True,
            f"capacity={self.capacity}": self.capacity != self.rows,
            f"type={self.dtype}": self.dtype != F32,
            f"combine={self.combine}": self.combine is not None,
        }
        sizes = spell_sizes(self.batch, self.heads, self.rows, self.depth)
        spelled = [sizes, *(option for option, is_set in options.items() if is_set)]
        return ":".join([self.operator, *with_ranges(spelled, self.symbols)])

    @property
    def inputs(self) -> tuple[Operand, ...]:
        places = Operand("at", (self.batch, self.count), INT64)
        return self._heads("x", self.rows), self._heads("new", self.count), places

    @property
    def output(self) -> Operand:
        return self._heads("out", self.capacity)

    @property
    def overwritable(self) -> Operand:
        return self.inputs[0]

    @property
    def flops(self) -> int:
        return self.output.size

    def lower(self) -> Nest:
        x, new, places = self.inputs

        def element(batch: Expr, head: Expr, row: Expr, column: Expr) -> Expr:
            r = axis("r", self.count)
            is_here, old = apply("eq", load(places, batch, r), row), load(x, batch, head, row, column)
            if self.combine:
                terms = where(is_here, load(new, batch, head, r, column), identity(self.combine, self.dtype))
                return apply(REDUCTIONS[self.combine].combines, old, reduce(self.combine, terms, r))
            last = reduce("max", where(is_here, r, -1), r)
            return where(last >= 0, load(new, batch, head, last, column), old)

        return Nest.of(self.output.shape, element)

    def timing_inputs(self) -> dict[str, Array]:
        """The new rows are the last ones. If there are more of them than places, they wrap around."""
        return {"at": np.tile(np.arange(-self.count, 0) % self.capacity, (self.batch, 1))}

    def _heads(self, name: str, rows: int) -> Operand:
        return Operand(name, (self.batch, self.heads, rows, self.depth), self.dtype)
