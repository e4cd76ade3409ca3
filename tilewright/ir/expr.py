"""Typed expressions: the epilogue of a contraction, or all that a loop nest computes.

Equal expressions are one object, so a shared subexpression is recognised by identity and computed once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from .dtypes import BOOL, F32, INT64, DType
from .errors import SpecError
from .forks import fork_safe_lock
from .functions import FUNCTIONS, REDUCTIONS
from .operand import Operand
from .sizes import Size

MAX_DEPTH = 120

_known: WeakValueDictionary[object, Expr] = WeakValueDictionary()
_lock = fork_safe_lock()


class Expr:
    """`op` is a function, a reduction, or one of these, which say what `detail` holds.

    - `constant`: its value. `axis`: its name and extent. A reduction: the axes that it runs over.
    - `size`: a `Size`, which is an int64 that the call gives.
    - `load`: the operand. The arguments are indices, and an element outside the operand is zero.
    - `pad`: a load, and what stands in for it outside its operand.
    - `where`, `cast`, and `bits`, which keeps a value's bits under another type.
    """

    op: str
    arguments: tuple[Expr, ...]
    dtype: DType
    detail: Any
    axes: frozenset[Expr]
    """Those that its value depends on."""
    reduces: bool
    """Whether there is a reduction anywhere in it."""
    depth: int
    form: Any = None
    """Its affine form, once `indexing.affine` has found it."""

    def __new__(cls, op: str, arguments: tuple[Expr, ...], dtype: DType, detail: Any = None) -> Expr:
        identity = (op, tuple(map(id, arguments)), dtype, repr(detail) if op == "constant" else detail)
        with _lock:
            node = _known.get(identity)
            if node is None:
                node = super().__new__(cls)
                node.op, node.arguments, node.dtype, node.detail = op, arguments, dtype, detail
                node.axes = frozenset([node] if op == "axis" else (axis for each in arguments for axis in each.axes))
                node.axes -= set(detail if op in REDUCTIONS else ())
                node.reduces = op in REDUCTIONS or any(each.reduces for each in arguments)
                node.depth = 1 + max((each.depth for each in arguments), default=0)
                if node.depth > MAX_DEPTH:
                    raise SpecError(f"an expression is nested more than {MAX_DEPTH} deep")
                _known[identity] = node
            return node

    def __reduce__(self) -> tuple[Any, ...]:
        return Expr, (self.op, self.arguments, self.dtype, self.detail)

    def __repr__(self) -> str:
        """One numbered step for each node, for debugging. `notation.show` gives the text that specs and users see."""
        numbers = {node: f"%{number}" for number, node in enumerate(nodes(self))}
        steps = []
        for node, number in numbers.items():
            parts = [numbers[each] for each in node.arguments] + ([] if node.detail is None else [repr(node.detail)])
            steps.append(f"{number} = {node.op}({', '.join(parts)}): {node.dtype}")
        return f"<Expr {'; '.join(steps)}>"

    @property
    def name(self) -> str:
        """Of an axis, or of a load's operand."""
        return str(self.detail[0] if self.op == "axis" else self.detail.name)

    @property
    def extent(self) -> int:
        extent: int = self.detail[1]
        return extent

    @property
    def operand(self) -> Operand:
        assert isinstance(self.detail, Operand)
        return self.detail

    def __add__(self, other: Term) -> Expr:
        return apply("add", self, other)

    def __radd__(self, other: Term) -> Expr:
        return apply("add", other, self)

    def __sub__(self, other: Term) -> Expr:
        return apply("sub", self, other)

    def __rsub__(self, other: Term) -> Expr:
        return apply("sub", other, self)

    def __mul__(self, other: Term) -> Expr:
        return apply("mul", self, other)

    def __rmul__(self, other: Term) -> Expr:
        return apply("mul", other, self)

    def __truediv__(self, other: Term) -> Expr:
        return apply("div", self, other)

    def __rtruediv__(self, other: Term) -> Expr:
        return apply("div", other, self)

    def __floordiv__(self, other: Term) -> Expr:
        return apply("floordiv", self, other)

    def __mod__(self, other: Term) -> Expr:
        return apply("mod", self, other)

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __and__(self, other: Term) -> Expr:
        return apply("and", self, other)

    def __or__(self, other: Term) -> Expr:
        return apply("or", self, other)

    def __xor__(self, other: Term) -> Expr:
        return apply("xor", self, other)

    def __lt__(self, other: Term) -> Expr:
        return apply("lt", self, other)

    def __le__(self, other: Term) -> Expr:
        return apply("le", self, other)

    def __gt__(self, other: Term) -> Expr:
        return apply("lt", other, self)

    def __ge__(self, other: Term) -> Expr:
        return apply("le", other, self)


Term: TypeAlias = Expr | float
"""A Python number takes the type of the expression beside it."""


def constant(value: float, dtype: DType) -> Expr:
    _refuse_coded(dtype)
    if isinstance(value, Size):
        return cast(Expr("size", (), INT64, value), dtype)
    if dtype.is_real:
        with np.errstate(over="ignore"):
            return Expr("constant", (), dtype, float(np.array(value, np.float64).astype(dtype.numpy)))
    if not dtype.limits[0] <= value <= dtype.limits[1] or value != int(value):
        raise SpecError(f"{value} is not a value of type {dtype}")
    return Expr("constant", (), dtype, int(value))


def axis(name: str, extent: int) -> Expr:
    return Expr("axis", (), INT64, (name, extent if isinstance(extent, Size) else int(extent)))


def symbol(name: str, dtype: DType) -> Expr:
    """A value that an epilogue is given."""
    return Expr("load", (), dtype, Operand(name, (), dtype))


def apply(name: str, *terms: Term) -> Expr:
    function = FUNCTIONS[name]
    if len(terms) != function.arity:
        raise SpecError(f"{name} takes {function.arity} argument{'s' * (function.arity > 1)}, not {len(terms)}")
    arguments = typed(name, terms)
    if (dtype := arguments[0].dtype).kind not in function.kinds:
        raise SpecError(f"{name} does not take {dtype}; convert it first, as in f32(x) or int32(x)")
    return Expr(name, arguments, BOOL if function.compares else dtype)


def where(condition: Expr, if_true: Term, if_false: Term) -> Expr:
    if condition.dtype != BOOL:
        raise SpecError(f"the condition of where must be a bool, not {condition.dtype}")
    choices = typed("where", (if_true, if_false))
    return Expr("where", (condition, *choices), choices[0].dtype)


def cast(value: Term, dtype: DType) -> Expr:
    """As NumPy converts, except that a float beyond an integer type's range saturates, and NaN gives 0."""
    if not isinstance(value, Expr):
        return constant(value, dtype)
    if value.dtype == dtype:
        return value
    _refuse_coded(value.dtype, dtype)
    return Expr("cast", (value,), dtype)


def _refuse_coded(*types: DType) -> None:
    for dtype in types:
        if dtype.kind == "coded":
            raise SpecError(f"values of type {dtype} can only be moved, quantised or dequantised")


def widened(value: Expr) -> Expr:
    """Halves are only stored, so arithmetic takes them in f32."""
    return cast(value, value.dtype.wide) if value.dtype.kind == "half" else value


def bits(value: Expr, dtype: DType) -> Expr:
    if value.dtype.size != dtype.size or BOOL in (value.dtype, dtype):
        raise SpecError(f"the bits of {value.dtype} cannot be read as {dtype}")
    return value if value.dtype == dtype else Expr("bits", (value,), dtype)


def reduce(name: str, term: Expr, *over: Expr) -> Expr:
    if term.dtype.kind not in FUNCTIONS[REDUCTIONS[name].combines].kinds:
        raise SpecError(f"{name} does not take {term.dtype}; convert it first, as in f32(x) or int32(x)")
    return Expr(name, (term,), term.dtype, over) if over else term


def typed(purpose: str, terms: Sequence[Term]) -> tuple[Expr, ...]:
    """The terms as expressions of one type."""
    types = list(dict.fromkeys(term.dtype for term in terms if isinstance(term, Expr)))
    if len(types) > 1:
        raise SpecError(f"{purpose} got both {types[0]} and {types[1]}; convert one, as in {types[0]}(x)")
    dtype = types[0] if types else F32 if any(isinstance(term, float) for term in terms) else INT64
    return tuple(cast(term, dtype) for term in terms)


def nodes(*roots: Expr, children: Callable[[Expr], Iterable[Expr]] = lambda node: node.arguments) -> list[Expr]:
    """Each distinct subexpression once, after its arguments."""
    seen: dict[Expr, None] = {}
    for root in roots:
        if root not in seen:
            _visit(root, children, seen)
    return list(seen)


def _visit(node: Expr, children: Callable[[Expr], Iterable[Expr]], seen: dict[Expr, None]) -> None:
    for child in children(node):
        if child not in seen:
            _visit(child, children, seen)
    seen[node] = None


def loads(expr: Expr) -> list[Expr]:
    return [node for node in nodes(expr) if node.op == "load"]


def cost(node: Expr) -> int:
    """Roughly how many instructions this node takes, without its arguments."""
    return FUNCTIONS[node.op].cost if node.op in FUNCTIONS else int(node.op not in ("constant", "size", "load", "bits"))


def operations(expr: Expr) -> int:
    return sum(map(cost, nodes(expr, children=lambda node: () if node.op == "load" else node.arguments)))
