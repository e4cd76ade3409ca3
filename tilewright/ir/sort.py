"""Sorting each row of an array of integers. Front ends turn other values, and other orders, into such keys."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from .dtypes import INT32, INT64, Array, DType
from .errors import SpecError
from .operand import Operand
from .sizes import typical
from .workload import Workload, spell_sizes, with_ranges


@dataclass(frozen=True)
class Argsort(Workload):
    """The places of the `count` least keys of each row, in rising order. Equal keys keep their order.

    If a row has fewer keys than `count`, as it may where both vary, the rest of its result is -1.
    """

    operator: ClassVar[str] = "argsort"

    rows: int
    length: int
    count: int
    dtype: DType = INT32

    def __post_init__(self) -> None:
        if self.dtype not in (INT32, INT64):
            raise SpecError(f"the keys must be int32 or int64, not {self.dtype}")

    def __str__(self) -> str:
        options = {f"count={self.count}": self.count != self.length, f"type={self.dtype}": self.dtype != INT32}
        spelled = [spell_sizes(self.rows, self.length), *(option for option, is_set in options.items() if is_set)]
        return ":".join([self.operator, *with_ranges(spelled, self.symbols)])

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return (Operand("keys", (self.rows, self.length), self.dtype),)

    @property
    def output(self) -> Operand:
        return Operand("out", (self.rows, self.count), INT64)

    @property
    def flops(self) -> int:
        """Roughly the comparisons."""
        return self.rows * self.length * max(1, typical(self.count).bit_length())

    def lower(self) -> Self:
        return self

    def timing_inputs(self) -> dict[str, Array]:
        """Keys over the type's whole range, each of which occurs about twice in a row."""
        rng, (low, high) = np.random.default_rng(0), map(int, self.dtype.limits)
        distinct = rng.integers(low, high, self.length // 2 + 1, self.dtype.numpy, endpoint=True)
        return {"keys": rng.choice(distinct, (self.rows, self.length))}
