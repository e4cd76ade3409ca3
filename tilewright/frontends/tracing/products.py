"""NumPy's products, and the part of `np.linalg` that needs no factorisation."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.ir.errors import GraphError

from ..ops import elementwise as ops
from ..ops import products
from . import memory
from .promotion import axes_in, loop_types, promoted_as_arrays
from .reductions import squared_size
from .tracer import COMPOSITE, REAL, Traced, lift, tensor_of


@REAL.translates("matmul")
def _matmul(a: Any, b: Any, dtype: Any = None) -> Traced:
    return Traced(products.matmul(*map(tensor_of, (a, b), loop_types(np.matmul, (a, b), dtype))))  # type: ignore[arg-type]


@REAL.translates("tensordot")
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Traced:
    x, y = promoted_as_arrays(a, b)
    if not isinstance(axes, Sequence):
        axes = range(x.rank - axes, x.rank), range(axes)
    left, right = (ops.axes_of(axes_in(each, 0), z.rank) for each, z in zip(axes, (x, y), strict=True))
    if not ops.is_same_shape([x.shape[each] for each in left], [y.shape[each] for each in right]):
        raise GraphError(f"the axes {left} of {x} and {right} of {y} differ in size")
    first = [chr(ord("a") + each) for each in range(x.rank)]
    second = [first[left[right.index(each)]] if each in right else chr(ord("A") + each) for each in range(y.rank)]
    kept = [c for c in (*first, *second) if (c in first) != (c in second)]
    return Traced(products.einsum(f"{''.join(first)},{''.join(second)}->{''.join(kept)}", [x, y]))


@REAL.translates("einsum")
def _einsum(equation: str, *operands: Any, optimize: object = False) -> Traced:
    """The cheapest order is always taken, whatever `optimize` says. With one operand, NumPy may give a view."""
    if not isinstance(equation, str):
        raise GraphError("einsum can only be traced with an equation as text, not with lists of axes")
    result = products.einsum(equation, promoted_as_arrays(*operands))
    is_alone = len(operands) == 1 and result.rank and isinstance(operands[0], Traced)
    return Traced(memory.twin_of(operands[0].lenses, result) if is_alone else result)


def _paired(a: Any, b: Any, axis_of_b: int) -> Any:
    a, b = lift(a), lift(b)
    return np.tensordot(a, b, (-1, axis_of_b if b.ndim > 1 else -1)) if a.ndim and b.ndim else a * b


@COMPOSITE.translates("kron")
def _kron(a: Any, b: Any) -> Any:
    a, b = lift(a), lift(b)
    rank = max(a.ndim, b.ndim)
    sizes = list(zip(*((1,) * (rank - x.ndim) + x.sizes for x in (a, b)), strict=True))
    blocks = a.reshape([n for outer, _ in sizes for n in (outer, 1)]) * b.reshape(
        [n for _, inner in sizes for n in (1, inner)]
    )
    return blocks.reshape(list(map(math.prod, sizes))).copy()


@COMPOSITE.translates("cross", "linalg.cross")
def _cross(a: Any, b: Any, *, axis: int = -1) -> Any:
    a, b = (np.moveaxis(lift(each), axis, -1) for each in (a, b))
    if (a.sizes[-1], b.sizes[-1]) != (3, 3):
        raise GraphError("a cross product takes vectors of 3 elements")
    return np.stack([a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in ((1, 2), (2, 0), (0, 1))], axis)


@COMPOSITE.translates("vecdot", "linalg.vecdot")
def _vecdot(x1: Any, x2: Any, *, axis: int = -1) -> Any:
    a, b = (np.moveaxis(lift(each), axis, -1) for each in (x1, x2))
    if not ops.is_same_shape(a.sizes[-1:], b.sizes[-1:]):
        raise GraphError(f"the vectors of {a} and {b} differ in length")
    terms = _conjugated(a) * b
    return np.sum(terms, -1, terms.dtype)


def _conjugated(x: Any) -> Any:
    return np.conj(x) if x.dtype.kind == "c" else x


@COMPOSITE.translates("linalg.matrix_power")
def _matrix_power(a: Any, n: int) -> Any:
    if n < 0:
        raise GraphError("a negative power needs an inverse, which cannot be traced")
    if n < 2:
        return a if n else np.zeros_like(a) + np.eye(a.sizes[-1], dtype=a.dtype)
    root = _matrix_power(a @ a, n // 2)
    return root @ a if n % 2 else root


def _inexact(x: Any) -> Any:
    return x.astype(np.float64) if x.dtype.kind in "biu" else x


@COMPOSITE.translates("linalg.vector_norm")
def _vector_norm(x: Any, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    x = _inexact(x)
    if ord == 2:
        return np.sqrt(np.sum(squared_size(x), axis, keepdims=keepdims))
    sizes = np.abs(x)
    if abs(ord) == math.inf:
        return (np.max if ord > 0 else np.min)(sizes, axis, keepdims=keepdims)
    if ord in (0, 1):
        return np.sum(sizes if ord else (sizes != 0).astype(sizes.dtype), axis, keepdims=keepdims)
    return np.sum(sizes**ord, axis, keepdims=keepdims) ** (1 / ord)


@COMPOSITE.translates("linalg.norm")
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    axes = axes_in(axis, x.ndim)
    if ord is None or len(axes) == 1 or (ord == "fro" and len(axes) == 2):
        return _vector_norm(x, axis=axis, keepdims=keepdims, ord=2 if ord is None or len(axes) == 2 else ord)
    if len(axes) != 2 or ord not in (1, -1, math.inf, -math.inf):
        raise GraphError(f"the norm {ord!r} of a matrix needs its singular values, which cannot be traced")
    sums = np.sum(np.abs(_inexact(x)), axes[abs(ord) != 1], keepdims=True)
    return (np.max if ord > 0 else np.min)(sums, tuple(axes), keepdims=keepdims)


@COMPOSITE.translates("linalg.multi_dot")
def _multi_dot(arrays: Sequence[Any]) -> Any:
    return functools.reduce(np.dot, map(lift, arrays))


COMPOSITE["dot"], COMPOSITE["inner"] = (lambda a, b: _paired(a, b, -2)), (lambda a, b: _paired(a, b, -1))
COMPOSITE["vdot"] = lambda a, b: np.dot(_conjugated(lift(a)).ravel(), lift(b).ravel())
COMPOSITE["outer"] = COMPOSITE["linalg.outer"] = lambda a, b: lift(a).ravel()[:, None] * lift(b).ravel()
COMPOSITE["matvec"] = lambda a, b: (a @ lift(b)[..., None])[..., 0]
COMPOSITE["vecmat"] = lambda a, b: (_conjugated(lift(a))[..., None, :] @ b)[..., 0, :]
COMPOSITE["trace"] = lambda a, offset=0, axis1=0, axis2=1, dtype=None: np.diagonal(a, offset, axis1, axis2).sum(
    -1, dtype
)
COMPOSITE["linalg.trace"] = lambda x, offset=0, dtype=None: np.trace(x, offset, -2, -1, dtype)
COMPOSITE["linalg.diagonal"] = lambda x, offset=0: np.diagonal(x, offset, -2, -1)
COMPOSITE["linalg.matrix_norm"] = lambda x, keepdims=False, ord="fro": _norm(x, ord, (-2, -1), keepdims)
COMPOSITE["linalg.matmul"], COMPOSITE["linalg.tensordot"] = np.matmul, np.tensordot
