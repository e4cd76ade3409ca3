"""Operators that normalise each row of a matrix. Each is one loop nest."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar

from .errors import SpecError
from .expr import Expr, apply, axis, cast, nodes, reduce
from .functions import REDUCTIONS
from .indexing import load, substitute
from .nest import Nest, axes_for
from .operand import Operand, Role
from .workload import Fused, load_extra, spell_sizes

DEFAULT_EPS = 1e-5

Row = Callable[[Expr], Expr]
"""A function that gives a row's element at a column."""


def softmax(row: Row, column: Expr, r: Expr) -> Expr:
    """Return one column of a row's softmax. `r` is the axis that the reductions run over."""
    # The maximum may skip a NaN, which is quicker, because the NaN will reach every result through the sum.
    top = reduce("nanmax", row(r), r)
    total = reduce("sum", apply("exp", row(r) - top), r)
    return apply("exp", row(column) - top) * (1 / total)


def is_never_positive(node: Expr) -> bool:
    """Whether the node takes a row's maximum from one of that row's values, as a softmax does."""
    if node.op != "sub":
        return False
    value, top = node.arguments
    if top.op not in ("max", "nanmax") or len(top.detail) != 1:
        return False
    (r,), (term,) = top.detail, top.arguments
    reductions = [each for each in nodes(term) if each.op in REDUCTIONS]
    untouched = {each: each for each in reductions if r not in each.axes}
    # An inner reduction that depends on `r` would capture a column that has the name of its own axis.
    bound = {over for each in reductions if r in each.axes for over in each.detail}
    columns = (each for each in value.axes - bound if each.extent == r.extent)
    return any(substitute(term, untouched | {r: column}) is value for column in columns)


def standardise(row: Row, column: Expr, r: Expr, eps: float) -> Expr:
    """Scale a row to mean 0 and variance 1. The variance takes a second pass, so a large mean costs no accuracy."""
    mean = reduce("sum", row(r), r) / r.extent
    variance = reduce("sum", (row(r) - mean) * (row(r) - mean), r) / r.extent
    return (row(column) - mean) * (1 / apply("sqrt", variance + eps))


@dataclass(frozen=True)
class _RowOperator(Fused):
    rows: int
    columns: int

    def __post_init__(self) -> None:
        if not self.dtype.is_real:
            raise SpecError(f"{self.operator} needs a floating-point type, not {self.dtype}")

    def __str__(self) -> str:
        return self._spell([spell_sizes(self.rows, self.columns)])

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return (replace(self.output, name="x", dtype=self.dtype), *self.extras(self.columns))

    @property
    def output(self) -> Operand:
        return Operand("out", (self.rows, self.columns), self.result_dtype)

    def lower(self) -> Nest:
        i, j = axes_for(self.output.shape)
        x, *others = self.inputs
        given = {each.name: load_extra(each, i, j) for each in others}
        value = self._normalise(lambda at: cast(load(x, i, at), self.dtype.wide), j, axis("r", self.columns), given)
        return Nest((i, j), self.finish(value, tuple(given.values())))

    def _normalise(self, row: Row, column: Expr, r: Expr, given: dict[str, Expr]) -> Expr:
        raise NotImplementedError


@dataclass(frozen=True)
class Softmax(_RowOperator):
    operator: ClassVar[str] = "softmax"

    @property
    def flops(self) -> int:
        return 5 * self.output.size

    def _normalise(self, row: Row, column: Expr, r: Expr, given: dict[str, Expr]) -> Expr:
        return softmax(row, column, r)


@dataclass(frozen=True)
class LayerNorm(_RowOperator):
    """Layer normalisation. It always has a `scale` and a `bias`, which are applied before any epilogue."""

    operator: ClassVar[str] = "layernorm"

    eps: float = DEFAULT_EPS

    def __str__(self) -> str:
        head = [spell_sizes(self.rows, self.columns)]
        if self.eps != DEFAULT_EPS:
            head.append(f"eps={self.eps!r}")
        return self._spell(head)

    @property
    def flops(self) -> int:
        return 8 * self.output.size

    @property
    def inputs(self) -> tuple[Operand, ...]:
        x, *extras = super().inputs
        own = [
            Operand(role.value, (self.columns,), self.dtype.wide, self.const, role) for role in (Role.SCALE, Role.BIAS)
        ]
        return tuple(dict.fromkeys([x, *own, *extras]))

    def _plain(self) -> list["LayerNorm"]:
        return [each for each in super()._plain() if not each.bias]

    def _normalise(self, row: Row, column: Expr, r: Expr, given: dict[str, Expr]) -> Expr:
        return standardise(row, column, r, self.eps) * given["scale"] + given["bias"]
