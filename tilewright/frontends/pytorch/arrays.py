"""ATen's operators that make arrays, or only move their elements."""

import itertools
from collections.abc import Sequence
from typing import Any

from tilewright.ir.dtypes import F64, INT64
from tilewright.ir.errors import UnsupportedError
from tilewright.ir.expr import Expr, cast
from tilewright.ir.formula import at, loops
from tilewright.ir.graph import Tensor

from ..ops import movement as ops
from ..ops.elementwise import axis_of, broadcast_at, broadcast_shape, full, scalar
from .operation import TAKE_RUN_TIME_FLOATS, Operation, as_operand, convert, translates


@translates("view", "_unsafe_view", "squeeze", "unsqueeze", "alias", "detach", "clone", "_to_copy", "lift_fresh_copy")
def _same_elements(op: Operation, x: Tensor, *_: object) -> Tensor:
    if op.node.target._overloadname == "dtype":
        raise UnsupportedError("it reads bits as another type")
    return ops.reshape(x, op.shape)


@translates("expand")
def _expand(op: Operation, x: Tensor, *_: object) -> Tensor:
    return ops.broadcast_to(x, op.shape)


@translates("copy")
def _copy(op: Operation, _: Tensor, source: Tensor, __: bool) -> Tensor:
    return ops.broadcast_to(source, op.shape)


@translates("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "zeros", "zeros_like", "new_zeros")
def _zeros(op: Operation, *_: object) -> Tensor:
    return full(op.shape, 0, op.dtype)


@translates("full", "full_like", "fill")
def _full(op: Operation, _: object, value: Any, *__: object) -> Tensor:
    return ops.broadcast_to(value, op.shape) if isinstance(value, Tensor) else full(op.shape, value, op.dtype)


@translates("scalar_tensor")
def _scalar(op: Operation, value: Tensor | float, *_: object) -> Tensor:
    return as_operand(value, op.dtype)


TAKE_RUN_TIME_FLOATS.update(("full", "full_like", "fill", "scalar_tensor"))


@translates("arange")
def _range(op: Operation, *arguments: Any) -> Tensor:
    numbers = [each for each in arguments if type(each) in (int, float)]
    start, _, step = (0, *numbers, 1) if len(numbers) == 1 else (*numbers, 1)[:3]
    return loops(op.shape, lambda i: cast(i, F64 if op.dtype.is_real else INT64) * step + start)


@translates("permute")
def _permute(_: Operation, x: Tensor, order: Sequence[int]) -> Tensor:
    return ops.transpose(x, order)


@translates("flip")
def _flip(_: Operation, x: Tensor, axes: Sequence[int]) -> Tensor:
    return ops.flip(x, axes)


@translates("repeat")
def _repeat(_: Operation, x: Tensor, repeats: Sequence[int]) -> Tensor:
    return ops.tile(ops.insert_axes(x, range(len(repeats) - x.rank)), repeats)


@translates("cat")
def _concatenate(op: Operation, parts: Sequence[Tensor], axis: int) -> Tensor:
    kept = [convert(each, op.dtype) for each in parts if each.node.size]
    return ops.concatenate(kept, axis) if kept else full(op.shape, 0, op.dtype)


def _ranges(x: Tensor, axis: int, *bounds: int | None) -> dict[int, range]:
    return {axis_of(axis, x.rank): range(x.shape[axis])[slice(*bounds)]}


@translates("slice")
def _slice(_: Operation, x: Tensor, axis: int, *bounds: int | None) -> Tensor:
    return ops.take_ranges(x, _ranges(x, axis, *bounds))


@translates("select")
def _select(op: Operation, x: Tensor, axis: int, index: int) -> Tensor:
    return ops.reshape(ops.take_ranges(x, _ranges(x, axis, index, index + 1 or None)), op.shape)


@translates("slice_scatter")
def _slice_scatter(_: Operation, x: Tensor, part: Tensor, axis: int, *bounds: int | None) -> Tensor:
    return ops.with_ranges(x, _ranges(x, axis, *bounds), convert(part, x.dtype))


@translates("select_scatter")
def _select_scatter(_: Operation, x: Tensor, part: Tensor, axis: int, index: int) -> Tensor:
    return ops.with_ranges(x, _ranges(x, axis, index, index + 1 or None), convert(part, x.dtype))


@translates("split_with_sizes")
def _split(_: Operation, x: Tensor, sizes: Sequence[int], axis: int) -> Sequence[Tensor]:
    return [
        ops.take_ranges(x, _ranges(x, axis, *ends)) for ends in itertools.pairwise(itertools.accumulate([0, *sizes]))
    ]


@translates("tril", "triu")
def _triangle(op: Operation, x: Tensor, diagonal: int) -> Tensor:
    return ops.triangle(x, diagonal, upper=op.name == "triu")


@translates("constant_pad_nd", *(f"{mode}_pad{n}d" for mode in ("reflection", "replication") for n in (1, 2, 3)))
def _pad(op: Operation, x: Tensor, widths: Sequence[int], value: float = 0) -> Tensor:
    """The widths come in pairs, from the last axis back."""
    mode = {"reflection": "reflect", "replication": "edge", "constant": "constant"}[op.name.partition("_")[0]]
    if mode != "constant" and min(widths) < 0:
        raise UnsupportedError("it also crops")
    before, after = ([*widths[side::2], *[0] * x.rank][: x.rank][::-1] for side in (0, 1))
    return ops.pad(x, before, after, mode, scalar(value, x.dtype))


@translates("embedding")
def _embedding(op: Operation, table: Tensor, indices: Tensor, *_: object) -> Tensor:
    op.checks.append(ops.index_check(indices, table.shape[0], "an embedding", wraps=False))
    return ops.gather(table, indices, 0)


@translates("index_select")
def _index_select(op: Operation, x: Tensor, axis: int, indices: Tensor) -> Tensor:
    op.checks.append(ops.index_check(indices, x.shape[axis], "index_select", wraps=False))
    return ops.gather(x, ops.reshape(indices, [-1]), axis)


@translates("gather")
def _gather(op: Operation, x: Tensor, axis: int, indices: Tensor, _: bool) -> Tensor:
    op.checks.append(ops.index_check(indices, x.shape[axis], "gather", wraps=False))
    return ops.gather_elements(x, indices, axis)


@translates("index", "_unsafe_index")
def _index(op: Operation, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    """The axes of the indices replace the indexed axes if those are neighbours. Otherwise they come first."""
    given = {axis: index for axis, index in enumerate(indices) if index}
    op.checks.extend(ops.index_check(index, x.shape[axis], "a subscript") for axis, index in given.items())
    rank = len(broadcast_shape(*(index.shape for index in given.values())))
    first = min(given) if max(given) - min(given) < len(given) else 0

    def element(*i: Expr) -> Expr:
        own, rest = i[first : first + rank], iter([*i[:first], *i[first + rank :]])
        picks = {axis: ops.wrapped(broadcast_at(index, own), x.shape[axis]) for axis, index in given.items()}
        return at(x, *(picks.get(axis) or next(rest) for axis in range(x.rank)))

    return loops(op.shape, element)
