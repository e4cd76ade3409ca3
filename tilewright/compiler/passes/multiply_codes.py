"""Turn a contraction of two dequantised tensors into a contraction of their codes.

A scale that is the same for all the terms of a sum can be applied to the sum. The nest that does so, and takes out the
zero points, later becomes the epilogue.
"""

from tilewright.frontends.ops.integer_products import BYTES, Codes, Results, centred_sums
from tilewright.ir.contracting import Contracting
from tilewright.ir.dtypes import F32, INT32
from tilewright.ir.expr import cast
from tilewright.ir.formula import Formula
from tilewright.ir.graph import Graph, Node

from .fuse_epilogues import is_open
from .quantised import Dequantised

_MAX_TERMS = int(INT32.limits[1]) // 255**2
"""A longer sum could overflow, which the sum of floats that it stands for does not."""


def multiply_codes(graph: Graph) -> Graph:
    return graph.rewrite(lambda node, _: _multiply(node))


def _multiply(node: Node) -> Node | None:
    workload = node.workload
    if not isinstance(workload, Contracting) or not is_open(node) or len(node.inputs) != 2:
        return None
    data, weights = map(Dequantised.of, node.inputs)
    if not (data and weights and data.codes.dtype in BYTES and weights.codes.dtype in BYTES):
        return None
    contraction = workload.contraction()
    data_scale, data_zero = data.parameters_at(contraction.a)
    weight_scale, weight_zero = weights.parameters_at(contraction.b)
    varying = data_scale.axes | data_zero.axes | weight_scale.axes | weight_zero.axes
    if not varying.isdisjoint(contraction.k) or contraction.extent("k") > _MAX_TERMS:
        return None
    sums = centred_sums(workload.bare, Codes(data.codes, data_zero), Codes(weights.codes, weight_zero))
    if not sums:
        return None
    results, scale = Results(contraction), data_scale * weight_scale
    if scale.axes.isdisjoint(contraction.m) or scale.axes.isdisjoint(contraction.n):
        values = cast(sums, F32) * results.stored(scale)
    else:
        values = cast(sums, F32) * results.stored(data_scale) * results.stored(weight_scale)
    return Formula(results.axes, values).node()
