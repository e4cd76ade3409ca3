"""Letting `np.zeros`, `np.asarray` and their like give traced arrays.

NumPy does not hand these functions to other kinds of array, and a real array cannot take a traced value. So a function
that fails for that reason is traced once more, with them replaced in NumPy's namespace. A replacement acts only on
that function's own calls. For other threads, and for libraries, it calls the original.
"""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from tilewright.ir.forks import fork_safe_lock
from tilewright.ir.sizes import Size

from ..ops.slices import Run
from .indexing import counting
from .lengths import plain
from .trace import TRACE
from .tracer import Traced, leaves, lift

_LIBRARIES = ("numpy", "scipy", "ml_dtypes", "tilewright")

_lock, _users = fork_safe_lock(), 0


def _full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C") -> Any:
    value = lift(fill_value)
    made = np.full_like(value, value, dtype, shape=shape)
    return made if order == "C" else made.T.copy().T


def _array(given: Any, dtype: Any = None, *, copy: bool | None = True, ndmin: int = 0) -> Any:
    if ndmin:
        x = _array(given, dtype, copy=copy)
        return x[(*[None] * (ndmin - x.ndim), ...)]
    if not any(isinstance(each, Traced | Size) for each in leaves([given])):
        made = _ORIGINALS["array"](given, dtype, copy=copy)
        return made if np.may_share_memory(made, given) or made.dtype.kind not in "biufc" else lift(made)
    x = lift(np.stack(list(map(_array, given))) if type(given) in (list, tuple) else given)
    x = x.astype(dtype or x.dtype, copy=bool(copy))
    return np.copy(x) if x.is_scalar else x


def _contiguous(a: Any, dtype: Any = None) -> Any:
    x = lift(np.atleast_1d(lift(_array(a, dtype, copy=None))))
    return x if x.parts[0].is_ordered and x.parts[0].is_dense else x.ravel().reshape(x.sizes)


def _arange(*ends: Any, dtype: Any = None) -> Any:
    if not any(isinstance(each, Size) for each in ends):
        return lift(_ORIGINALS["arange"](*ends, dtype=dtype))
    run = Run.between(*((0, *ends) if len(ends) == 1 else ends))
    return (counting(run.count) * run.step + run.start).astype(dtype or np.int64)


def _lifting(name: str) -> Callable[..., Any]:
    return lambda *arguments, **options: lift(_ORIGINALS[name](*arguments, **options))


_REPLACEMENTS: Mapping[str, Callable[..., Any]] = {
    **dict.fromkeys(("zeros", "empty"), lambda shape, dtype=None, order="C": _full(shape, 0.0, dtype, order)),
    "ones": lambda shape, dtype=None, order="C": _full(shape, 1.0, dtype, order),
    "full": _full,
    "array": _array,
    **dict.fromkeys(("asarray", "asanyarray"), lambda a, dtype=None, copy=None: _array(a, dtype, copy=copy)),
    "ascontiguousarray": _contiguous,
    "arange": _arange,
    **{
        name: _lifting(name)
        for name in ("eye", "identity", "linspace", "zeros_like", "ones_like", "empty_like", "full_like", "copy")
    },
}
_ORIGINALS = {name: getattr(np, name) for name in _REPLACEMENTS}


def _stand_in(name: str) -> Callable[..., Any]:
    @functools.wraps(_ORIGINALS[name])
    def create(*arguments: Any, **options: Any) -> Any:
        trace, caller = TRACE.get(None), sys._getframe(1).f_globals.get("__name__", "")
        if not trace or not trace.makes_arrays or caller.partition(".")[0] in _LIBRARIES:
            return _ORIGINALS[name](*arguments, **options)
        return _REPLACEMENTS[name](*plain(arguments), **{key: plain(each) for key, each in options.items()})

    return create


@contextmanager
def making_traced_arrays() -> Iterator[None]:
    _count_users(1)
    try:
        yield
    finally:
        _count_users(-1)


def _count_users(change: int) -> None:
    global _users
    with _lock:
        _users += change
        vars(np).update({name: _stand_in(name) for name in _ORIGINALS} if _users else _ORIGINALS)
