"""The dynamic dimensions of a program that `torch.export` has made."""

from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.export.graph_signature import InputKind

from tilewright.ir.assumptions import are_equal, is_at_most
from tilewright.ir.errors import GraphError
from tilewright.ir.sizes import OPEN, Dim

LEAST_TRACED = 2
"""PyTorch traces a dimension as if it were at least this, and takes the trace to hold for 0 and 1 too."""


class Dimensions:
    """Each is a symbol with a range, or `factor * symbol + offset`."""

    def __init__(self, program: Any, names: Sequence[str]) -> None:
        """`names` are ours for the program's tensor arguments, in its own order."""
        nodes = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
        examples = (node.meta.get("val") for node, spec in nodes if spec.kind is InputKind.USER_INPUT)
        self._sizes = {
            name: [size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size) for size in example.shape]
            for name, example in zip(names, filter(torch.is_tensor, examples), strict=False)
        }
        self._ranges = program.range_constraints

    @property
    def any_vary(self) -> bool:
        return any(size.free_symbols for sizes in self._sizes.values() for size in sizes)

    def declared(self, name: str) -> tuple[int | str, ...]:
        return tuple(str(size) if size.free_symbols else int(size) for size in self._sizes[name])

    def require(self, model: str, shapes: Mapping[str, Sequence[Dim]]) -> None:
        """Refuse shapes that the program was not exported for. Sizes that vary are narrowed to fit."""
        values: dict[Any, Dim] = {}
        places = ((name, axis, size) for name, sizes in self._sizes.items() for axis, size in enumerate(sizes))
        for name, axis, size in sorted(places, key=lambda place: not place[2].is_Symbol):
            if not size.free_symbols:
                continue
            given, (symbol,) = shapes[name][axis], size.free_symbols
            offset, factor = int(size.subs(symbol, 0)), int(size.coeff(symbol))
            value = values.setdefault(symbol, (given - offset) // factor)
            low, high = self._range_of(symbol)
            if not (are_equal(given, factor * value + offset) and is_at_most(low, value) and is_at_most(value, high)):
                raise GraphError(
                    f"{model} was exported for the size {size} along axis {axis} of {name}, with {symbol} from {low} "
                    f"to {high}, and cannot take {given} there"
                )

    def _range_of(self, symbol: Any) -> tuple[int, int]:
        if (bounds := self._ranges.get(symbol)) is None:
            return 0, OPEN
        return 0 if bounds.lower <= LEAST_TRACED else int(bounds.lower), int(min(bounds.upper, OPEN))
