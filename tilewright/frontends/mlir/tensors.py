"""The operations that only move elements, of the dialects `tensor` and `linalg`."""

import itertools
import math
from collections.abc import Sequence

from tilewright.ir.assumptions import is_at_most
from tilewright.ir.dtypes import INT64
from tilewright.ir.errors import GraphError
from tilewright.ir.expr import Expr, apply, cast, constant
from tilewright.ir.formula import at, fresh, loops
from tilewright.ir.graph import Check, Tensor
from tilewright.ir.indexing import is_number
from tilewright.ir.size_values import sizes_in, tensor_of_sizes

from ..ops import movement as ops
from ..ops.elementwise import anywhere, each, full, scalar, uniform_value
from ..ops.views import Lens
from ..ops.windows import window, with_window
from .scalars import run_region
from .step import Padding, Step, translates
from .values import OPEN, integers, line_of, sizes_of


@translates("tensor.empty", "bufferization.alloc_tensor")
def _empty(step: Step) -> Tensor:
    # The operands of `alloc_tensor` are its open sizes, then a tensor to copy, then a hint.
    size_count, has_copy, _ = step.integers("operandSegmentSizes", [0, 0, 0])
    if has_copy:
        return step[size_count]
    return zeros(step)


def zeros(step: Step) -> Tensor:
    """An array of the result's type, whose open sizes are the operands."""
    open_sizes = map(step.value, range(len(step.op.operands)))
    shape = [next(open_sizes) if size == OPEN else size for size in sizes_of(step.op.results[0].type)]
    return full(shape, 0, step.dtype)


@translates("tensor.splat")
def _splat(step: Step) -> Tensor:
    return ops.broadcast_to(step[0], step.shape)


@translates("tensor.from_elements")
def _from_elements(step: Step) -> Tensor:
    return ops.reshape(ops.concatenate([ops.reshape(x, [1]) for x in step.all], 0), step.shape)


@translates("tensor.cast")
def _cast(step: Step) -> Tensor:
    return step[0]


@translates("tensor.dim", "memref.dim")
def _dim(step: Step) -> Tensor:
    return tensor_of_sizes([step[0].shape[step.value(1)]], ())


@translates("tensor.reshape", "stablehlo.reshape")
def _reshape(step: Step) -> Tensor:
    return ops.reshape(step[0], step.shape)


@translates("tensor.expand_shape", "tensor.collapse_shape")
def _regrouped(step: Step) -> Tensor:
    return ops.reshape(step[0], regrouped_shape(step))


def regrouped_shape(step: Step) -> list[int]:
    if step.op.name.endswith("expand_shape"):
        return step.mixed(1, "static_output_shape")[0]
    groups = map(integers, step.op.attributes["reassociation"])
    return [math.prod(step[0].shape[axis] for axis in group) for group in groups]


@translates("tensor.concat")
def _concat(step: Step) -> Tensor:
    return ops.concatenate(step.all, step.integer("dim"))


@translates("tensor.extract", "memref.load")
def _extract(step: Step) -> Tensor:
    return loops((), lambda: at(step[0], *map(at, step.all[1:])))


@translates("cf.assert")
def _assert(step: Step) -> Sequence[Tensor]:
    failed = each(lambda holds: apply("not", holds), step[0])
    step.checks.append(Check(failed.node, f"{line_of(step.op.location)}: {step.op.attributes['msg'].value}"))
    return ()


def slice_lens(step: Step, first: int, whole: Tensor, rank: int | None = None) -> Lens:
    """The slice that an operation names by its offsets, sizes and strides, which are operands from `first` on.

    With a lower `rank`, it leaves out axes of one element.
    """
    offsets, *others = step.mixed_tensors(first, "static_offsets", "static_sizes", "static_strides")
    what = f"a slice on {line_of(step.op.location)}"
    sizes, strides = ([step.around.measure(x, f"a size of {what}") for x in each] for each in others)
    starts, steps = list(map(_offset, offsets)), list(map(int, strides))
    for start, size, stride, limit in zip(starts, sizes, steps, whole.shape, strict=True):
        if is_number(start):
            ends = (0, start.detail, start.detail + (size - 1) * stride, limit - 1)
            if size and not all(itertools.starmap(is_at_most, itertools.pairwise(ends))):
                raise GraphError(f"the slice does not lie within {whole}")
        elif size:
            is_outside = (start < 0) | (start + (size - 1) * stride >= limit)
            step.checks.append(Check(anywhere(is_outside, ()).node, f"{what} does not lie within its array"))
    shape = list(sizes)
    if rank is not None and rank < len(sizes):
        stated = sizes_of(step.op.results[0].type)
        varying = iter(size for size, static in zip(sizes, step.integers("static_sizes"), strict=True) if static < 0)
        shape = [next(varying) if size == OPEN else size for size in stated]
    return Lens(
        lambda x: ops.reshape(window(x, starts, sizes, steps), shape),
        lambda x, part: with_window(x, starts, ops.reshape(part, sizes), steps),
    )


def _offset(x: Tensor) -> Expr:
    return constant(known[0], INT64) if (known := sizes_in(x.node)) else at(x)


@translates("tensor.extract_slice")
def _extract_slice(step: Step) -> Tensor:
    return slice_lens(step, 1, step[0], len(sizes_of(step.op.results[0].type))).take(step[0])


@translates("tensor.insert_slice")
def _insert_slice(step: Step) -> Tensor:
    return slice_lens(step, 2, step[1]).put(step[1], step[0])


@translates("tensor.insert")
def _insert(step: Step) -> Tensor:
    return with_element(step)


def with_element(step: Step) -> Tensor:
    """The second operand, with the first at the place that the others give."""
    value, whole, *indices = step.all
    return with_window(whole, list(map(_offset, indices)), Tensor(value.node, (1,) * whole.rank), [1] * whole.rank)


@translates("tensor.generate")
def _generate(step: Step) -> Tensor:
    return loops(step.shape, lambda *i: cast(run_region(step, i, i)[0], step.dtype))


@translates("tensor.pad")
def _pad(step: Step) -> Tensor:
    (value,) = run_region(step, [fresh(2) for _ in step[0].shape])
    if value.axes:
        raise GraphError("padding that depends on the position is not supported")
    before, after = step.mixed(1, "static_low", "static_high")
    return padded(step, step[0], before, after, loops((), lambda: cast(value, step.dtype)))


def padded(step: Step, x: Tensor, before: Sequence[int], after: Sequence[int], fill: Tensor) -> Tensor:
    result = ops.pad(x, before, after, "constant", fill)
    if uniform_value(fill) == 0 and min(*before, *after, 0) == 0 and result != x:
        step.zero_padded[result] = Padding(x, before, after)
    return result


def _tiling(step: Step, rank: int, packed: Tensor) -> tuple[list[int], list[int]]:
    """Packing cuts each dimension in two. This gives the sizes of all the parts, and their order once packed."""
    tiled, outer = step.integers("inner_dims_pos"), step.integers("outer_dims_perm") or range(rank)
    order = [*(2 * axis for axis in outer), *(2 * axis + 1 for axis in tiled)]
    sizes = dict(zip(order, packed.shape, strict=True))
    return [sizes.get(part, 1) for part in range(2 * rank)], order + [x for x in range(2 * rank) if x not in order]


@translates("linalg.pack")
def _pack(step: Step) -> Tensor:
    x, (sizes, order) = step[0], _tiling(step, step[0].rank, step[1])
    after = [count * tile - size for count, tile, size in zip(sizes[::2], sizes[1::2], x.shape, strict=True)]
    has_fill = step.integers("operandSegmentSizes")[2]
    whole = ops.pad(x, [0] * x.rank, after, "constant", step[2] if has_fill else scalar(0, x.dtype))
    return ops.reshape(ops.transpose(ops.reshape(whole, sizes), order), step[1].shape)


@translates("linalg.unpack")
def _unpack(step: Step) -> Tensor:
    sizes, order = _tiling(step, step[1].rank, step[0])
    parts = ops.transpose(ops.reshape(step[0], [sizes[x] for x in order]), list(map(order.index, range(len(order)))))
    whole = ops.reshape(parts, [count * tile for count, tile in zip(sizes[::2], sizes[1::2], strict=True)])
    return ops.take_ranges(whole, dict(enumerate(map(range, step[1].shape))))
