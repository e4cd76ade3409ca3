"""One operation as its translator sees it, and the table of translators."""

from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from tilewright.ir.dtypes import DType
from tilewright.ir.errors import GraphError
from tilewright.ir.graph import Check, Tensor
from tilewright.ir.size_values import sizes_in

from ..translators import Translators
from .values import OPEN, dtype_of, integers, sizes_of

_DYNAMIC = -(2**63)


@dataclass(frozen=True)
class Padding:
    source: Tensor
    before: Sequence[int]
    after: Sequence[int]


@dataclass(frozen=True)
class Step:
    op: Any
    known: MutableMapping[Any, Tensor]
    """The tensor for every value translated so far. A scalar is a tensor of no dimensions."""
    checks: list[Check]
    zero_padded: dict[Tensor, Padding]
    """How each tensor that is padded with zeros was made, so that a convolution can do that padding itself."""

    def __getitem__(self, place: int) -> Tensor:
        return self.known[self.op.operands[place]]

    @property
    def all(self) -> list[Tensor]:
        return [self.known[each] for each in self.op.operands]

    @property
    def dtype(self) -> DType:
        """The element type of its first result."""
        return dtype_of(self.op.results[0].type)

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
        if not (values := sizes_in(self[place].node)):
            raise GraphError("a size or an offset depends on the inputs, and must be known at compile time")
        return values[0]

    def mixed(self, first: int, *names: str) -> list[list[int]]:
        """The lists of numbers in these attributes. Those marked as dynamic are the operands from `first` on."""
        places = iter(range(first, len(self.op.operands)))
        return [[self.value(next(places)) if x == _DYNAMIC else x for x in self.integers(name)] for name in names]


Translator: TypeAlias = Callable[[Step], Tensor | Sequence[Tensor | None]]
"""A translator may give None for a result that nothing uses."""

TRANSLATORS = Translators[Translator]()
translates = TRANSLATORS.translates
