"""Fold constant scales and shifts of a contraction's results, as a batch norm has, into its weights and one bias."""

from collections import Counter
from dataclasses import replace

import numpy as np

from tilewright.ir.contracting import Contracting
from tilewright.ir.dtypes import Array
from tilewright.ir.epilogue import SUM, extra
from tilewright.ir.expr import Expr, nodes, symbol
from tilewright.ir.graph import Graph, Node
from tilewright.ir.indexing import substitute
from tilewright.ir.operand import Role

from .fold_constants import derived
from .fuse_epilogues import finished


def fold_scales(graph: Graph) -> Graph:
    return graph.rewrite(lambda node, _: _fold(node))


def _fold(node: Node) -> Node | None:
    workload = node.workload
    if not isinstance(workload, Contracting) or not workload.formula or workload.dtype.kind != "float":
        return None
    weights, named, order = node.inputs[1].value, node.named, nodes(workload.formula)
    if not (columns := workload.weight_columns):
        return None
    uses = Counter(argument for each in order for argument in each.arguments)

    def per_column(term: Expr) -> Array | None:
        if term.op == "constant":
            return np.array(term.detail)
        return named[term.name].value if term.op == "load" and term.operand.role is Role.BIAS else None

    start = last = symbol(SUM, node.dtype)
    scale, shift = np.ones(columns.count), np.zeros(columns.count)
    while weights is not None and uses[last] == 1:
        step = next(each for each in order if last in each.arguments)
        value = per_column(step.arguments[1]) if step.op in ("add", "sub", "mul", "div") else None
        if value is None or step.arguments[0] is not last or not np.isfinite(value).all():
            break
        # One number costs an epilogue nearly nothing, and would round the weights unless it is a power of two.
        if step.op in ("mul", "div") and not value.ndim and abs(np.frexp(value)[0]) != 0.5:
            break
        if step.op in ("add", "sub"):
            shift = shift + value if step.op == "add" else shift - value
        elif step.op == "mul" or np.all(value):
            scale, shift = (each * value if step.op == "mul" else each / value for each in (scale, shift))
        else:
            break
        last = step
    if weights is None or last is start:
        return None
    if (scale != 1).any():
        shaped = weights.reshape(-1, columns.count, columns.stride)
        factors = scale[:, None].astype(weights.dtype)
        scaled = derived(node.inputs[1], (shaped.shape, factors.shape, factors.tobytes()), lambda: shaped * factors)
        node = replace(node, inputs=(node.inputs[0], scaled, *node.inputs[2:]))
    new_bias = extra(Role.BIAS, node.dtype, number=0)  # No other has this number, and `finished` numbers them afresh.
    shifted = start + new_bias if shift.any() else start
    extras = named | {new_bias.name: Node.constant(shift.astype(weights.dtype))}
    return finished(node, substitute(workload.formula, {last: shifted}), extras)
