"""ONNX's operators that write by index, pick by a mask, or sort."""

import math
from collections.abc import Sequence

from tilewright.ir.assumptions import is_at_most
from tilewright.ir.dtypes import INT64
from tilewright.ir.errors import GraphError, quote
from tilewright.ir.expr import Expr, apply, where
from tilewright.ir.formula import at, loops
from tilewright.ir.graph import Tensor

from ..ops.elementwise import axis_of, convert, each, element_check, full, is_same_shape
from ..ops.movement import concatenate, gather, index_check, insert_axes, reshape, take_one, wrapped
from ..ops.scatters import put, scatter_elements, scatter_rows
from ..ops.selections import true_places
from ..ops.sorting import sort
from .node import OnnxNode, translates

_COMBINATIONS = {"none": None, "add": "sum", "mul": "prod", "max": "max", "min": "min"}


def _combination(node: OnnxNode) -> str | None:
    if (name := node.get("reduction", "none")) not in _COMBINATIONS:
        raise GraphError(f"its reduction must be one of {', '.join(_COMBINATIONS)}, not {quote(name)}")
    return _COMBINATIONS[name]


@translates("ScatterElements", "Scatter")
def _scatter_elements(node: OnnxNode) -> Tensor:
    x, indices, updates = node[0], node[1], node[2]
    axis = axis_of(node.get("axis", 0), x.rank)
    if not is_same_shape(indices.shape, updates.shape):
        raise GraphError(f"its indices have the shape {indices.shape}, and its updates {updates.shape}")
    result = scatter_elements(x, indices, updates, axis, _combination(node))
    node.checks.append(index_check(indices, x.shape[axis], node.label))
    return result


@translates("ScatterND")
def _scatter_nd(node: OnnxNode) -> Tensor:
    x, indices, updates = node[0], node[1], node[2]
    *outer, depth = indices.shape
    if depth > x.rank or not is_same_shape(updates.shape, (*outer, *x.shape[depth:])):
        raise GraphError(f"indices of shape {indices.shape} do not fit the array {x} and the updates {updates}")
    if not depth:  # Each update is of the whole array.
        whole = put(reshape(x, (1, *x.shape)), {0: full(outer, 0, INT64)}, updates, _combination(node))
        return reshape(whole, x.shape)
    columns = {axis: reshape(take_one(indices, len(outer), axis), outer) for axis in range(depth)}
    node.checks.extend(index_check(column, x.shape[axis], node.label) for axis, column in columns.items())
    return put(x, columns, updates, _combination(node))


@translates("TensorScatter")
def _tensor_scatter(node: OnnxNode) -> Tensor:
    cache, update, mode = node[0], node[1], node.get("mode", "linear")
    axis = axis_of(node.get("axis", -2), cache.rank)
    (batch, *heads), rows, depth = cache.shape[: axis or 1], cache.shape[axis], cache.shape[axis + 1 :]
    count, starts = update.shape[axis], node.optional(2) or full([batch], 0, INT64)
    fits = is_same_shape(update.shape, (batch, *heads, count, *depth)) and is_same_shape(starts.shape, [batch])
    if not (axis and fits and is_at_most(count, rows)):
        raise GraphError(f"the update {update} and the indices {starts} do not fit the cache {cache} along axis {axis}")
    if mode not in ("linear", "circular"):
        raise GraphError(f"its mode must be linear or circular, not {quote(mode)}")
    is_circular = mode == "circular"
    message = f"{node.label} would write outside its cache"
    node.checks.append(element_check(starts, lambda v: v < 0 if is_circular else (v < 0) | (v > rows - count), message))
    places = loops((batch, count), lambda b, r: (at(starts, b) + r) % rows if is_circular else at(starts, b) + r)
    whole = Tensor(cache.node, (batch, math.prod(heads), rows, math.prod(depth)))
    return Tensor(scatter_rows(whole, places, update).node, cache.shape)


@translates("TopK")
def _top_k(node: OnnxNode) -> Sequence[Tensor]:
    """The results are sorted even where the node allows any order."""
    (count,) = node.lengths(1)
    return sort(node[0], node.get("axis", -1), descending=bool(node.get("largest", 1)), count=count)


def _true_places(node: OnnxNode, mask: Tensor) -> Tensor:
    return true_places(mask, lambda count, bound: node.measure(count, "the count", bound))


@translates("NonZero")
def _non_zero(node: OnnxNode) -> Tensor:
    """As in ONNX Runtime, a scalar counts as an array of one element."""
    shape, places = node[0].shape or (1,), insert_axes(_true_places(node, node[0]), [0])

    def along(axis: int) -> Tensor:
        return each(lambda place: place // math.prod(shape[axis + 1 :]) % shape[axis], places)

    return concatenate(list(map(along, range(len(shape)))), 0)


@translates("Compress")
def _compress(node: OnnxNode) -> Tensor:
    axis = node.get("axis", None)
    x = reshape(node[0], [-1]) if axis is None else node[0]
    places = _true_places(node, node[1])
    node.checks.append(index_check(places, x.shape[axis or 0], node.label))
    return gather(x, places, axis or 0)


@translates("OneHot")
def _one_hot(node: OnnxNode) -> Tensor:
    indices, values, (depth,) = convert(node[0], INT64), reshape(node[2], [2]), node.lengths(1)
    axis = axis_of(node.get("axis", -1), indices.rank + 1)

    def element(*i: Expr) -> Expr:
        is_hot = apply("eq", wrapped(at(indices, *i[:axis], *i[axis + 1 :]), depth), i[axis])
        return where(is_hot, at(values, 1), at(values, 0))

    return loops((*indices.shape[:axis], depth, *indices.shape[axis:]), element)


@translates("ReverseSequence")
def _reverse_sequence(node: OnnxNode) -> Tensor:
    x, lengths, time, batch = node[0], node[1], node.get("time_axis", 0), node.get("batch_axis", 1)
    if {time, batch} != {0, 1} or not is_same_shape(lengths.shape, [x.shape[batch]]):
        raise GraphError(f"the lengths {lengths} do not fit {x} with time along axis {time}")
    message = f"a length that {node.label} is given lies outside its sequence"
    node.checks.append(element_check(lengths, lambda n: (n < 0) | (n > x.shape[time]), message))

    def element(*i: Expr) -> Expr:
        length = at(lengths, i[batch])
        return at(x, *i[:time], where(i[time] < length, length - 1 - i[time], i[time]), *i[time + 1 :])

    return loops(x.shape, element)
