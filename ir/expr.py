"""Elementwise expressions, such as the epilogue of a contraction."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Input:
    name: str


@dataclass(frozen=True)
class Apply:
    function: str
    arguments: tuple[Expr, ...]


Expr: TypeAlias = Input | Apply | float

SUM = Input("sum")
"""In an epilogue, the finished sum of products."""


def apply(function: str, *arguments: Expr) -> Expr:
    return Apply(function, arguments)


def relu(x: Expr) -> Expr:
    return apply("max", x, 0.0)


def gelu(x: Expr) -> Expr:
    twice_cdf = apply("add", apply("erf", apply("mul", x, math.sqrt(0.5))), 1.0)
    return apply("mul", apply("mul", x, 0.5), twice_cdf)


ACTIVATIONS: Mapping[str, Callable[[Expr], Expr]] = {"relu": relu, "gelu": gelu}


def evaluate(expr: Expr, read: Callable[[str], T], functions: Mapping[str, Callable[..., T]]) -> T | float:
    """Interpret `expr` over any kind of value, visiting each shared subexpression once."""
    known: dict[Expr, T] = {}

    def visit(node: Expr) -> T | float:
        if isinstance(node, float):
            return node
        if node not in known:
            if isinstance(node, Input):
                known[node] = read(node.name)
            else:
                known[node] = functions[node.function](*map(visit, node.arguments))
        return known[node]

    return visit(expr)


@lru_cache(maxsize=256)
def operations(expr: Expr) -> int:
    """Roughly how many arithmetic instructions one evaluation takes."""
    return sum(_COSTS.get(node.function, 1) for node in nodes(expr) if isinstance(node, Apply))


def nodes(expr: Expr) -> list[Expr]:
    """Each distinct subexpression once, after its arguments."""
    seen: dict[Expr, None] = {}

    def visit(node: Expr) -> None:
        if node not in seen:
            for argument in node.arguments if isinstance(node, Apply) else ():
                visit(argument)
            seen[node] = None

    visit(expr)
    return list(seen)


_COSTS = {"erf": 24}
