"""Indices that follow from sizes alone, such as the positions of tokens.

At a fixed shape they fold to constants. Where sizes vary they are recognised here, so that a gather by them is a
strided read which needs neither an array of indices nor a check of each.
"""

import itertools

import numpy as np

from tilewright.ir.dtypes import INT64
from tilewright.ir.expr import Expr, constant, loads
from tilewright.ir.formula import Formula, fresh, node_of, position_of
from tilewright.ir.graph import Node, Tensor, ancestry
from tilewright.ir.indexing import affine, guards, offset, substitute
from tilewright.ir.sizes import at_most, is_fixed

_MAX_STEPS = 24


def evenly_spaced(indices: Tensor) -> Formula | None:
    """The indices as an affine function of their own places, if they are one and are never negative."""
    if is_fixed(indices.node.size) or len(list(itertools.islice(ancestry([indices.node]), _MAX_STEPS))) == _MAX_STEPS:
        return None
    axes = tuple(map(fresh, indices.shape))
    value = _element(indices.node, position_of(axes).expr)
    if value is None or not (form := affine(value)).is_plain or not at_most(0, form.bounds[0]):
        return None
    return Formula(axes, form.expr)


def _element(node: Node, position: Expr) -> Expr | None:
    """The element at a flat position, in an expression that loads nothing."""
    if node.dtype != INT64:
        return None
    if node.value is not None:
        steps = np.unique(np.diff(node.value)).tolist() or [0]
        is_even = len(steps) == 1 and abs(node.value).max(initial=0) < 2**31
        return constant(int(node.value[0]), INT64) + position * steps[0] if is_even else None
    if not (formula := Formula.of(node)) or formula.value.reduces:
        return None
    value = formula.at(position)
    while element := next(iter(loads(value)), None):
        inner = None if guards(element) else _element(node_of(element), offset(element).expr)
        if inner is None:
            return None
        value = substitute(value, {element: inner})
    return value
