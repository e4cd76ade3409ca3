"""What the operators that multiply by weights have in common. Passes work on this, and not on a list of operators."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from .contraction import Contraction
from .dtypes import INT8, OPERATOR_DTYPES, DType
from .errors import SpecError
from .indexing import offset
from .operand import Operand
from .short_sums import RUNS
from .sizes import exact_quotient
from .weight_format import WeightFormat
from .workload import Fused


@dataclass(frozen=True)
class Columns:
    """How a flat array holds a contraction's columns: position `p` belongs to column `p // stride % count`."""

    count: int
    stride: int


@dataclass(frozen=True, kw_only=True)
class Contracting(Fused):
    """An operator that is a contraction. Its inputs are the data, the weights, and then those of its epilogue."""

    weight_dtype: DType | None = None
    """The type of the weights, if it is not that of the data. `weight_type` gives it in either case."""
    weight_format: WeightFormat | None = None
    short_sums: int = 0
    """If this is not 0, the weights have few outliers in runs of this length, as `short_sums.py` describes."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.weight_dtype == self.dtype:
            object.__setattr__(self, "weight_dtype", None)
        weights = self.weight_type
        if not weights.is_operator_type or weights.wide != self.dtype.wide:
            fitting = [name for name, each in OPERATOR_DTYPES.items() if each.wide == self.dtype.wide]
            raise SpecError(f"{self.dtype} data takes weights of type {' or '.join(fitting)}, not {weights}")
        if self.short_sums not in (0, *RUNS):
            raise SpecError(f"option short_sums must be {' or '.join(map(str, RUNS))}, not {self.short_sums}")
        if self.short_sums and not self.takes_short_sums:
            raise SpecError("option short_sums needs const and weights of int8, and no depthwise convolution takes it")
        if not (chosen := self.weight_format):
            return
        if not self.const or self.fast:
            raise SpecError("option format needs const, and excludes fast, whose algorithms pack in their own ways")
        holds_weights = chosen.element.is_real == weights.is_real and chosen.element.size >= weights.size
        if not holds_weights or chosen.interleave * chosen.element.size != self.dtype.wide.size:
            usual = WeightFormat(weights, weights.wide.size // weights.size, chosen.panel)
            raise SpecError(f"format={chosen} cannot hold {weights} weights; try format={usual}")

    @abstractmethod
    def contraction(self) -> Contraction: ...

    @property
    def weight_type(self) -> DType:
        return self.weight_dtype or self.dtype

    @property
    def is_plain_float(self) -> bool:
        """Whether it works in f32 or f64 throughout, with a plain epilogue. Only such a one takes other algorithms."""
        return self.dtype.kind == "float" and not self.weight_dtype and self.has_plain_epilogue

    @property
    def takes_format(self) -> bool:
        """Whether its kernels pack constant weights into panels."""
        return True

    @property
    def takes_short_sums(self) -> bool:
        return self.const and self.weight_type == INT8 and not self.dtype.is_real and self.takes_format

    @property
    def times_on_zeros(self) -> bool:
        return self.short_sums > 0

    @property
    def may_mix_sums(self) -> bool:
        """Whether it allows an algorithm that mixes the terms of different sums, as Winograd's and Strassen's do."""
        return False

    def allowing(self, fast: bool, blas: bool) -> Self:
        """The same workload, with those of these options that apply to it."""
        return replace(self, fast=True, weight_format=None) if fast and self.is_plain_float else self

    def reading_transposed(self, operand: Operand) -> Self | None:
        """The same workload on an operand whose last two axes are swapped, if it can read one where it lies."""
        return None

    def reading_planes(self) -> Self | None:
        """The same workload on data whose channels come first, if it reads that faster and keeps its result."""
        return None

    def channels_last(self) -> Self | None:
        """The same workload on images whose channels come last, if its own come first."""
        return None

    @property
    def filling(self) -> Self:
        """The same workload with a last input that gives the value of its padding, if it has any."""
        return self

    @property
    def bare(self) -> Self:
        is_marked = self.weight_format or self.short_sums
        return replace(self.unformatted, short_sums=0).bare if is_marked else super().bare

    @property
    def unformatted(self) -> Self:
        return replace(self, weight_format=None)

    @cached_property
    def result_columns(self) -> Columns | None:
        """Which results share a bias. It is None in a blocked layout, where no single stride tells that."""
        return self._columns_of("out")

    @property
    def weight_columns(self) -> Columns | None:
        """Which weights contribute to the results that share a bias."""
        return self._columns_of("b")

    def _columns_of(self, operand: str) -> Columns | None:
        contraction = replace(self.bare, bias=True).contraction()
        (bias,) = contraction.extras
        position = offset(getattr(contraction, operand))
        strides = {exact_quotient(position.coefficient(axis), step) for axis, step in offset(bias).terms} or {1}
        stride = strides.pop()
        return None if strides or stride is None else Columns(bias.operand.size, stride)

    def _spell_types(self) -> list[str]:
        return super()._spell_types() + ([f"weights={self.weight_dtype}"] if self.weight_dtype else [])

    def _spell(self, head: list[str], layouts: dict[str, bool] | None = None) -> str:
        options = {"short_sums": self.short_sums, "format": self.weight_format}
        return super()._spell(head, layouts) + "".join(f":{name}={value}" for name, value in options.items() if value)
