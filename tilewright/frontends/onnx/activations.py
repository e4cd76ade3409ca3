"""The activations that an attribute names, in a recurrent layer or in one of ONNX Runtime's fused products."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

from tilewright.ir.errors import GraphError, quote
from tilewright.ir.expr import Expr, apply, where

from ..ops.elementwise import clamp, sigmoid, softplus
from .node import OnnxNode

_ACTIVATIONS: Mapping[str, tuple[Callable[..., Expr], tuple[float, ...]]] = {
    "relu": (partial(apply, "relu"), ()),
    "tanh": (partial(apply, "tanh"), ()),
    "sigmoid": (sigmoid, ()),
    "softplus": (softplus, ()),
    "softsign": (lambda x: x / (apply("abs", x) + 1), ()),
    "hardswish": (lambda x: x * clamp(x * (1 / 6) + 0.5, 0, 1), ()),
    "leakyrelu": (lambda x, alpha: where(x < 0, x * alpha, x), (0.01,)),
    "thresholdedrelu": (lambda x, alpha: where(x > alpha, x, 0), (1.0,)),
    "elu": (lambda x, alpha: where(x < 0, apply("expm1", x) * alpha, x), (1.0,)),
    "selu": (
        lambda x, alpha, gamma: where(x <= 0, apply("expm1", x) * alpha, x) * gamma,
        (1.6732632423543772, 1.0507009873554805),
    ),
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "scaledtanh": (lambda x, alpha, beta: apply("tanh", x * beta) * alpha, (1.0, 1.0)),
    "parametricsoftplus": (lambda x, alpha, beta: softplus(x * beta) * alpha, (1.0, 1.0)),
    "hardsigmoid": (lambda x, alpha, beta: clamp(x * alpha + beta, 0, 1), (0.2, 0.5)),
    "clip": (clamp, (-float("inf"), float("inf"))),
}
"""Each with the defaults of its parameters."""


def activation(name: str, *supplies: Iterator[float | None]) -> Callable[[Expr], Expr]:
    """It takes each parameter that it has from the next of `supplies`. Where that gives none, it has its default."""
    if name.lower() not in _ACTIVATIONS:
        raise GraphError(f"the activation {quote(name)} is not supported")
    function, defaults = _ACTIVATIONS[name.lower()]
    given = (next(supply, None) for supply, _ in zip(supplies, defaults, strict=False))
    parameters = [default if value is None else value for value, default in zip(given, defaults, strict=True)]
    return lambda x: function(x, *parameters)


def own_activation(node: OnnxNode, name: str, prefix: str = "") -> Callable[[Expr], Expr]:
    """An activation whose parameters are attributes of a node."""
    second = "gamma" if name == "Selu" else "beta"
    return activation(name, *(iter([node.get(prefix + each, None)]) for each in ("alpha", second)))
