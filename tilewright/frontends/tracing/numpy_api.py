"""NumPy's ufuncs and functions, on traced arrays."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from tilewright.ir.assumptions import is_at_most
from tilewright.ir.dtypes import BOOL, F64, INT64
from tilewright.ir.errors import GraphError
from tilewright.ir.expr import Expr, apply, cast, where
from tilewright.ir.functions import IN_NUMPY
from tilewright.ir.graph import Check, Tensor
from tilewright.ir.interpreter import constant_value
from tilewright.ir.sizes import Size, maximum

from ..ops import elementwise as ops
from ..ops import movement, products
from ..ops.elementwise import each
from .tracer import FUNCTIONS, TRACE, UFUNCS, Traced, supported, tensor_of

_RENAMED = {
    **{"subtract": "sub", "divide": "div", "negative": "neg", "fabs": "abs", "rint": "round", "invert": "not"},
    **{"less": "lt", "less_equal": "le", "equal": "eq", "not_equal": "ne", "left_shift": "shl", "right_shift": "shr"},
    **{f"bitwise_{name}": name for name in ("and", "or", "xor")},
    **{name: name for name in ("maximum", "minimum", "fmod", "sqrt", "exp", "log", "tanh", "erf")},
    **{name.replace("a", "arc", 1) if name.startswith("a") else name: name for name in IN_NUMPY},
}


def _truth(x: Expr) -> Expr:
    return cast(x, BOOL)


def _power(x: Expr, y: Expr) -> Expr:
    """NumPy takes a square root for the number 0.5, which differs from C's `pow` at -0 and at minus infinity."""
    return apply("sqrt", x) if y.op == "constant" and y.detail == 0.5 else ops.power(x, y)


def _reciprocal(x: Expr) -> Expr:
    """NumPy divides integers in f64 here, and converts the result back."""
    return 1 / x if x.dtype.is_real else ops.cast_as_in_c(1 / cast(x, F64), x.dtype)


def _if_real(name: str) -> Callable[[Expr], Expr]:
    return lambda x: apply(name, x) if x.dtype.is_real else x


_ELEMENTWISE: Mapping[str, Callable[..., Expr]] = {
    **{name: partial(apply, ours) for name, ours in _RENAMED.items()},
    **{f"logical_{name}": lambda *xs, name=name: apply(name, *map(_truth, xs)) for name in ("and", "or", "xor", "not")},
    "add": lambda x, y: x | y if x.dtype == BOOL else x + y,
    "multiply": lambda x, y: x & y if x.dtype == BOOL else x * y,
    "absolute": lambda x: x if x.dtype == BOOL else apply("abs", x),
    "positive": lambda x: x,
    "greater": lambda x, y: x > y,
    "greater_equal": lambda x, y: x >= y,
    "floor": _if_real("floor"),
    "ceil": _if_real("ceil"),
    "trunc": lambda x: ops.truncate(x) if x.dtype.is_real else x,
    "floor_divide": ops.floor_quotient,
    "remainder": ops.remainder,
    "power": _power,
    "square": lambda x: x * x,
    "reciprocal": _reciprocal,
    "sign": ops.plain_sign,
    "arctan2": lambda y, x: apply("atan2", y, x),
    "exp2": lambda x: apply("pow", 2, x),
    "logaddexp": lambda x, y: (
        apply("maximum", x, y) + apply("log1p", apply("exp", where(apply("eq", x, y), 0, -apply("abs", x - y))))
    ),
    "expit": ops.sigmoid,
    "isnan": ops.is_nan,
    "isinf": lambda x: apply("eq", apply("abs", x), math.inf) if x.dtype.is_real else cast(0, BOOL),
    "isfinite": lambda x: apply("abs", x) < math.inf if x.dtype.is_real else cast(1, BOOL),
}


def _dtype(value: Any) -> Any:
    if isinstance(value, Size):
        return np.dtype(np.int64)
    return value.dtype if isinstance(value, Traced) else np.asarray(value).dtype


def _is_weak(value: Any) -> bool:
    """Whether it is a Python number, which in a ufunc takes the type of the array beside it."""
    return type(value) in (int, float) or isinstance(value, Size)


def _sample(number: Any) -> Any:
    """A size that varies has the type of a Python integer."""
    return 0 if isinstance(number, Size) else number


def _promoted(*values: Any) -> list[Tensor]:
    dtype = np.result_type(*(_sample(value) if _is_weak(value) else _dtype(value) for value in values))
    return [tensor_of(value, dtype) for value in values]


def _promoted_as_arrays(*values: Any) -> list[Tensor]:
    """NumPy's products make arrays of their operands first, so that a Python float counts as an f64."""
    dtype = np.result_type(*map(_dtype, values))
    return [tensor_of(value, dtype) for value in values]


def _require(check: Check) -> None:
    """A check on constants fails now, where the message can name the user's line. Any other runs with each call."""
    failed = constant_value(check.failed)
    if failed is None:
        TRACE.get().checks.append(check)
    elif failed.any():
        raise GraphError(check.message)


def _ufunc(ufunc: np.ufunc, *inputs: Any, dtype: Any = None) -> Traced:
    given = [type(_sample(value)) if _is_weak(value) else _dtype(value) for value in inputs]
    signature = (*[None] * len(inputs), dtype and np.dtype(dtype))
    *types, result_type = ufunc.resolve_dtypes((*given, None), signature=signature)
    tensors = list(map(tensor_of, inputs, types))
    if ufunc is np.matmul:
        return Traced(products.matmul(*tensors))  # type: ignore[arg-type]
    result = each(_ELEMENTWISE[ufunc.__name__], *tensors, dtype=supported(result_type))
    if ufunc is np.power and result.dtype.kind == "int" and result.node.size:
        _require(ops.element_check(tensors[1], lambda y: y < 0, "an integer cannot be raised to a negative power"))
    return Traced(result)


def _axes(axis: Any, rank: int) -> list[int]:
    return list(range(rank)) if axis is None else list(axis) if isinstance(axis, Sequence) else [axis]


def _accumulate(name: str, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Traced:
    x = tensor_of(a, dtype or np.sum(np.empty(0, a.dtype)).dtype)
    return Traced(ops.fold(name, x, _axes(axis, x.rank), keepdims))


def _extreme(name: str, a: Any, axis: Any = None, *, keepdims: bool = False, dtype: Any = None) -> Traced:
    x = tensor_of(a, dtype)
    if dtype is None and not all(is_at_most(1, x.shape[each]) for each in ops.axes_of(_axes(axis, x.rank), x.rank)):
        raise GraphError(f"an empty array has no {name}")
    return Traced(ops.fold(name, x, _axes(axis, x.rank), keepdims))


def _mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Traced:
    x = tensor_of(a, dtype or (None if a.tensor.dtype.is_real else np.float64))
    return Traced(ops.mean(x, _axes(axis, x.rank), keepdims))


def _var(a: Any, axis: Any = None, dtype: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
    centred = a - _mean(a, axis, dtype, keepdims=True)
    count = math.prod(a.tensor.shape[each] for each in _axes(axis, a.ndim))
    return _accumulate("sum", centred * centred, axis, dtype, keepdims=keepdims) / maximum(0, count - ddof)


def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    if ord is not None and (ord != 2 or len(_axes(axis, x.ndim)) > 1):
        raise GraphError("only the Euclidean norm can be traced")
    x = x if x.tensor.dtype.is_real else x.astype(np.float64)
    return np.sqrt(_accumulate("sum", x * x, axis, keepdims=keepdims))


def _position(name: str, a: Any, axis: int | None = None, *, keepdims: bool = False) -> Traced:
    if axis is not None:
        return Traced(ops.position_of_extreme(name, tensor_of(a), axis, keepdims))
    return Traced(Tensor(ops.position_of_extreme(name, tensor_of(a.ravel()), 0).node, (1,) * a.ndim * keepdims))


def _cumsum(a: Any, axis: int | None = None, dtype: Any = None) -> Traced:
    x = tensor_of(a.ravel() if axis is None else a, dtype or np.sum(np.empty(0, a.dtype)).dtype)
    return Traced(ops.cumulative_sum(x, axis or 0))


def _tensordot(a: Any, b: Any, axes: Any = 2) -> Traced:
    x, y = _promoted_as_arrays(a, b)
    if not isinstance(axes, Sequence):
        axes = range(x.rank - axes, x.rank), range(axes)
    left, right = (ops.axes_of(_axes(each, 0), z.rank) for each, z in zip(axes, (x, y), strict=True))
    if not ops.is_same_shape([x.shape[each] for each in left], [y.shape[each] for each in right]):
        raise GraphError(f"the axes {left} of {x} and {right} of {y} differ in size")
    first = [chr(ord("a") + each) for each in range(x.rank)]
    second = [first[left[right.index(each)]] if each in right else chr(ord("A") + each) for each in range(y.rank)]
    kept = [c for c in (*first, *second) if (c in first) != (c in second)]
    return Traced(products.einsum(f"{''.join(first)},{''.join(second)}->{''.join(kept)}", [x, y]))


def _einsum(equation: str, *operands: Any, optimize: object = False) -> Traced:
    """The cheapest order is always taken, whatever `optimize` says."""
    if not isinstance(equation, str):
        raise GraphError("einsum can only be traced with an equation as text, not with lists of axes")
    result = products.einsum(equation, _promoted_as_arrays(*operands))
    return Traced(result, view_of=operands[0] if len(operands) == 1 and result.rank else None)


def _dot(a: Any, b: Any) -> Any:
    if np.ndim(a) and np.ndim(b):
        return _tensordot(a, b, (-1, -min(2, np.ndim(b))))
    x, y = map(Traced, _promoted_as_arrays(a, b))
    return x * y


def _view(operation: Callable[..., Tensor]) -> Callable[..., Traced]:
    return lambda a, *arguments, **options: Traced(operation(tensor_of(a), *arguments, **options), view_of=a)


def _moveaxis(x: Tensor, source: Any, destination: Any) -> Tensor:
    """NumPy finds the order, by moving the axes of an array of no bytes in which axis `n` has the size `n + 1`."""
    labelled = np.empty(tuple(range(1, x.rank + 1)), "V0")
    return movement.transpose(x, [size - 1 for size in np.moveaxis(labelled, source, destination).shape])


def _concatenate(arrays: Sequence[Any], axis: int | None = 0) -> Traced:
    parts = _promoted(*arrays)
    return Traced(
        movement.concatenate([movement.reshape(x, [-1]) for x in parts] if axis is None else parts, axis or 0)
    )


def _split(ary: Any, indices_or_sections: Any, axis: int = 0, split: Callable[..., Any] = np.split) -> list[Traced]:
    axis = ops.axis_of(axis, ary.ndim)
    pieces = [
        range(x[0], x[-1] + 1) if len(x) else range(0) for x in split(np.arange(ary.shape[axis]), indices_or_sections)
    ]
    return [Traced(movement.take_ranges(tensor_of(ary), {axis: piece}), view_of=ary) for piece in pieces]


def _take(a: Any, indices: Any, axis: int | None = None) -> Traced:
    """Unlike an index between brackets, it reads bools as the numbers 0 and 1."""
    x, picks = movement.reshape(tensor_of(a), [-1]) if axis is None else tensor_of(a), tensor_of(indices)
    return _gathered(movement.gather, x, ops.convert(picks, INT64) if picks.dtype == BOOL else picks, axis or 0)


def _gathered(gather: Callable[[Tensor, Tensor, int], Tensor], x: Tensor, picks: Tensor, axis: int) -> Traced:
    result = gather(x, picks, axis)
    _require(movement.index_check(picks, x.shape[axis], f"an array of shape {x.shape}"))
    return Traced(result)


def _take_along_axis(arr: Any, indices: Any, axis: int = -1) -> Traced:
    x, picks = tensor_of(arr), tensor_of(indices)
    axis = ops.axis_of(axis, x.rank)
    others = ops.broadcast_shape(*((*each.shape[:axis], 1, *each.shape[axis + 1 :]) for each in (x, picks)))
    x, picks = (movement.broadcast_to(z, (*others[:axis], z.shape[axis], *others[axis + 1 :])) for z in (x, picks))
    return _gathered(movement.gather_elements, x, picks, axis)


def _pad(array: Any, pad_width: Any, mode: str = "constant", *, constant_values: float = 0) -> Traced:
    before, after = np.broadcast_to(pad_width, (array.ndim, 2)).T.tolist()
    if min(*before, *after, 0) < 0:
        raise GraphError("a pad's width cannot be negative")
    return Traced(movement.pad(tensor_of(array), before, after, mode, tensor_of(constant_values, array.dtype)))


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    for limit, function in ((a_min, np.maximum), (min, np.maximum), (a_max, np.minimum), (max, np.minimum)):
        a = a if limit is None else function(a, limit)
    return a.copy()


def _round(a: Any, decimals: int = 0) -> Any:
    if not decimals and a.tensor.dtype == BOOL:
        return np.rint(a)
    if not a.tensor.dtype.is_real and decimals >= 0:
        return a.copy()
    power = 10.0 ** abs(decimals)
    rounded = np.rint(a * power) / power if decimals >= 0 else np.rint(a / power) * power
    return rounded.astype(a.dtype)


def _full_like(a: Any, fill_value: float, dtype: Any = None) -> Traced:
    return Traced(movement.broadcast_to(tensor_of(fill_value, dtype or a.dtype), a.tensor.shape), is_array=True)


def _tile(a: Any, reps: Any) -> Traced:
    repeats = _axes(reps, 0)
    x = movement.insert_axes(tensor_of(a), range(len(repeats) - a.ndim))
    return Traced(movement.tile(x, [1] * (x.rank - len(repeats)) + repeats))


def _repeat(a: Any, repeats: int, axis: int | None = None) -> Traced:
    x = tensor_of(a.ravel() if axis is None else a)
    end = ops.axis_of(axis or 0, x.rank) + 1
    copies = movement.broadcast_to(movement.insert_axes(x, [end]), (*x.shape[:end], repeats, *x.shape[end:]))
    return Traced(Tensor(copies.node, (*x.shape[: end - 1], x.shape[end - 1] * repeats, *x.shape[end:])))


UFUNCS.update(dict.fromkeys([*_ELEMENTWISE, "matmul"], _ufunc))
UFUNCS.update(
    {
        f"{name}.reduce": lambda _, a, axis=0, function=function, **options: function(a, axis, **options)
        for name, function in {"add": np.sum, "multiply": np.prod, "maximum": np.max, "minimum": np.min}.items()
    }
)
# The keys are names, since mypy takes minutes to find a common type for so many of NumPy's overloaded functions.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "sum": partial(_accumulate, "sum"),
    "prod": partial(_accumulate, "prod"),
    **dict.fromkeys(("max", "amax"), partial(_extreme, "max")),
    **dict.fromkeys(("min", "amin"), partial(_extreme, "min")),
    "any": partial(_extreme, "max", dtype=bool),
    "all": partial(_extreme, "min", dtype=bool),
    "mean": _mean,
    "var": _var,
    "std": lambda *arguments, **options: np.sqrt(_var(*arguments, **options)),
    "linalg.norm": _norm,
    "argmax": partial(_position, "max"),
    "argmin": partial(_position, "min"),
    "cumsum": _cumsum,
    "einsum": _einsum,
    "tensordot": _tensordot,
    "dot": _dot,
    "outer": lambda a, b: np.ravel(a)[:, None] * np.ravel(b),
    "where": lambda c, x, y: Traced(each(where, tensor_of(c, bool), *_promoted(x, y)), is_array=True),
    "clip": _clip,
    "round": _round,
    "reshape": _view(lambda x, shape: movement.reshape(x, _axes(shape, 0))),
    "ravel": _view(lambda x: Tensor(x.node, (x.node.size,))),
    "transpose": _view(lambda x, axes=None: movement.transpose(x, axes)),
    "matrix_transpose": _view(lambda x: movement.swap_axes(x, -1, -2)),
    "swapaxes": _view(lambda x, axis1, axis2: movement.swap_axes(x, axis1, axis2)),
    "moveaxis": _view(_moveaxis),
    "expand_dims": _view(lambda x, axis: movement.insert_axes(x, _axes(axis, 0))),
    "squeeze": _view(lambda x, axis=None: movement.squeeze(x, None if axis is None else _axes(axis, 0))),
    "broadcast_to": _view(lambda x, shape: movement.broadcast_to(x, tuple(_axes(shape, 0)))),
    "flip": _view(lambda x, axis=None: movement.flip(x, _axes(axis, x.rank))),
    "concatenate": _concatenate,
    "stack": lambda arrays, axis=0: _concatenate([np.expand_dims(each, axis) for each in arrays], axis),
    "hstack": lambda arrays: _concatenate(arrays, min(1, np.ndim(arrays[0]) - 1)),
    "vstack": lambda arrays: _concatenate([x[None] if np.ndim(x) == 1 else x for x in arrays]),
    "split": _split,
    "array_split": partial(_split, split=np.array_split),
    "tile": _tile,
    "repeat": _repeat,
    "pad": _pad,
    "take": _take,
    "take_along_axis": _take_along_axis,
    "tril": lambda m, k=0: Traced(movement.triangle(tensor_of(m), k, upper=False)),
    "triu": lambda m, k=0: Traced(movement.triangle(tensor_of(m), k, upper=True)),
    "copy": lambda a: Traced(tensor_of(a), is_array=True),
    "astype": Traced.astype,
    "full_like": _full_like,
    "zeros_like": lambda a, dtype=None: _full_like(a, 0, dtype),
    "ones_like": lambda a, dtype=None: _full_like(a, 1, dtype),
    "shape": lambda a: a.shape,
    "ndim": lambda a: a.ndim,
    "size": lambda a, axis=None: a.size if axis is None else a.shape[axis],
    "result_type": lambda *values: np.result_type(*(x.dtype if isinstance(x, Traced) else x for x in values)),
}
FUNCTIONS.update({attrgetter(name)(np): function for name, function in _FUNCTIONS.items()})
