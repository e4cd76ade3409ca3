"""Reading sizes and their ranges from text."""

import ast
import operator
import re
from collections.abc import Callable, Iterable, Mapping

from .errors import SpecError, quote
from .sizes import OPEN, STEPS, Dim, Symbol, terms_of

_MAX_TERMS = 256
_OPERATORS: Mapping[type, Callable[[Dim, Dim], Dim]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: STEPS["floordiv"],
}


def parse_range(name: str, text: str) -> Symbol | None:
    """Read what `Symbol.range` gives, or return None if the text is not a range."""
    if not (found := re.fullmatch(r"([0-9]{1,12})\.\.([0-9]{0,12})", text.strip())):
        return None
    low, high = int(found[1]), int(found[2] or OPEN)
    if not low <= high <= OPEN or not high:
        raise SpecError(f"the range {text} must run upwards, to a number from 1 to {OPEN}, as in 1..512")
    return Symbol(name, low, high)


def parse_size(text: str, symbols: Iterable[Symbol]) -> Dim:
    """Read what `str` gives. The text is parsed, and never executed."""
    try:
        return read_size(ast.parse(text.strip(), mode="eval").body, {each.name: each for each in symbols})
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise SpecError(f"cannot read the size {quote(text)}") from None


def read_size(tree: ast.expr, symbols: Mapping[str, Symbol]) -> Dim:
    match tree:
        case ast.Constant(int() as number) if not isinstance(number, bool):
            return number
        case ast.Name(name) if name in symbols:
            return symbols[name].size
        case ast.Name(name):
            raise SpecError(f"the size {quote(name)} has no range; give it one, as in {name}=1..512")
        case ast.UnaryOp(ast.USub(), inner):
            return -read_size(inner, symbols)
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            first, second = read_size(left, symbols), read_size(right, symbols)
            if len(terms_of(first)) * len(terms_of(second)) > _MAX_TERMS:
                raise SpecError("a size has too many terms")
            return _OPERATORS[type(sign)](first, second)
        case ast.Call(ast.Name("min" | "max" as name), [left, right], []):
            return STEPS[name](read_size(left, symbols), read_size(right, symbols))
    raise SpecError(f"{quote(ast.unparse(tree))} is not a size")
