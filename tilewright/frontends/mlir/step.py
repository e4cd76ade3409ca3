"""One operation as its translator sees it, and the table of translators."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from tilewright.ir.dtypes import INT64, DType
from tilewright.ir.errors import GraphError
from tilewright.ir.graph import Check, Tensor
from tilewright.ir.sizes import Dim

from ..ops.elementwise import scalar
from ..ops.views import View
from ..translators import Translators
from .values import OPEN, dtype_of, integers, line_of, sizes_of

_DYNAMIC = -(2**63)


@dataclass(frozen=True)
class Padding:
    source: Tensor
    before: Sequence[int]
    after: Sequence[int]


Value: TypeAlias = Tensor | View
"""A memref is a view, and a scalar is a tensor of no dimensions."""


def tensor_of(value: Value) -> Tensor:
    return value.read() if isinstance(value, View) else value


class Surroundings(Protocol):
    """What a translator may ask of the place at which its operation lies."""

    def measure(self, value: Tensor, what: str) -> Dim:
        """The size that equals one integer, which may follow from values."""

    def run(self, block: Any, given: Mapping[Any, Value]) -> "Step":
        """Translate a block, whose arguments must be among `given`, up to its last operation. Give that one."""


@dataclass(frozen=True)
class Step:
    op: Any
    known: Mapping[Any, Value]
    """Every value translated so far."""
    checks: list[Check]
    zero_padded: dict[Tensor, Padding]
    """How each tensor that is padded with zeros was made, so that a convolution can do that padding itself."""
    around: Surroundings

    def __getitem__(self, place: int) -> Tensor:
        """An operand. A memref gives what it holds now."""
        return self.tensor(self.op.operands[place])

    def tensor(self, value: Any) -> Tensor:
        return tensor_of(self.known[value])

    def view(self, place: int) -> View:
        if not isinstance(view := self.known[self.op.operands[place]], View):
            raise GraphError(f"its operand {place} must be a memref")
        return view

    @property
    def all(self) -> list[Tensor]:
        return list(map(self.tensor, self.op.operands))

    @property
    def values(self) -> list[Value]:
        return [self.known[each] for each in self.op.operands]

    @property
    def dtype(self) -> DType:
        """The element type of its first result, or of the memref that takes its place."""
        return dtype_of(
            (self.op.results[0] if len(self.op.results) else self.op.operands[len(self.op.operands) - 1]).type
        )

    @property
    def shape(self) -> tuple[int, ...]:
        if OPEN in (sizes := sizes_of(self.op.results[0].type)):
            raise GraphError("its result must have a fixed shape")
        return sizes

    @property
    def block(self) -> Any:
        return self.op.regions[0].blocks[0]

    def integer(self, name: str) -> int:
        return int(self.op.attributes[name].value)

    def integers(self, name: str, default: Sequence[int] = ()) -> list[int]:
        return integers(self.op.attributes[name]) if name in self.op.attributes else list(default)

    def value(self, place: int) -> int:
        """An operand that is a size."""
        return self.around.measure(self[place], f"a size on {line_of(self.op.location)}")

    def mixed(self, first: int, *names: str) -> list[list[int]]:
        """The lists of sizes in these attributes. Those marked as dynamic are the operands from `first` on."""
        lists = self.mixed_tensors(first, *names)
        return [[self.around.measure(x, f"a size on {line_of(self.op.location)}") for x in each] for each in lists]

    def mixed_tensors(self, first: int, *names: str) -> list[list[Tensor]]:
        places = iter(range(first, len(self.op.operands)))
        return [[self[next(places)] if x == _DYNAMIC else scalar(x, INT64) for x in self.integers(n)] for n in names]


Translator: TypeAlias = Callable[[Step], Value | Sequence[Value | None]]
"""A translator may give None for a result that nothing uses."""

TRANSLATORS = Translators[Translator]()
translates = TRANSLATORS.translates
