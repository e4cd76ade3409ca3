"""Sizes that follow from values. Each becomes a symbol, which a check sets as the model runs."""

import itertools
import re
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from tilewright.ir.assumptions import current
from tilewright.ir.control import Measure
from tilewright.ir.dtypes import BOOL, INT64
from tilewright.ir.expr import apply
from tilewright.ir.graph import Check, Node, Tensor, ancestry
from tilewright.ir.size_values import sizes_in
from tilewright.ir.sizes import OPEN, Dim, Symbol, describe_values, greatest, symbols_in, value_of

from .elementwise import bound_check, convert, each
from .turns import in_this_turn

_SMALL = 1024


class Measurer:
    """It serves one reading of a model, whose `checks` it adds to."""

    def __init__(self, checks: list[Check]) -> None:
        self._checks, self._assumptions = checks, current()
        self._identities: dict[Node, int] = {}
        self._computations: dict[Hashable, int] = {}
        self._sizes: dict[int, Dim] = {}
        self._origins: dict[str, str] = {}
        """What each symbol stands for, by its name."""

    @property
    def is_used(self) -> bool:
        return bool(self._sizes)

    def legend(self, text: str) -> str:
        """Words to follow a message, which explain the measured symbols in it."""
        named = [f"{name} is {what}" for name, what in self._origins.items() if re.search(rf"\b{name}\b", text)]
        return f", where {' and '.join(named)}" if named else ""

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """If the block fails, its checks and its sizes are forgotten, so that another way can be tried."""
        checks, sizes, origins = len(self._checks), len(self._sizes), len(self._origins)
        try:
            yield
        except Exception:
            del self._checks[checks:]
            self._sizes = dict(itertools.islice(self._sizes.items(), sizes))
            self._origins = dict(itertools.islice(self._origins.items(), origins))
            raise

    def size(self, value: Tensor, place: Hashable, what: str, bound: Dim | None = None) -> Dim:
        """The size that equals one integer. `place` names the same spot in the model in every reading."""
        if known := sizes_in(value.node):
            return known[0]
        value = Tensor(convert(value, INT64).node, ())
        if self._identity(value.node) not in self._sizes:
            value = in_this_turn(value, self._checks)
        if (identity := self._identity(value.node)) not in self._sizes:
            self._sizes[identity] = self._measure(value, place, what, bound)
        return self._sizes[identity]

    def _measure(self, value: Tensor, place: Hashable, what: str, bound: Dim | None) -> Dim:
        """An earlier reading may have found that the size must equal another, or a multiple of its own symbol."""
        assumptions = self._assumptions
        name = assumptions.names.setdefault(place, f"count{len(assumptions.names)}")
        high = OPEN if bound is None else min(greatest(bound), OPEN)
        size = assumptions.measured.setdefault(name, Symbol(name, 0, high).size)
        own = next((x for x in symbols_in(size) if x.name == name), None)
        if own:
            factor = value_of(size, {name: 1})
            count = value if factor == 1 else each(lambda v: v // factor, value)
            measure = Measure((((), INT64),), ((), BOOL), own, None if bound is None else bound // factor)
            self._checks.append(Check(Node.of(measure, count.node), f"{what} must be a size {describe_values(size)}"))
        if not own or size != own.size:
            differs = each(lambda v: apply("ne", v, size), value)
            self._checks.append(Check(differs.node, f"{what} must be {size}, for the steps after it to fit"))
        self._origins[name] = what
        self._check_bounds(what)
        return size

    def _check_bounds(self, what: str) -> None:
        """Check each assumed bound when the last of its sizes has been measured."""
        *earlier, latest = self._origins
        for bound in self._assumptions.bounds:
            needed = {x.name for x in symbols_in(bound.size, bound.limit)} & self._assumptions.measured.keys()
            if needed - set(earlier) == {latest}:
                message = f"{what} does not fit the steps after it, which need {bound.size} to be at most {bound.limit}"
                self._checks.append(bound_check(bound.size, bound.limit, message))

    def _identity(self, node: Node) -> int:
        """A number that two nodes share if they are computed alike, so that they need only one symbol."""
        for source in ancestry([node], self._identities.__contains__):
            computation: Hashable = source
            if source.is_step:
                computation = (source.workload, *map(self._identities.__getitem__, source.inputs))
            elif source.value is not None and source.nbytes <= _SMALL:
                computation = source.dtype, source.value.tobytes()
            self._identities[source] = self._computations.setdefault(computation, len(self._computations))
        return self._identities[node]
