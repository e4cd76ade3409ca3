"""Workloads that read weights by group: a product, and the look-up of an embedding's rows."""

from dataclasses import dataclass, replace
from typing import ClassVar

from .contracting import Contracting
from .contraction import Contraction
from .dtypes import F32, INT64, UINT32
from .errors import SpecError
from .expr import Expr, apply, cast
from .indexing import load
from .matmul import Matmul
from .nest import Nest, axes_for
from .operand import Operand
from .sizes import is_fixed
from .weight_format import GROUP_STEP, Groups, WeightFormat, in_panels
from .workload import Workload, spell_sizes, with_ranges

MAX_BLOCK = 256
"""The integer sum of so many products of bytes is still exact in f32."""
LARGEST_CODE = 127
"""What the activation of the largest magnitude in a block becomes."""
LEAST_PEAK = 2.0**-119
"""A block of smaller activations is scaled as if this were its largest, so that the factor stays finite."""


@dataclass(frozen=True)
class GroupedContraction:
    """A contraction in f32 whose `b` is not in memory: it stands for what the codes in `operands` mean."""

    contraction: Contraction
    groups: Groups
    operands: tuple[Operand, ...]
    block: int


@dataclass(frozen=True)
class GroupedMatmul(Contracting):
    """`a @ weights.T` in f32, for constant weights that are codes with a scale for each group."""

    operator: ClassVar[str] = "matmul"

    m: int
    n: int
    k: int
    groups: Groups
    block: int = 0
    """If it is set, each block of so many activations along k is rounded to int8 first, with a scale of its own.

    With `peak` as the block's largest magnitude, an activation becomes `round(x * (127 / peak))` and the scale is
    `peak / 127`, all in f32. The products of one block are then summed exactly.
    """

    def __post_init__(self) -> None:
        object.__setattr__(self, "const", True)
        _complete_weights(self)
        if self.dtype != F32 or self.weight_dtype not in (None, F32) or self.fast:
            raise SpecError("option bits needs f32 data, and excludes weights= and fast")
        object.__setattr__(self, "weight_dtype", None)
        if self.block % GROUP_STEP or self.block > MAX_BLOCK:
            raise SpecError(f"a block must be a multiple of {GROUP_STEP} up to {MAX_BLOCK}, not {self.block}")
        if self.block and self.groups.size % self.block:
            raise SpecError(f"a block of {self.block} activations must divide the group of {self.groups.size} weights")

    def __str__(self) -> str:
        block = [f"block={self.block}"] if self.block else []
        return self._spell([spell_sizes(self.m, self.n, self.k), str(self.groups), *block])

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return (Operand("a", (self.m, self.k), F32), *self.groups.operands(self.n, self.k), *self.extras(self.n))

    @property
    def output(self) -> Operand:
        return Operand("out", (self.m, self.n), self.result_dtype)

    @property
    def is_plain_float(self) -> bool:
        return False

    @property
    def dequantised(self) -> Matmul:
        """The same product on the weights that the codes stand for, with the activations as they are."""
        return Matmul(self.m, self.n, self.k, tb=True, const=True).with_epilogue(self.epilogue)

    def contraction(self) -> Contraction:
        return replace(self.dequantised.contraction(), weight_format=self.weight_format)

    def lower(self) -> GroupedContraction:
        return GroupedContraction(self.contraction(), self.groups, self.groups.operands(self.n, self.k), self.block)


@dataclass(frozen=True)
class Embedding(Workload):
    """`weights[indices]` in f32, for `n` rows of `k` weights by group. An index out of range gives zeros."""

    operator: ClassVar[str] = "embedding"

    m: int
    n: int
    k: int
    groups: Groups
    weight_format: WeightFormat | None = None
    """With one, it reads the packed copy that a product has, and not the weights as they are given."""

    def __post_init__(self) -> None:
        _complete_weights(self)

    def __str__(self) -> str:
        head = with_ranges([spell_sizes(self.m, self.n, self.k), str(self.groups)], self.symbols)
        return ":".join([self.operator, *head, *([f"format={self.weight_format}"] if self.weight_format else [])])

    @property
    def flops(self) -> int:
        return 2 * self.m * self.k

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return (Operand("indices", (self.m,), INT64), *self.groups.operands(self.n, self.k))

    @property
    def output(self) -> Operand:
        return Operand("out", (self.m, self.k), F32)

    def lower(self) -> Nest:
        indices, *weights = self.inputs
        i, k = axes_for(self.output.shape)
        row, groups = load(indices, i), self.groups
        panel = self.weight_format.panel if self.weight_format else 0
        stages = tuple(in_panels(each, panel) for each in weights if panel)

        def read(number: int, step: Expr) -> Expr:
            if panel:
                return load(stages[number].copy, row // panel, step, row % panel)
            return load(weights[number], row, step)

        per_element = groups.codes_per_word if panel else 8 // groups.bits
        element = cast(read(0, k // per_element), UINT32)
        code = apply("shr", element, cast(k % per_element * groups.bits, UINT32)) & (1 << groups.bits) - 1
        group = k // groups.length(self.k)
        zero = cast(read(2, group), F32) if groups.zeros else groups.middle
        return Nest((i, k), (cast(code, F32) - zero) * cast(read(1, group), F32), stages)


def _complete_weights(workload: GroupedMatmul | Embedding) -> None:
    """Check the weights' sizes and format, and give the format its groups, which a spec has as options of their own."""
    if not is_fixed(workload.n, workload.k):
        raise SpecError("weights by group are constant, so only the first size can be a range")
    if chosen := workload.weight_format:
        usual = WeightFormat.of_codes(workload.groups, chosen.panel)
        if replace(chosen, groups=workload.groups) != usual:
            raise SpecError(f"format={chosen} cannot hold codes; try format={usual}")
        object.__setattr__(workload, "weight_format", usual)
