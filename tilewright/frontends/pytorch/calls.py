"""A compiled model as a function of PyTorch's tensors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from tilewright.ir.errors import OperandError
from tilewright.ir.graph import Tensor
from tilewright.ir.sizes import Dim, value_of

from .eager import InputError
from .tensors import torch_dtype


@dataclass(frozen=True)
class Compiled:
    """What the front end needs of a compiled model."""

    run: Callable[[Sequence[int], Mapping[str, int]], None]
    """It takes the addresses of the inputs and then of the outputs, and the symbols' values by name."""
    in_place: Mapping[str, str]
    """For each output that may be written over an input, that input."""
    device: Any = "cpu"
    """Where its arrays lie."""


@dataclass(frozen=True)
class Crossing:
    """A model takes and gives dense arrays, so each tensor crosses with its axes in the order in which it lies."""

    stored: Tensor
    order: Sequence[int]
    """Which of the PyTorch tensor's axes each axis of `stored` is."""

    @property
    def is_plain(self) -> bool:
        return list(self.order) == sorted(self.order)


_Form: TypeAlias = tuple[tuple[Dim, ...], tuple[Dim, ...], Any]
"""A result's shape, strides and type."""


def model_function(
    model: Compiled,
    symbols: Sequence[str],
    inputs: Sequence[Crossing],
    carriers: int,
    outputs: Sequence[Crossing],
    overwritten: Mapping[int, int],
) -> Callable[..., list[Any]]:
    """A function of the symbols' values and of the inputs. `overwritten` gives the input that an output is stored in.

    The model also has `carriers` further inputs, which have no elements.

    Dynamo has checked every shape and type. A step of a decoder passes hundreds of tensors of only a few shapes, so the
    work for each tensor is kept small.
    """
    permuted = [(place, tuple(each.order)) for place, each in enumerate(inputs) if not each.is_plain]
    forms = list(dict.fromkeys(map(_form, outputs)))
    made = [(overwritten.get(place), forms.index(_form(each))) for place, each in enumerate(outputs)]
    empties = [0] * carriers

    def tilewright(values: Sequence[int], *given: Any) -> list[Any]:
        sizes = dict(zip(symbols, values, strict=True))
        tensors = list(given)
        for place, order in permuted:
            tensors[place] = tensors[place].permute(order)
        tensors = [x if x.is_contiguous() and not x.is_neg() else x.resolve_neg().contiguous() for x in tensors]
        layouts = [(_at(shape, sizes), _at(strides, sizes), dtype) for shape, strides, dtype in forms]
        results = [_blank(*layouts[form], model.device) if place is None else tensors[place] for place, form in made]
        try:
            model.run([*map(_address, tensors), *empties, *map(_address, results)], sizes)
        except OperandError as error:
            raise InputError(str(error)) from None
        for output, place in overwritten.items():
            if tensors[place] is not given[place]:
                results[output] = given[place].copy_(tensors[place])
        if overwritten:
            torch.autograd.graph.increment_version([given[place] for place in overwritten.values()])
        return results

    return tilewright


_address = torch.Tensor.data_ptr


def _blank(shape: Sequence[int], strides: Sequence[int], dtype: Any, device: Any) -> Any:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def _form(result: Crossing) -> _Form:
    stored = result.stored.operand("")
    places = [result.order.index(axis) for axis in range(len(result.order))]
    return tuple(stored.shape[x] for x in places), tuple(stored.strides[x] for x in places), torch_dtype(stored.dtype)


def _at(numbers: Sequence[Dim], sizes: Mapping[str, int]) -> list[int]:
    return [value_of(each, sizes) for each in numbers]
