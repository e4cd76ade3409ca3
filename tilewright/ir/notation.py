"""Expressions as text, in a small part of Python's syntax: `m=max(x[i,r],r=64);exp(x[i,j]-m)`.

The text is parsed, and never executed.
"""

import ast
import math
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .dtypes import DTYPES, F32, INT64, STORED_DTYPES
from .errors import SpecError, quote
from .expr import Expr, Term, apply, axis, bits, cast, constant, nodes, reduce, typed, where
from .functions import FUNCTIONS, REDUCTIONS
from .indexing import load, pad
from .operand import Operand
from .size_text import read_size
from .sizes import Size, Symbol

# Each infix function's node in Python's syntax, its sign, and how tightly it binds.
_INFIX: Mapping[str, tuple[type, str, int]] = {
    "lt": (ast.Lt, "<", 1),
    "le": (ast.LtE, "<=", 1),
    "eq": (ast.Eq, "==", 1),
    "ne": (ast.NotEq, "!=", 1),
    "or": (ast.BitOr, "|", 2),
    "xor": (ast.BitXor, "^", 3),
    "and": (ast.BitAnd, "&", 4),
    "shl": (ast.LShift, "<<", 5),
    "shr": (ast.RShift, ">>", 5),
    "add": (ast.Add, "+", 6),
    "sub": (ast.Sub, "-", 6),
    "mul": (ast.Mult, "*", 7),
    "div": (ast.Div, "/", 7),
    "floordiv": (ast.FloorDiv, "//", 7),
    "mod": (ast.Mod, "%", 7),
}
_BY_SYNTAX = {syntax: name for name, (syntax, _, _) in _INFIX.items()} | {ast.Pow: "pow"}
_MIRRORED = {ast.Gt: "lt", ast.GtE: "le"}
_PREFIX, _PREFIX_BINDS, _WHOLE = {"neg": "-", "not": "~"}, 8, 9
_NUMBERS = {"inf": math.inf, "nan": math.nan}


def show(expr: Expr) -> str:
    """The canonical text. What is used twice gets a name, so the text grows no faster than the expression."""
    order = nodes(expr)
    uses = Counter(argument for node in order for argument in node.arguments)
    taken = {node.name for node in order if node.op in ("load", "axis")}
    taken |= {each.name for node in order if node.op in REDUCTIONS for each in node.detail}
    names = (name for number in range(len(order) + len(taken)) if (name := f"t{number}") not in taken)
    texts: dict[Expr, tuple[str, int]] = {}
    steps = []
    for node in order:
        texts[node] = _show(node, texts)
        is_brief = node.depth == 1 or ((node.op == "load" or node.dtype == INT64) and len(texts[node][0]) < 24)
        if uses[node] > 1 and not is_brief:
            steps.append(f"{(name := next(names))}={texts[node][0]}")
            texts[node] = name, _WHOLE
    return ";".join([*steps, texts[expr][0]])


def _show(node: Expr, texts: Mapping[Expr, tuple[str, int]]) -> tuple[str, int]:
    def part(argument: Expr, binds: int = 0) -> str:
        """A number goes without its type where a neighbour gives it."""
        peers = node.arguments[1:] if node.op == "where" else node.arguments
        if argument.op == "constant" and argument in peers:
            is_given = node.op == "load" or any(each.op != "constant" for each in peers)
            if is_given and not (node.op == "where" and argument is node.arguments[0]):
                return _number(argument)
        text, tightness = texts[argument]
        return text if tightness >= binds else f"({text})"

    if node.op == "constant":
        return f"{node.dtype}({_number(node)})", _WHOLE
    if node.op == "size":
        return str(node.detail.symbol or f"size({node.detail})"), _WHOLE
    if node.op == "axis" or (node.op == "load" and not node.arguments):
        return node.name, _WHOLE
    if node.op in _INFIX:
        _, sign, binds = _INFIX[node.op]
        return part(node.arguments[0], binds + (binds == 1)) + sign + part(node.arguments[1], binds + 1), binds
    if node.op in _PREFIX:
        return _PREFIX[node.op] + part(node.arguments[0], _PREFIX_BINDS), _PREFIX_BINDS
    listed = ",".join(map(part, node.arguments))
    if node.op == "load":
        return f"{node.name}[{listed}]", _WHOLE
    more = [f",{each.name}={each.extent}" for each in node.detail] if node.op in REDUCTIONS else []
    if node.op == "bits":
        more.append(f",{node.dtype}")
    return f"{node.dtype if node.op == 'cast' else node.op}({listed}{''.join(more)})", _WHOLE


def _number(node: Expr) -> str:
    text = str(np.float32(node.detail)) if node.dtype == F32 else repr(node.detail)
    return text if text == "-0.0" else text.removesuffix(".0")


def parse(text: str, known: Mapping[str, Expr | Operand], sizes: Sequence[Symbol] = ()) -> Expr:
    """`known` gives the axes, operands and values that the text may name, and `sizes` the symbols of its sizes."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text.strip())
        return _Reader(tree, known, sizes).read()
    except (SyntaxError, ValueError) as error:
        raise SpecError(f"cannot read the expression {quote(text)}: {getattr(error, 'msg', error)}") from None
    except (RecursionError, MemoryError):
        raise SpecError("the expression is nested too deeply") from None
    except OverflowError:
        raise SpecError("a number in the expression is too large") from None


class _Reader:
    def __init__(self, tree: ast.Module, known: Mapping[str, Expr | Operand], sizes: Sequence[Symbol]) -> None:
        self._sizes = {each.name: each for each in sizes}
        self._steps = tree.body
        self._names: dict[str, Term | Operand] = {**_NUMBERS, **known}
        self._names |= {each.name: constant(each.size, INT64) for each in sizes}
        # A named step may use a reduction's axis before that reduction appears.
        for keyword in (each for each in ast.walk(tree) if isinstance(each, ast.keyword)):
            extent: Any = keyword.value.value if isinstance(keyword.value, ast.Constant) else None
            if sizes and extent is None:
                extent = read_size(keyword.value, self._sizes)
            is_valid = isinstance(extent, Size) or (type(extent) is int and 0 < extent < 2**31)
            if not keyword.arg or not is_valid:
                raise SpecError("a reduction gives each of its axes a size, as in sum(x[i,r],r=64)")
            declared = axis(keyword.arg, extent)
            if keyword.arg in known or self._names.setdefault(keyword.arg, declared) is not declared:
                raise SpecError(f"{quote(keyword.arg)} has two meanings; give the reduction's axis another name")

    def read(self) -> Expr:
        for step in self._steps:
            match step:
                case ast.Assign([ast.Name(name)], value) if name not in self._names:
                    self._names[name] = self._term(value)
                case ast.Expr(value) if step is self._steps[-1]:
                    return self._expr(value)
                case _:
                    raise SpecError(f"{quote(ast.unparse(step))} should give a new name a value, as in t=x[i]*2")
        raise SpecError("the expression has no result")

    def _expr(self, tree: ast.expr) -> Expr:
        return typed("it", [self._term(tree)])[0]

    def _term(self, tree: ast.expr) -> Term:
        match tree:
            case ast.Constant(int() | float() as number):
                return number
            case ast.Name(name) if isinstance(value := self._names.get(name), Expr | float | int):
                return value
            case ast.Subscript(ast.Name(name), index) if isinstance(operand := self._names.get(name), Operand):
                return load(operand, *map(self._term, index.elts if isinstance(index, ast.Tuple) else [index]))
            case ast.UnaryOp(ast.USub(), inner):
                return -self._term(inner)
            case ast.UnaryOp(ast.Invert(), inner):
                return apply("not", self._term(inner))
            case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]) if type(sign) in _BY_SYNTAX:
                return apply(_BY_SYNTAX[type(sign)], self._term(left), self._term(right))
            case ast.Compare(left, [ast.Gt() | ast.GtE() as sign], [right]):
                return apply(_MIRRORED[type(sign)], self._term(right), self._term(left))
            case ast.Call(ast.Name(name), [term], keywords) if name in REDUCTIONS and keywords:
                over = [self._expr(ast.Name(str(each))) for each in dict.fromkeys(word.arg for word in keywords)]
                return reduce(name, self._expr(term), *over)
            case ast.Call(ast.Name(name), arguments, []):
                return self._call(name, arguments)
            case ast.Name(name) | ast.Subscript(ast.Name(name)):
                problem = "has no indices, or should have none" if name in self._names else "is unknown"
                raise SpecError(f"{quote(name)} {problem}; the names are {', '.join(list(self._names)[2:])}")
        raise SpecError(f"{quote(ast.unparse(tree))} is not part of the notation")

    def _call(self, name: str, arguments: list[ast.expr]) -> Expr:
        match name, arguments:
            case _, [value] if name in DTYPES:
                return cast(self._term(value), DTYPES[name])
            case "size", [size]:
                return constant(read_size(size, self._sizes), INT64)
            case "bits", [value, ast.Name(dtype)] if dtype in STORED_DTYPES:
                return bits(self._expr(value), STORED_DTYPES[dtype])
            case "where", [condition, if_true, if_false]:
                return where(self._expr(condition), self._term(if_true), self._term(if_false))
            case "pad", [element, fill]:
                return pad(self._expr(element), self._term(fill))
            case _ if name in FUNCTIONS:
                return apply(name, *map(self._term, arguments))
            case _ if name in REDUCTIONS:
                raise SpecError(f"{name} is a reduction, as in {name}(x[i,r],r=64); see also maximum and minimum")
        raise SpecError(f"there is no function {quote(name)} of {len(arguments)} arguments")
