"""The arrays that a model writes to: those given as `out=`, and the inputs that it changes in place."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tilewright.ir.dtypes import Array
from tilewright.ir.errors import OperandError, quote
from tilewright.ir.operand import Operand

from .operands import checked_destination, overlap


def destinations(
    model: str, outputs: Sequence[Operand], out: object, inputs: Mapping[str, Array], in_place: Mapping[str, str]
) -> dict[str, Array]:
    """Check `out`, and give its arrays by the names of their outputs. A result that it leaves out is missing there.

    An output that is listed in `in_place` may be given the very array of its input.
    """
    given = by_name(model, [each.name for each in outputs], out)
    arrays = {
        each.name: checked_destination(model, each, given[each.name], f"out for {each.name}")
        for each in outputs
        if given.get(each.name) is not None
    }
    updated = {old for new, old in in_place.items() if new in arrays and _is_same(arrays[new], inputs[old])}
    _refuse_overlaps(model, arrays, {name: array for name, array in inputs.items() if name not in updated})
    return arrays


def updated_inputs(
    model: str, inputs: Sequence[Operand], names: Sequence[str], arrays: Sequence[object]
) -> dict[str, Array]:
    """Check the inputs with these names. They must be writeable, and share no memory with the others."""
    given = dict(zip(inputs, arrays, strict=True))
    written = {x.name: checked_destination(model, x, array, x.name) for x, array in given.items() if x.name in names}
    others = {x.name: array for x, array in given.items() if x.name not in names and isinstance(array, np.ndarray)}
    _refuse_overlaps(model, written, others, "the changed input")
    return written


def _is_same(x: Array, y: Array) -> bool:
    return x is y or (x.shape, x.strides, byte_bounds(x)) == (y.shape, y.strides, byte_bounds(y))


def by_name(model: str, names: Sequence[str], out: object) -> Mapping[str, object]:
    gives = f"{model} gives the result{'s' * (len(names) > 1)} {', '.join(names)}"
    if isinstance(out, Mapping):
        if unknown := [name for name in out if name not in names]:
            raise OperandError(f"{gives}, but out has {quote(unknown[0])}")
        return out
    listed = out if isinstance(out, tuple | list) else [out]
    if len(listed) != len(names):
        raise OperandError(f"{gives}, but out has {len(listed)}; pass an array or None for each, or a dict by name")
    return dict(zip(names, listed, strict=True))


def _refuse_overlaps(
    model: str, written: Mapping[str, Array], read: Mapping[str, Array], role: str = "out for"
) -> None:
    """A decoder has hundreds of arrays, so only those whose spans of memory meet are compared."""
    arrays = [(f"{role} {name}", array) for name, array in written.items()]
    arrays += [(f"the input {name}", array) for name, array in read.items()]
    spans = sorted((*byte_bounds(array), place) for place, (_, array) in enumerate(arrays) if array.size)
    unfinished: list[tuple[int, int]] = []
    for start, stop, place in spans:
        unfinished = [(end, other) for end, other in unfinished if end > start]
        for first, second in (sorted((place, other)) for _, other in unfinished):
            if first < len(written) and overlap(arrays[first][1], arrays[second][1]):
                raise OperandError(f"{arrays[first][0]} of {model} overlaps {arrays[second][0]}; pass a separate array")
        unfinished.append((stop, place))
