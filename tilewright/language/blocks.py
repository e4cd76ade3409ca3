"""What a kernel computes with: blocks of numbers and blocks of pointers. Each is an expression until it is needed."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from numbers import Integral, Real
from typing import Any

import numpy as np

from tilewright.ir.blocks import Dot
from tilewright.ir.dtypes import BOOL, DTYPES, F32, INT32, INT64, DType
from tilewright.ir.errors import KernelError
from tilewright.ir.expr import Expr, apply, cast, constant, widened
from tilewright.ir.indexing import MAX_STEP, Affine, affine, substitute
from tilewright.ir.operand import Operand

from .trace import axes_of, current

_MAX_DEPTH = 40


def _operator(function: Callable[..., Expr], least: DType = BOOL) -> tuple[Any, Any]:
    def forward(x: "Block", y: Any) -> Any:
        return NotImplemented if isinstance(y, Pointers) else elementwise(function, x, y, least=least)

    return forward, lambda x, y: elementwise(function, y, x, least=least)


def _comparison(name: str, x: Expr, y: Expr) -> Expr:
    """Between indices, it is settled now if their ranges allow."""
    if x.dtype == INT64 and name in ("lt", "le"):
        low, high = (each - (name == "lt") for each in Affine.sum([(affine(y), 1), (affine(x), -1)]).bounds)
        if (low >= 0 or high < 0) and -MAX_STEP < low <= high < MAX_STEP:
            return constant(low >= 0, BOOL)
    return apply(name, x, y)


def _both(x: Expr, y: Expr) -> Expr:
    for known, other in ((x, y), (y, x)):
        if known.op == "constant" and known.dtype == BOOL:
            return other if known.detail else known
    return x & y


def _power(x: Expr, y: Expr) -> Expr:
    if y.op == "constant" and y.detail in (1, 2, 3, 4):
        return reduce(operator.mul, [x] * int(y.detail))
    return apply("pow", x, y)


@dataclass(frozen=True, eq=False)
class Block:
    """Halves are computed in f32. A block of no axes is one number."""

    shape: tuple[int, ...]
    value: Expr

    __array_ufunc__ = None
    __hash__ = object.__hash__

    __sub__, __rsub__ = _operator(operator.sub, INT32)
    __mul__, __rmul__ = _operator(operator.mul, INT32)
    __truediv__, __rtruediv__ = _operator(operator.truediv, F32)
    __floordiv__, __rfloordiv__ = _operator(operator.floordiv, INT32)
    __mod__, __rmod__ = _operator(operator.mod, INT32)
    __pow__, __rpow__ = _operator(_power, INT32)
    __lshift__, __rlshift__ = _operator(partial(apply, "shl"), INT32)
    __rshift__, __rrshift__ = _operator(partial(apply, "shr"), INT32)
    __and__, __rand__ = _operator(_both)
    __or__, __ror__ = _operator(operator.or_)
    __xor__, __rxor__ = _operator(operator.xor)
    __lt__, __gt__ = _operator(partial(_comparison, "lt"))
    __le__, __ge__ = _operator(partial(_comparison, "le"))
    __eq__, __ne__ = (_operator(partial(apply, name))[0] for name in ("eq", "ne"))

    def __add__(self, other: Any) -> Any:
        if isinstance(other, Pointers):
            return other + self
        for product, start in ((self, other), (other, self)):
            if (sums := _accumulated(product, start)) is not None:
                return sums
        return elementwise(operator.add, self, other, least=INT32)

    __radd__ = __add__

    def __neg__(self) -> "Block":
        return elementwise(operator.neg, self, least=INT32)

    def __invert__(self) -> "Block":
        return elementwise(partial(apply, "not"), self)

    def __abs__(self) -> "Block":
        return elementwise(partial(apply, "abs"), self, least=INT32)

    def __bool__(self) -> bool:
        if self.value.op != "constant":
            raise KernelError("a block is not true or false at compile time; use & and | for masks, or tl.where")
        return bool(self.value.detail)

    def __index__(self) -> int:
        raise KernelError("this must be known at compile time: a number, a size of an array or a constexpr")

    def __getitem__(self, index: Any) -> "Block":
        parts = list(index) if isinstance(index, tuple) else [index]
        if any(x is not None and not (isinstance(x, slice) and x == slice(None)) for x in parts):
            raise KernelError("a block takes only : and None as subscripts, as in x[:, None]")
        if (missing := len(self.shape) - sum(x is not None for x in parts)) < 0:
            raise KernelError(f"there are too many subscripts for a block of shape {self.shape}")
        old = iter(range(len(self.shape)))
        return self.arranged([None if x is None else next(old) for x in parts + [slice(None)] * missing])

    def __repr__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def T(self) -> "Block":
        return self.arranged(range(len(self.shape))[::-1])

    def to(self, dtype: DType) -> "Block":
        """Converted. A half is rounded, and then held in f32 again."""
        return Block(self.shape, widened(cast(self.value, checked_dtype(dtype))))

    def arranged(self, order: Sequence[int | None]) -> "Block":
        """With its axis `order[i]` in place `i`. None is a new axis."""
        shape, old = tuple(1 if each is None else self.shape[each] for each in order), axes_of(self.shape)
        moves = {old[each]: new for each, new in zip(order, axes_of(shape), strict=True) if each is not None}
        return Block(shape, substitute(self.value, moves))

    def kept(self) -> "Block":
        return Block(self.shape, current().keep(self.shape, self.value))


@dataclass(frozen=True, eq=False)
class Pointers:
    """Places in one of the kernel's arrays, counted in elements from its start."""

    array: Operand
    offsets: Block

    __array_ufunc__ = None

    def __add__(self, elements: Any) -> "Pointers":
        if isinstance(elements, Pointers) or (step := as_block(elements)).dtype.is_real:
            raise KernelError(f"only whole numbers can be added to a pointer into {self.array.name}")
        return replace(self, offsets=self.offsets + step.to(INT64))

    __radd__ = __add__

    def __sub__(self, elements: Any) -> "Pointers":
        return self.__add__(-elements)

    def __getitem__(self, index: Any) -> "Pointers":
        return replace(self, offsets=self.offsets[index])

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the array, as are `size`, `dtype` and `stride`."""
        return self.array.shape

    @property
    def size(self) -> int:
        return self.array.size

    @property
    def dtype(self) -> DType:
        return self.array.dtype

    def stride(self, axis: int) -> int:
        return self.array.strides[axis]


def checked_dtype(dtype: object) -> DType:
    if not isinstance(dtype, DType):
        raise KernelError(f"{dtype!r} is not a type such as tl.float32")
    return dtype


def as_block(value: Any, dtype: DType | None = None) -> Block:
    """A Python number takes the type `dtype`, if that is given."""
    if isinstance(value, Block):
        return value
    if not isinstance(value, Real | np.bool_):
        hint = "; read it with tl.load" * isinstance(value, Pointers)
        raise KernelError(f"expected a block or a number, not {'a pointer' if hint else type(value).__name__}{hint}")
    own = BOOL if isinstance(value, bool | np.bool_) else INT64 if isinstance(value, Integral) else F32
    return Block((), widened(constant(float(value) if own == F32 else np.asarray(value).item(), dtype or own)))


def common_shape(*blocks: Block) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*(each.shape for each in blocks))
    except ValueError:
        raise KernelError(f"the shapes {' and '.join(str(each.shape) for each in blocks)} do not broadcast") from None


def common_type(*values: Any, least: DType = BOOL) -> DType:
    """Floats outrank integers, and the wider the narrower. A Python number only brings its kind."""
    types = [x.dtype for x in values if isinstance(x, Block)]
    numbers = [as_block(x).dtype for x in values if not isinstance(x, Block)]
    if reals := [each for each in (*types, *numbers, least) if each.is_real]:
        return max(reals, key=lambda each: each.size)
    whole = [each for each in types if each != BOOL] or [*numbers, least]
    return DTYPES.get(np.result_type(*(each.numpy for each in whole)).name, INT64)


def elementwise(function: Callable[..., Expr], *values: Any, least: DType = BOOL) -> Block:
    dtype = common_type(*values, least=least)
    blocks = [as_block(each, dtype) for each in values]
    result = Block(common_shape(*blocks), function(*(cast(each.value, dtype) for each in blocks)))
    axes_of(result.shape)
    if result.dtype == INT64 and not (form := affine(result.value)).terms and abs(form.constant) < MAX_STEP:
        return Block(result.shape, form.expr)
    return result.kept() if result.value.depth > _MAX_DEPTH else result


def _accumulated(product: Any, start: Any) -> Block | None:
    """A product that was just made is made again on top of `start`. The first is dropped unless something reads it."""
    if not (isinstance(product, Block) and isinstance(start, Block)):
        return None
    trace = current()
    last = trace.body[-1] if trace.body else None
    if not isinstance(last, Dot) or last.accumulates or last.target is not product.value:
        return None
    if start.dtype != product.dtype or common_shape(product, start) != last.target.operand.shape:
        return None
    trace.add(replace(last, target=(target := trace.keep(product.shape, start.value)), accumulates=True))
    return Block(product.shape, target)
