"""Reading and assigning through brackets, and NumPy's functions that take indices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.ir.dtypes import BOOL, INT64
from tilewright.ir.errors import GraphError
from tilewright.ir.expr import Expr
from tilewright.ir.formula import at, loops
from tilewright.ir.graph import Tensor
from tilewright.ir.interpreter import constant_value
from tilewright.ir.sizes import Size, as_size

from ..ops import elementwise as ops
from ..ops import movement, scatters
from ..ops.selections import true_places
from ..ops.slices import Run, sliced
from ..ops.views import Lens, reshaping, slicing
from . import memory
from .lengths import plain
from .promotion import common_type
from .trace import TRACE
from .tracer import COMPOSITE, NOT_CHANGEABLE, REAL, Traced, UnknownValuesError, lift, stored, tensor_of

_COMBINATIONS = {np.add: "sum", np.multiply: "prod", np.maximum: "max", np.minimum: "min"}


@dataclass(frozen=True)
class _Selection:
    view: Traced
    """What the slices, the numbers and the new axes give."""
    picks: Mapping[int, Tensor]
    """The arrays among the indices, by the first of the view's axes that each covers."""
    is_element: bool

    @property
    def mask(self) -> tuple[int, Tensor] | None:
        """The one array among the indices, if it holds bools."""
        pairs = list(self.picks.items())
        return pairs[0] if len(pairs) == 1 and pairs[0][1].dtype == BOOL else None

    def indices(self) -> dict[int, Tensor]:
        """An array of integers for each axis that is picked from."""
        found: dict[int, Tensor] = {}
        for first, picks in self.picks.items():
            if picks.dtype == BOOL:
                found |= enumerate(map(tensor_of, np.nonzero(Traced(picks))), first)
            else:
                found[first] = picks
                _check(picks, self.view.tensor, first)
        return found


def _check(picks: Tensor, x: Tensor, axis: int) -> None:
    TRACE.get().require(movement.index_check(picks, x.shape[axis], f"an array of shape {x.shape}"))


def _is_basic(part: Any) -> bool:
    return part is None or part is ... or isinstance(part, slice)


def _is_number(part: Any) -> bool:
    return isinstance(part, int | np.integer | Size) and not isinstance(part, bool | Traced)


def _is_traced_number(part: Any) -> bool:
    return isinstance(part, Traced) and part.is_scalar and part.dtype.kind in "iu"


def _settled(part: Any) -> Any:
    """An index, as a Python number if it is a traced one that follows from constants alone."""
    return int(part) if _is_traced_number(part) and constant_value(part.tensor.node) is not None else part


def _slice_end(end: Any, size: int) -> Any:
    """One end of a slice. If it is traced, it becomes a size that follows from values."""
    if not _is_traced_number(end := _settled(end)):
        return end
    place = end.astype(np.int64)
    return TRACE.get().measure(tensor_of(np.clip(np.where(place < 0, place + size, place), 0, size)), size)


def _parts(key: Any) -> list[Any]:
    """The indices, with arrays as tensors. Beside an array, a number counts as one too."""
    given = list(map(_settled, key if isinstance(key, tuple) else [key]))
    are_basic = list(map(_is_basic, given))
    if all(is_basic or _is_number(part) for is_basic, part in zip(are_basic, given, strict=True)):
        return given
    as_arrays = (np.empty(0, np.int64) if type(part) is list and not part else part for part in given)
    return [part if is_basic else tensor_of(part) for is_basic, part in zip(are_basic, as_arrays, strict=True)]


def _width(part: Any) -> int:
    """How many of the array's axes an index covers."""
    if isinstance(part, Tensor) and part.dtype == BOOL:
        return part.rank
    return 0 if part is None or part is ... else 1


def _select(a: Traced, key: Any) -> _Selection:
    parts, sizes = _parts(key), iter(enumerate(a.sizes))
    spare, dots = a.ndim - sum(map(_width, parts)), [place for place, part in enumerate(parts) if part is ...]
    if spare < 0 or len(dots) > 1:
        raise GraphError(f"too many indices for an array of shape {a.shape}")
    is_element = not dots and not spare and all(map(_is_number, parts))
    place = dots[0] if dots else len(parts)
    between = (
        dots and not spare and all(any(isinstance(x, Tensor) for x in side) for side in (parts[:place], parts[place:]))
    )
    if between:
        raise GraphError("leave out the dots between two arrays of indices, since they stand for no axis")
    parts[place : place + 1] = [slice(None)] * spare
    runs, shape, picks = dict[int, Run](), list[int](), dict[int, Tensor]()
    for part in parts:
        if isinstance(part, Tensor):
            covered = [next(sizes)[1] for _ in range(_width(part))]
            if part.dtype == BOOL and not ops.is_same_shape(part.shape, covered):
                raise GraphError(f"a mask of shape {part.shape} does not fit axes of the sizes {tuple(covered)}")
            picks[len(shape)] = part if covered else movement.reshape(part, [1])
            shape += covered or [1]
        elif part is None:
            shape.append(1)
        elif isinstance(part, slice):
            axis, size = next(sizes)
            ends = part.start, part.stop
            if part.step is None or part.step > 0:
                ends = _slice_end(part.start, size), _slice_end(part.stop, size)
            runs[axis] = sliced(size, *ends, part.step)
            shape.append(runs[axis].count)
        else:
            axis, size = next(sizes)
            runs[axis] = movement.one_place(size, as_size(part))
    view = a.through(slicing(runs), is_dense=_has_no_gaps(runs, a.sizes)).through(reshaping(shape))
    return _Selection(view, picks, is_element)


def _has_no_gaps(runs: Mapping[int, Run], sizes: Sequence[int]) -> bool:
    cut = [axis for axis, run in runs.items() if run != Run(0, sizes[axis])]
    before = (runs[axis].count if axis in runs else sizes[axis] for axis in range(max(cut, default=0)))
    return all(count == 1 for count in before) and all(runs[axis].step == 1 for axis in cut)


@REAL.translates("getitem")
def _get(a: Traced, key: Any) -> Traced:
    selection = _select(a, key)
    x = selection.view.tensor
    if not selection.picks:
        return Traced(x) if selection.is_element else selection.view
    given = key if isinstance(key, tuple) else (key,)
    if all(_is_basic(part) or _is_number(part) or _is_traced_number(part) for part in given):
        return _view_at(selection, has_dots=any(part is ... for part in given))
    if found := selection.mask:
        first, mask = found
        rows = Tensor(x.node, (*x.shape[:first], mask.node.size, *x.shape[first + mask.rank :]))
        result = Traced(movement.gather(rows, true_places(mask, TRACE.get().measure), first))
    else:
        result = Traced(_picked(x, selection.indices()))
    result.is_ordered = list(selection.picks) == [0]
    return result


def _view_at(selection: _Selection, has_dots: bool) -> Traced:
    """Numbers give a view, as in NumPy, even if their values are only known at run time."""
    indices = selection.indices()
    lens = Lens(lambda x: _picked(x, indices), lambda x, part: scatters.put(x, indices, part, None))
    view = selection.view.through(lens, is_dense=list(indices) == list(range(len(indices))))
    return view if view.ndim or has_dots else Traced(view.tensor)


def _picked(x: Tensor, indices: Mapping[int, Tensor]) -> Tensor:
    """The axes of the indices take the place of those that they index if these are neighbours, and else come first."""
    if len(indices) == 1:
        ((axis, picks),) = indices.items()
        return movement.gather(x, picks, axis)
    common = ops.broadcast_shape(*(each.shape for each in indices.values()))
    first = min(indices) if max(indices) - min(indices) < len(indices) else 0
    others = [size for axis, size in enumerate(x.shape) if axis not in indices]

    def element(*i: Expr) -> Expr:
        own, rest = i[first : first + len(common)], iter((*i[:first], *i[first + len(common) :]))
        picked = {axis: movement.wrapped(ops.broadcast_at(each, own), x.shape[axis]) for axis, each in indices.items()}
        return at(x, *(picked[axis] if axis in picked else next(rest) for axis in range(x.rank)))

    return loops((*others[:first], *common, *others[first:]), element)


@REAL.translates("setitem")
def _set(a: Traced, key: Any, value: Any, combine: str | None = None) -> None:
    selection, values = _select(a, key), tensor_of(value, a.dtype)
    x = selection.view.tensor
    if (found := selection.mask) and not combine:
        new, checks = scatters.put_where(x, found[1], values, found[0])
        for check in checks:
            TRACE.get().require(check)
    elif selection.picks:
        new = scatters.put(x, selection.indices(), values, combine)
    else:
        new = movement.broadcast_to(scatters.without_leading_ones(values, x.rank), x.shape)
        new = ops.combined(combine, x, new) if combine else new
    if new.node is not x.node:
        memory.write(selection.view.lenses, new)


@REAL.translates("at of a ufunc")
def _at(ufunc: np.ufunc, a: Any, indices: Any, b: Any = None) -> None:
    if not isinstance(a, Traced):
        raise UnknownValuesError(NOT_CHANGEABLE)
    if a.dtype.kind in "biu" and common_type(a, b).kind == "f":
        raise GraphError(f"numpy.{ufunc.__name__}.at cannot be traced with floats on an array of {a.dtype}")
    if ufunc is np.subtract:
        ufunc, b = np.add, -lift(b).astype(a.dtype)
    if ufunc not in _COMBINATIONS:
        raise GraphError(f"numpy.{ufunc.__name__}.at cannot be traced")
    _set(a, indices, b, _COMBINATIONS[ufunc])


@REAL.translates("take")
def _take(a: Any, indices: Any, axis: int | None = None, mode: str = "raise") -> Traced:
    """Unlike an index between brackets, it reads bools as the numbers 0 and 1."""
    x = movement.reshape(tensor_of(a), [-1]) if axis is None else tensor_of(a)
    axis = ops.axis_of(axis or 0, x.rank)
    if mode != "raise":
        indices = np.clip(lift(indices), 0, x.shape[axis] - 1) if mode == "clip" else lift(indices) % x.shape[axis]
    picks = tensor_of(indices)
    picks = ops.convert(picks, INT64) if picks.dtype == BOOL else picks
    result = movement.gather(x, picks, axis)
    _check(picks, x, axis)
    return Traced(result)


@REAL.translates("take_along_axis")
def _take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Traced:
    x, picks = tensor_of(np.ravel(arr) if axis is None else arr), tensor_of(indices)
    axis = ops.axis_of(axis or 0, x.rank)
    others = ops.broadcast_shape(*((*each.shape[:axis], 1, *each.shape[axis + 1 :]) for each in (x, picks)))
    x, picks = (movement.broadcast_to(z, (*others[:axis], z.shape[axis], *others[axis + 1 :])) for z in (x, picks))
    result = movement.gather_elements(x, picks, axis)
    _check(picks, x, axis)
    return Traced(result)


def counting(size: int) -> Any:
    """`np.arange`, for a size that may vary."""
    return Traced(loops([size], lambda i: i))


@COMPOSITE.translates("put_along_axis")
def _put_along_axis(arr: Any, indices: Any, values: Any, axis: int) -> None:
    key = [counting(size)[(..., *[None] * (arr.ndim - 1 - each))] for each, size in enumerate(arr.sizes)]
    key[axis] = indices
    arr[tuple(key)] = values


@COMPOSITE.translates("put")
def _put(a: Any, ind: Any, v: Any) -> None:
    places, flat = lift(ind).ravel(), a.flatten()
    flat[places] = _repeated(v, places.size)
    a[...] = flat.reshape(a.shape)


@COMPOSITE.translates("putmask")
def _put_mask(a: Any, mask: Any, values: Any) -> None:
    a[...] = np.where(lift(mask).reshape(a.shape), _repeated(values, a.size).reshape(a.shape).astype(a.dtype), a)


def _repeated(values: Any, count: int) -> Any:
    """So many of the values, which start again when they run out."""
    flat = lift(values).ravel()
    return flat[counting(plain(count)) % flat.size]


@COMPOSITE.translates("choose")
def _choose(a: Any, choices: Any) -> Any:
    picks, *spread = np.broadcast_arrays(lift(a), *map(lift, choices))
    return np.take_along_axis(np.stack(spread), picks[None], 0)[0]


@COMPOSITE.translates("fill_diagonal")
def _fill_diagonal(a: Any, val: Any) -> None:
    a[(counting(min(a.sizes)),) * a.ndim] = val


@COMPOSITE.translates("copyto")
def _copy_to(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    stored(dst, lift(src).astype(common_type(dst, src)), where, casting)
