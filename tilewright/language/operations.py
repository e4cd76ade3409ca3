"""The language's operations on the grid, on memory, and on whole blocks."""

import builtins
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilewright.ir import indexing
from tilewright.ir.blocks import Dot, Write
from tilewright.ir.dtypes import BOOL, F32, INT32, INT64, DType
from tilewright.ir.errors import KernelError
from tilewright.ir.expr import Expr, axis, cast, constant, reduce, widened
from tilewright.ir.indexing import affine, guards, offset, substitute

from .blocks import Block, Pointers, as_block, checked_dtype, common_shape, common_type
from .functions import where
from .trace import axes_of, current

OUT = "out"


def cdiv(x: Any, y: Any) -> Any:
    """Divide, rounding up."""
    return (x + y - 1) // y


def next_power_of_2(n: int) -> int:
    return 1 << builtins.max(0, operator.index(n) - 1).bit_length()


def static_assert(condition: Any, message: str = "") -> None:
    if not condition:
        raise KernelError(message or "a static assertion fails")


def program_id(axis: int) -> Block:
    return Block((), affine(_grid_axis(axis)).expr)


def num_programs(axis: int) -> int:
    return _grid_axis(axis).extent


def _grid_axis(number: int) -> Expr:
    if number not in (0, 1, 2):
        raise KernelError(f"the grid has the axes 0, 1 and 2, not {number!r}")
    return current().grid[number]


def arange(start: int, end: int) -> Block:
    """Its length need not be a power of two."""
    shape = _shape([operator.index(end) - operator.index(start)])
    return Block(shape, affine(axes_of(shape)[0] + operator.index(start)).expr)


def full(shape: Sequence[int], value: Any, dtype: DType = F32) -> Block:
    if (fill := as_block(value, checked_dtype(dtype))).shape:
        raise KernelError(f"full takes one number, not {fill}")
    return Block(_shape(shape), fill.to(dtype).value)


def zeros(shape: Sequence[int], dtype: DType = F32) -> Block:
    return full(shape, 0, dtype)


def _shape(sizes: Sequence[int]) -> tuple[int, ...]:
    shape = tuple(map(operator.index, sizes))
    if builtins.min(shape, default=1) < 1:
        raise KernelError(f"a block cannot have the shape {shape}")
    axes_of(shape)
    return shape


def load(pointer: Pointers, mask: Any = None, other: Any = 0) -> Block:
    """Where the mask is false, it gives `other`. A place outside the array reads as zero."""
    loaded = Block(_checked(pointer).offsets.shape, widened(_element(pointer)))
    if mask is not None:
        loaded = where(_mask(mask), loaded, as_block(0 if other is None else other, loaded.dtype).to(loaded.dtype))
    return loaded.kept() if pointer.array.name == OUT else loaded  # A later store may change it.


def store(pointer: Pointers, value: Any, mask: Any = None) -> None:
    """The value is converted to the array's type. A place outside the array is not written."""
    if _checked(pointer).array.name != OUT:
        raise KernelError(f"{pointer.array.name} is an input, and only the result can be stored to")
    shape, allowed = pointer.offsets.shape, _mask(True if mask is None else mask)
    block = as_block(value, pointer.dtype if pointer.dtype.is_real else None)
    if (wider := common_shape(pointer.offsets, block, allowed)) != shape:
        raise KernelError(f"a value or a mask of shape {wider} does not fit pointers of shape {shape}")
    axes, condition = tuple(each for each in axes_of(shape) if each.extent > 1), allowed.value
    if condition.op != "constant" or condition.detail:
        written = cast(block.value, pointer.dtype)
        current().add(Write(_element(pointer), axes, written, None if condition.op == "constant" else condition))


def _checked(pointer: object) -> Pointers:
    if not isinstance(pointer, Pointers):
        raise KernelError(f"expected an array plus offsets, as in x + tl.arange(0, 8), not {pointer!r}")
    return pointer


def _element(pointer: Pointers) -> Expr:
    return indexing.load(replace(pointer.array, shape=(pointer.size,)), pointer.offsets.value)


def _mask(mask: Any) -> Block:
    if (block := as_block(mask)).dtype != BOOL:
        raise KernelError(f"a mask must be a comparison, not {block}")
    return block


def trans(x: Block) -> Block:
    return as_block(x).T


def dot(a: Block, b: Block, acc: Block | None = None) -> Block:
    """The matrix product, plus `acc`. It runs on the microkernels of `matmul`, in f32 or f64."""
    a, b, trace = as_block(a), as_block(b), current()
    if len(a.shape) != 2 or len(b.shape) != 2 or a.shape[1] != b.shape[0]:
        raise KernelError(f"dot multiplies (M, K) by (K, N), not {a.shape} by {b.shape}")
    if not (dtype := common_type(a, b)).is_real:
        raise KernelError(f"dot takes floats, not {dtype}; convert with .to(tl.float32)")
    shape, k = (a.shape[0], b.shape[1]), axis("k", a.shape[1])
    m, n = axes_of(shape)
    left = substitute(_evenly(a.to(dtype)), {axes_of(a.shape)[1]: k})
    right = substitute(_evenly(b.to(dtype)), {axes_of(b.shape)[0]: k})
    trace.add(Dot(target := trace.array(shape, dtype), (m, n, k), left, right))
    result: Block = Block(shape, target) if acc is None else Block(shape, target) + acc
    return result


def _evenly(x: Block) -> Expr:
    """A matrix where it lies, if that is surely within its array and dense along one axis. Otherwise a copy."""
    if x.value.op == "load" and not guards(x.value):
        form, axes = offset(x.value), [each for each in axes_of(x.shape) if each.extent > 1]
        steps = list(map(form.coefficient, axes))
        is_even = all(atom in axes or not atom.axes.intersection(axes) for atom, _ in form.terms)
        if is_even and builtins.min(steps, default=1) == 1:
            return x.value
    return x.kept().value


def sum(input: Block, axis: int | None = None, keep_dims: bool = False) -> Block:
    x = as_block(input)
    return _reduce("sum", x.to(INT32) if x.dtype.size < 4 else x, axis, keep_dims)


def max(input: Block, axis: int | None = None, keep_dims: bool = False) -> Block:
    """A NaN wins, as in NumPy."""
    return _reduce("max", as_block(input), axis, keep_dims)


def min(input: Block, axis: int | None = None, keep_dims: bool = False) -> Block:
    return _reduce("min", as_block(input), axis, keep_dims)


def argmax(input: Block, axis: int, keep_dims: bool = False) -> Block:
    """The first position of the largest."""
    return _position(input, max(input, axis, keep_dims=True), axis, keep_dims)


def argmin(input: Block, axis: int, keep_dims: bool = False) -> Block:
    return _position(input, min(input, axis, keep_dims=True), axis, keep_dims)


def _position(x: Block, best: Block, axis: int, keep_dims: bool) -> Block:
    places = Block(x.shape, affine(axes_of(x.shape)[axis]).expr)
    return min(where((x == best) | (x != x), places, Block((), constant(x.shape[axis], INT64))), axis, keep_dims)


def _reduce(name: str, x: Block, along: int | None, keep_dims: bool) -> Block:
    rank = len(x.shape)
    if along is not None and not -rank <= operator.index(along) < rank:
        raise KernelError(f"a block of shape {x.shape} has no axis {along}")
    gone = list(reversed(range(rank))) if along is None else [along % rank]
    for place in (each for each in gone if x.shape[each] > 1):
        shape = (*x.shape[:place], 1, *x.shape[place + 1 :])
        x = Block(shape, reduce(name, x.value, axes_of(x.shape)[place])).kept()
    return x if keep_dims else x.arranged([place for place in range(rank) if place not in gone])
