"""Elementwise expressions, such as the epilogue of a contraction."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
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
