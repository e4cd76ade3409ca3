"""ATen's operators that make arrays, or only move their elements."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilewright.ir.dtypes import F64, INT64
from tilewright.ir.errors import UnsupportedError
from tilewright.ir.expr import Expr, cast
from tilewright.ir.formula import at, loops
from tilewright.ir.graph import Tensor
from tilewright.ir.sizes import Size, is_fixed

from ..ops import movement as ops
from ..ops.caches import write_rows
from ..ops.elementwise import axis_of, broadcast_at, broadcast_shape, each, full, scalar
from ..ops.slices import Run, sliced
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
    numbers = [x for x in arguments if type(x) in (int, float, Size)]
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
    kept = [convert(part, op.dtype) for part in parts if part.node.size]
    return ops.concatenate(kept, axis) if kept else full(op.shape, 0, op.dtype)


def _ranges(x: Tensor, axis: int, *bounds: int | None) -> dict[int, Run]:
    return {axis_of(axis, x.rank): sliced(x.shape[axis], *bounds)}


def _counted(x: Tensor, axis: int, count: int, *bounds: int | None) -> dict[int, Run]:
    """Tracing has already worked out how many elements a slice has, and may have made that simpler by a guard."""
    return {place: replace(run, count=count) for place, run in _ranges(x, axis, *bounds).items()}


@translates("slice")
def _slice(op: Operation, x: Tensor, axis: int, *bounds: int | None) -> Tensor:
    return ops.take_ranges(x, _counted(x, axis, op.shape[axis], *bounds))


@translates("select")
def _select(op: Operation, x: Tensor, axis: int, index: int) -> Tensor:
    return ops.reshape(ops.take_ranges(x, _counted(x, axis, 1, index)), op.shape)


@translates("slice_scatter")
def _slice_scatter(_: Operation, x: Tensor, part: Tensor, axis: int, *bounds: int | None) -> Tensor:
    ranges = _counted(x, axis, part.shape[axis], *bounds)
    ((axis, run),) = ranges.items()
    if is_fixed(run.start):
        return ops.with_ranges(x, ranges, convert(part, x.dtype))
    # A place that moves from call to call is that of a cache.
    return write_rows(x, axis, loops([run.count], lambda i: i * run.step + run.start), convert(part, x.dtype))


@translates("select_scatter")
def _select_scatter(op: Operation, x: Tensor, part: Tensor, axis: int, index: int) -> Tensor | Sequence[Tensor]:
    return _slice_scatter(op, x, ops.insert_axes(part, [axis_of(axis, x.rank)]), axis, index)


@translates("index_copy")
def _index_copy(op: Operation, x: Tensor, axis: int, indices: Tensor, rows: Tensor) -> Tensor:
    if not x.rank:
        raise UnsupportedError("the tensor has no axes")
    op.checks.append(ops.index_check(indices, x.shape[axis], "index_copy", wraps=False))
    return write_rows(x, axis, indices, rows)


@translates("index_put")
def _index_put(op: Operation, x: Tensor, indices: Sequence[Tensor | None], rows: Tensor, accumulates: bool) -> Tensor:
    (axis, index), *others = ((axis, index) for axis, index in enumerate(indices) if index)
    if others or accumulates or index.dtype.kind != "int":
        raise UnsupportedError("only an assignment to whole numbers along one axis is compiled")
    size = x.shape[axis]
    op.checks.append(ops.index_check(index, size, "a subscript"))
    shape = (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :])
    rows = ops.broadcast_to(ops.reshape(rows, rows.shape[-len(shape) :] if shape else ()), shape)
    return write_rows(x, axis, each(lambda i: ops.wrapped(i, size), index, dtype=INT64), convert(rows, x.dtype))


@translates("split_with_sizes")
def _split(_: Operation, x: Tensor, sizes: Sequence[int], axis: int) -> Sequence[Tensor]:
    runs = map(Run, itertools.accumulate([0, *sizes]), sizes)
    return [ops.take_ranges(x, {axis_of(axis, x.rank): run}) for run in runs]


@translates("unfold")
def _windows(op: Operation, x: Tensor, axis: int, size: int, step: int) -> Tensor:
    if not x.rank:
        return ops.broadcast_to(x, op.shape)
    axis = axis_of(axis, x.rank)
    return loops(op.shape, lambda *i: at(x, *i[:axis], i[axis] * step + i[-1], *i[axis + 1 : -1]))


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
