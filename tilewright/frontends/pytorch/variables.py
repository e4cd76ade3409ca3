"""PyTorch's symbolic integers as our sizes, and fake tensors whose shapes hold them."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, DimDynamic, ShapeEnv
from torch.utils import _pytree
from torch.utils._sympy import functions
from torch.utils._sympy.numbers import int_oo

from tilewright.ir.assumptions import Bound, Replacement, are_equal, greater, is_at_most, lesser
from tilewright.ir.errors import UnsupportedError
from tilewright.ir.sizes import OPEN, Dim, Symbol, UndecidedError, is_fixed, symbols_in, value_of

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_MEANINGS: Mapping[type, Callable[[Any, Any], Any]] = {
    sympy.Add: operator.add,
    sympy.Mul: operator.mul,
    **dict.fromkeys((functions.FloorDiv, functions.CleanDiv), operator.floordiv),
    **dict.fromkeys((sympy.Mod, functions.Mod, functions.PythonMod), operator.mod),
    **dict.fromkeys((sympy.Min, functions.Min), lesser),
    **dict.fromkeys((sympy.Max, functions.Max), greater),
}


class SizesNeededError(UndecidedError):
    """An operator can only be compiled for given values of some sizes."""

    def __init__(self, message: str, names: Iterable[str]) -> None:
        super().__init__(message)
        self.names = set(names)


class Variables(ShapeEnv):  # type: ignore[misc]
    """The sizes that vary in one trace. Tracing may learn more about them, and PyTorch records that as guards."""

    def __init__(self) -> None:
        super().__init__()
        self.integers: dict[str, Any] = {}
        """The symbolic integer that stands for each of our symbols, by name."""
        self._names: dict[Any, str] = {}
        self._ours: dict[Any, Dim] = {}
        self._adopted: list[Replacement] = []
        self._mode = FakeTensorMode(shape_env=self, static_shapes=True, allow_non_fake_inputs=True)

    def add(self, symbol: Symbol, example: int, least: int) -> Any:
        """Give a symbolic integer for a symbol. Tracing takes it to be at least `least`."""
        options = {"positive": least > 0 or None, "do_not_specialize_zero_one": True}
        theirs = self.create_symbol(example, ConstantSource(symbol.name), DimDynamic.DYNAMIC, **options)
        self.constrain_symbol_range(theirs, least, int_oo if symbol.high == OPEN else symbol.high)
        self._names[theirs], self._ours[theirs] = symbol.name, symbol.size
        self.integers[symbol.name] = self.create_symintnode(theirs, hint=example)
        return self.integers[symbol.name]

    @property
    def examples(self) -> dict[str, int]:
        """The symbols' values in the traced call, by name."""
        return {name: example_of(number) for name, number in self.integers.items()}

    def tensor(self, dtype: Any, shape: Sequence[Any], strides: Sequence[Any] | None = None) -> Any:
        """A fake tensor. It is contiguous unless `strides` are given."""
        with self._mode, torch.inference_mode(False):
            if strides is None:
                return torch.empty(shape, dtype=dtype, device="cpu")
            return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")

    def narrow(self) -> None:
        """Give our symbols the ranges that tracing has left them. Only calls that pass `guard` may then be made."""
        for theirs, name in self._names.items():
            bounds = self.var_to_range[theirs]
            self._ours[theirs] = Symbol(name, int(bounds.lower), int(min(bounds.upper, OPEN))).size

    def adopt(self, proposed: Sequence[Replacement | Bound]) -> bool:
        """Take the first assumption that holds for the traced call, and make it part of `guard`.

        PyTorch's tracing does not check every size that an operator needs to be equal to another.
        """
        for each in proposed:
            if isinstance(each, Replacement) and not is_fixed(each.size) and _is_met(each, self.examples):
                self._adopted.append(each)
                self._ours = {x: value_of(size, {each.symbol.name: each.size}) for x, size in self._ours.items()}
                return True
        return False

    def guard(self) -> Callable[[Sequence[int]], bool]:
        """A test of whether the trace holds for these values of the symbols, in the order in which they were added."""
        condition = self.produce_guards_expression(list(self.integers.values()), ignore_static=False) or "True"
        code = compile(condition, "<guards>", "eval")  # PyTorch writes it from its own symbols, and runs it so too.
        names, adopted = list(self.integers), self._adopted
        theirs = [f"t{place}" for place in range(len(names))]

        def holds(values: Sequence[int]) -> bool:
            is_traced = eval(code, SYMPY_INTERP, {"L": dict(zip(theirs, values, strict=True))})
            return is_traced and all(_is_met(each, dict(zip(names, values, strict=True))) for each in adopted)

        return holds

    def require_guards(self) -> None:
        """Raise `UndecidedError` unless the trace holds for the whole ranges of our symbols.

        As in `torch.export`, a trace for sizes above 1 is taken to hold for 0 and 1 too.
        """
        for guard in self.guards:
            if not self._holds(guard.expr):
                raise UndecidedError(
                    f"the code takes another path for some sizes, since it tests {self._spell(guard.expr)}"
                )

    def size(self, expr: Any) -> Dim:
        if expr.is_Integer:
            return int(expr)
        if expr in self._ours:
            return self._ours[expr]
        if not self.is_given(expr):
            raise UnsupportedError("its shape depends on values")
        if isinstance(expr, sympy.Pow | functions.PowByNatural) and expr.args[1].is_Integer and expr.args[1] >= 0:
            return math.prod([self.size(expr.args[0])] * int(expr.args[1]))
        if meaning := _MEANINGS.get(type(expr)):
            result: Dim = functools.reduce(meaning, map(self.size, expr.args))
            return result
        raise SizesNeededError(f"the size {self._spell(expr)} is not whole-number arithmetic", self.names(expr))

    def is_given(self, expr: Any) -> bool:
        """Whether an expression follows from the sizes alone, and not from any tensor's values."""
        return bool(expr.free_symbols <= self._ours.keys())

    def names(self, expr: Any) -> set[str]:
        """Those of the symbols in an expression, and of the others that tracing has tied to them."""
        return {name for x, name in self._names.items() if self.replace(x).free_symbols & expr.free_symbols}

    def _holds(self, test: Any) -> bool:
        if isinstance(test, sympy.And):
            return all(map(self._holds, test.args))
        if not isinstance(test, sympy.Rel):
            return False
        left, right = map(self.size, test.args)
        if isinstance(test, sympy.Ne):
            return not {left, right}.isdisjoint((0, 1)) or left < right or left > right
        if isinstance(test, sympy.Eq):
            return are_equal(left, right)
        low, high = (left, right) if test.rel_op.startswith("<") else (right, left)
        low += not test.rel_op.endswith("=")
        return low in (1, 2) or is_at_most(low, high)

    def _spell(self, expr: Any) -> str:
        return str(expr.xreplace({theirs: sympy.Symbol(name) for theirs, name in self._names.items()}))


def _is_met(assumption: Replacement, values: Mapping[str, int]) -> bool:
    is_in_range = all(each.low <= values[each.name] <= each.high for each in symbols_in(assumption.size))
    return is_in_range and values[assumption.symbol.name] == value_of(assumption.size, values)


def size_of(number: Any) -> Dim:
    """An integer of a trace, which may be symbolic."""
    if not isinstance(number, torch.SymInt):
        return int(number)
    if not isinstance(variables := number.node.shape_env, Variables):
        raise UnsupportedError("its shape depends on values")
    return variables.size(number.node.expr)


def follows_from_sizes(value: object) -> bool:
    """Whether it is a symbolic number that depends on the sizes of the inputs, and on no tensor's values."""
    if not isinstance(value, _SYMBOLIC):
        return False
    variables = value.node.shape_env
    return isinstance(variables, Variables) and variables.is_given(value.node.expr)


def is_size(value: object) -> bool:
    return isinstance(value, torch.SymInt) and follows_from_sizes(value)


def names_in(values: object) -> set[str]:
    """The names of the symbols in some symbolic numbers. They may lie in lists, among other things."""
    numbers = (x.node for x in _pytree.tree_leaves(values) if isinstance(x, _SYMBOLIC))
    return {name for x in numbers if isinstance(x.shape_env, Variables) for name in x.shape_env.names(x.expr)}


def example_of(number: Any) -> int:
    """The value that an integer had in the traced call. Unlike `int`, this does not tie the trace to that value."""
    return int(number.node.hint or 0) if isinstance(number, torch.SymInt) else int(number)
