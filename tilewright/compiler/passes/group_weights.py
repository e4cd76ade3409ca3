"""Keep the weights of a product narrow, if only they are quantised: by tensor, by column or by blocks along k."""

from collections.abc import Sequence

import numpy as np

from tilewright.frontends.ops.grouped import coded_weights, grouped_matmul
from tilewright.frontends.ops.movement import transpose
from tilewright.ir.dtypes import F32, Array
from tilewright.ir.expr import Expr, loads
from tilewright.ir.formula import Formula, fresh, node_of
from tilewright.ir.graph import Graph, Node, Tensor
from tilewright.ir.indexing import guards, offset, substitute
from tilewright.ir.interpreter import constant_value
from tilewright.ir.matmul import Matmul
from tilewright.ir.sizes import is_fixed
from tilewright.ir.weight_format import CODE_BITS, GROUP_STEP

from .fuse_epilogues import is_open
from .quantised import Dequantised, known_values

_GROUPS = (1024, 512, *range(256, 0, -GROUP_STEP))
"""The sizes of group that are looked for. Scales that change at other places leave the weights in floats."""


def group_weights(graph: Graph) -> Graph:
    return graph.rewrite(lambda node, _: _grouped(node))


def _grouped(node: Node) -> Node | None:
    matmul = node.workload
    if not isinstance(matmul, Matmul) or not is_open(node) or matmul.batch != 1 or node.dtype != F32:
        return None
    weights = Dequantised.of(node.inputs[1])
    if not weights or weights.codes.dtype.size != 1 or not is_fixed(matmul.n, matmul.k):
        return None
    contraction = matmul.contraction()
    found = _by_group(weights.parameters_at(contraction.b), *contraction.n, *contraction.k)
    if not found or (codes := constant_value(weights.codes)) is None:
        return None
    group, scales, zeros = found
    with np.errstate(over="ignore"):
        if np.array_equal(halves := scales.astype(weights.dtype.numpy), scales):
            scales = halves  # The file has them in the type of the weights.
    codes = codes.reshape(contraction.b.operand.shape)
    narrow = coded_weights(codes if matmul.tb else codes.T, scales, zeros, _bits_of(codes), group)
    data = Tensor(node.inputs[0], contraction.a.operand.shape)
    return grouped_matmul(transpose(data) if matmul.ta else data, narrow).node


def _by_group(parameters: Sequence[Expr], n: Expr, k: Expr) -> tuple[int, Array, Array] | None:
    """The size of the groups that share a scale and a zero point, and those two for each column and group."""
    parameters = list(map(_without_copies, parameters))
    for size in _GROUPS if any(k in each.axes for each in parameters) else (0,):
        group, place = fresh(-(-k.extent // size) if size else 1), fresh(min(size or k.extent, k.extent))
        moved = [substitute(each, {k: group * size + place}) for each in parameters]
        if all(place not in each.axes for each in moved):
            scales, zeros = (known_values(each, (n, group)) for each in moved)
            if scales is None or zeros is None:
                return None
            shape = (n.extent, group.extent)
            return size, np.broadcast_to(scales, shape), np.broadcast_to(zeros, shape)
    return None


def _without_copies(value: Expr) -> Expr:
    """Where the last block is short, a nest repeats each scale. Looking through it shows which weights share one."""
    nests = {each: Formula.of(node_of(each)) for each in loads(value) if not guards(each)}
    copies = {each: nest.at(offset(each).expr) for each, nest in nests.items() if nest and nest.value.op == "load"}
    return substitute(value, copies)


def _bits_of(codes: Array) -> int:
    """The fewest bits that hold every code. Front ends give each code a byte, however narrow the file has them."""
    largest = max(int(codes.max()), ~int(codes.min()))
    return next(bits for bits in CODE_BITS if largest.bit_length() + (codes.dtype.kind == "i") <= bits)
