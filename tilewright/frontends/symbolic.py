"""Reading a model once for all the sizes that its calls may have."""

import keyword
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from tilewright.ir.assumptions import Assumptions, Bound, Replacement, assuming
from tilewright.ir.errors import Error, GraphError
from tilewright.ir.graph import Check, Graph
from tilewright.ir.sizes import OPEN, Dim, Symbol, describe_values, symbols_in, value_of

from .ops.elementwise import bound_check

MAX_READINGS = 32
"""Each assumption that is adopted costs one more reading of the model. Each measured size allows two more."""


@dataclass(frozen=True)
class Varying:
    """A dimension that each call gives. Equal values of this class stand for one size."""

    name: str
    values: range
    is_promised: bool
    """Whether the user gave the range. One that the model leaves open may shrink to what the model can take."""


Wanted: TypeAlias = Mapping[str, Sequence[int | Varying]]
"""Each input's shape."""


def read_symbolically(name: str, wanted: Wanted, read: Callable[[Mapping[str, Sequence[Dim]]], Graph]) -> Graph:
    """Read a model with symbols for its sizes, and again after each thing that it turns out to need of them."""
    sizes = _symbols_for(wanted)
    assumptions = Assumptions()
    readings = 0
    while (readings := readings + 1) <= MAX_READINGS + 2 * len(assumptions.measured):
        shapes = {x: [sizes[d] if isinstance(d, Varying) else d for d in shape] for x, shape in wanted.items()}
        assumptions.proposed = []
        try:
            with assuming(assumptions):
                graph = read(shapes)
        except Error as error:
            assumptions.proposed = [each for each in assumptions.proposed if _is_checkable(each, assumptions)]
            if not assumptions.proposed:
                raise
            sizes = _adopt(assumptions, sizes, error)
        else:
            bounds = [x for x in assumptions.bounds if not _measured(assumptions, x.size, x.limit)]
            checks = (*_range_checks(name, wanted, sizes), *_bound_checks(name, bounds, shapes))
            return replace(graph, checks=(*checks, *graph.checks))
    raise GraphError(f"{name} ties its sizes together in more than {MAX_READINGS} ways")


def _symbols_for(wanted: Wanted) -> dict[Varying, Dim]:
    """A range with a step is a multiple of a symbol, plus a remainder."""
    sizes: dict[Varying, Dim] = {}
    taken = {"min", "max", "size"}
    for each in (size for shape in wanted.values() for size in shape if isinstance(size, Varying)):
        if each not in sizes:
            name = re.sub(r"\W+", "_", each.name, flags=re.ASCII).strip("_")[:40]
            name = name if name.isidentifier() and not keyword.iskeyword(name) else f"n{name}"
            while name in taken or re.fullmatch(r"count\d+(_room)?", name):  # Measured sizes have such names.
                name += "_"
            taken.add(name)
            values, step = each.values, each.values.step
            sizes[each] = Symbol(name, values[0] // step, values[-1] // step).size * step + values[0] % step
    return sizes


def _measured(assumptions: Assumptions, *sizes: Dim) -> list[int]:
    """The places of the measured symbols in these sizes, in the order of measuring."""
    order = list(assumptions.measured)
    return [order.index(each.name) for each in symbols_in(*sizes) if each.name in assumptions.measured]


def _is_checkable(proposal: Replacement | Bound, assumptions: Assumptions) -> bool:
    """A symbol cannot give way to one that a call only finds later."""
    if isinstance(proposal, Bound):
        return True
    old, new = (max(_measured(assumptions, x), default=-1) for x in (proposal.symbol.size, proposal.size))
    return new <= old


def _adopt(assumptions: Assumptions, sizes: dict[Varying, Dim], error: Error) -> dict[Varying, Dim]:
    """Take one of the proposals, and return the sizes that follow. A range that the user gave never shrinks."""
    promised = symbols_in(*(size for each, size in sizes.items() if each.is_promised))
    choice = min(assumptions.proposed, key=lambda each: isinstance(each, Replacement) and each.symbol in promised)
    if isinstance(choice, Bound):
        assumptions.bounds.append(choice)
        return sizes
    values = {choice.symbol.name: choice.size}
    changed = {each: value_of(size, values) for each, size in sizes.items()}
    is_narrowing = all(each.name == choice.symbol.name for each in symbols_in(choice.size))
    for each, size in changed.items():
        if is_narrowing and each.is_promised and size != sizes[each]:
            raise GraphError(
                f"{error}; that needs {each.name} to be a size {describe_values(size)}, so narrow its range"
            )
    assumptions.measured = {name: value_of(size, values) for name, size in assumptions.measured.items()}
    assumptions.bounds = [Bound(value_of(x.size, values), value_of(x.limit, values)) for x in assumptions.bounds]
    return changed


def _range_checks(model: str, wanted: Wanted, sizes: Mapping[Varying, Dim]) -> Iterator[Check]:
    """A dimension that turned out to follow from others must still lie in the range that the user gave it."""
    for name, shape in wanted.items():
        for axis, each in enumerate(shape):
            if isinstance(each, Varying) and each.is_promised:
                low, high = each.values[0], each.values[-1]
                allowed = describe_values(Symbol("", low, high).size)
                message = f"{name} of {model} must have a size {allowed} along axis {axis}"
                yield bound_check(low, sizes[each], message)
                if high < OPEN:
                    yield bound_check(sizes[each], high, message)


def _bound_checks(model: str, bounds: Sequence[Bound], shapes: Mapping[str, Sequence[Dim]]) -> Iterator[Check]:
    def source(symbol: Symbol) -> str:
        places = ((name, axis, size) for name, shape in shapes.items() for axis, size in enumerate(shape))
        name, axis, _ = min((x for x in places if symbol in symbols_in(x[2])), key=lambda x: x[2] != symbol.size)
        return f"{symbol} is axis {axis} of {name}"

    for each in bounds:
        sources = " and ".join(map(source, symbols_in(each.size, each.limit)))
        message = f"{model} needs {each.size} to be at most {each.limit}, where {sources}"
        yield bound_check(each.size, each.limit, message)
