"""One ATen operation as its translator sees it, and the table of translators."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch.utils import _pytree

from tilewright.ir.dtypes import F32, INT64, UINT8, DType
from tilewright.ir.errors import Error, UnsupportedError
from tilewright.ir.graph import Check, Tensor
from tilewright.ir.size_values import tensor_of_sizes
from tilewright.ir.sizes import Dim, Size, UndecidedError, is_fixed, symbols_in

from ..model_source import MALFORMED
from ..ops import elementwise
from ..translators import Translators
from .tensors import dtype_of, stand_in
from .variables import SizesNeededError, follows_from_sizes, is_size, names_in, size_of


@dataclass(frozen=True)
class Operation:
    node: Any
    """Its node in the captured graph."""
    checks: list[Check]
    """The checks of the graph that is being built. A translator may add to them."""

    @property
    def name(self) -> str:
        return name_of(self.node.target)

    @property
    def example(self) -> Any:
        """A fake tensor like its first result."""
        value = self.node.meta["val"]
        return value[0] if isinstance(value, tuple | list) else value

    @property
    def dtype(self) -> DType:
        return dtype_of(self.example.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(size_of, self.example.shape))

    def require_fixed(self, *sizes: Dim) -> None:
        """Have the graph compiled for each value of these sizes, which the operator needs ahead."""
        if symbols := symbols_in(*sizes):
            raise SizesNeededError(f"{self.name} needs the size {symbols[0]} at compile time", map(str, symbols))

    def wants(self, result: int) -> bool:
        """Whether anything reads this one of its several results."""
        return any(user.target is operator.getitem and user.args[1] == result for user in self.node.users)


Translator: TypeAlias = Callable[..., Tensor | Sequence[Tensor]]
"""It takes the operation, then the arguments of the operator's schema in order, with their defaults filled in."""

TRANSLATORS = Translators[Translator]()
translates = TRANSLATORS.translates

TAKE_RUN_TIME_FLOATS: set[str] = set()
"""The operators whose translators accept a tensor with no axes wherever they accept a Python number."""


class ConstantNeededError(UnsupportedError):
    """An operator was given a Python float at run time, and its translator needs the value at compile time."""


def name_of(op: Any) -> str:
    """An operator's name, without the namespace `aten` or an overload."""
    return str(op.overloadpacket.__name__ if getattr(op, "namespace", "") == "aten" else op)


def is_python_number(node: Any) -> bool:
    return isinstance(node.meta.get("val"), torch.SymFloat | torch.SymInt | torch.SymBool)


def convert(x: Tensor, dtype: DType) -> Tensor:
    """As `Tensor.to` converts, also where a float is beyond an integer type's range."""
    if x.dtype.is_real and dtype == UINT8:  # PyTorch goes through int64, so that negative values wrap everywhere.
        x = elementwise.convert_as_in_c(x, INT64)
    if dtype.kind == "half" and x.dtype != dtype:  # PyTorch reaches a half through f32, and so may round twice.
        x = elementwise.convert(x, F32)
    return elementwise.convert_as_in_c(x, dtype)


def as_operand(number: Tensor | float, dtype: DType) -> Tensor:
    """A Python number, whether it is a constant or is given at run time, as a tensor with no axes."""
    return convert(number, dtype) if isinstance(number, Tensor) else elementwise.scalar(number, dtype)


def translate(node: Any, value_of: Callable[[Any], Any], checks: list[Check]) -> Any:
    """A node's tensor, or its list of them. Raises `UnsupportedError` with the reason if there is none."""
    if node.target is operator.getitem:
        return value_of(node.args[0])[node.args[1]]
    operation, label = Operation(node, checks), str(getattr(node.target, "overloadpacket", node.target))
    if operation.name not in TRANSLATORS:
        raise UnsupportedError(label)
    numbers = [each.meta["val"] for each in node.all_input_nodes if is_python_number(each)]
    takes_numbers = operation.name in TAKE_RUN_TIME_FLOATS
    for number in numbers:
        if (
            follows_from_sizes(number)
            and not is_size(number)
            and not (takes_numbers and isinstance(number, torch.SymFloat))
        ):
            raise SizesNeededError(f"{label} needs its numbers at compile time", names_in(number))
        if not takes_numbers and not is_size(number):
            raise ConstantNeededError(f"{label} (it needs its numbers at compile time)")
    given = [
        node.args[place] if place < len(node.args) else node.kwargs.get(parameter.name, parameter.default_value)
        for place, parameter in enumerate(node.target._schema.arguments)
    ]
    try:
        arguments = torch.fx.node.map_arg(
            given, lambda x: size_of(x.meta["val"]) if is_size(x.meta.get("val")) else value_of(x)
        )
        if takes_numbers:
            arguments = [tensor_of_sizes([x], ()) if isinstance(x, Size) else x for x in arguments]
        results = TRANSLATORS[operation.name](operation, *arguments)
        if isinstance(results, Tensor):
            return _like(results, node.meta["val"])
        return [_like(result, example) for result, example in zip(results, node.meta["val"], strict=False)]
    except SizesNeededError:
        raise
    except (Error, *MALFORMED) as error:
        if not isinstance(error, UnsupportedError) and (names := _likely_obstacles(node)):
            raise SizesNeededError(f"{label} cannot take sizes that vary ({error})", names) from None
        raise UnsupportedError(f"{label} ({error})") from None


def _likely_obstacles(node: Any) -> set[str]:
    """The symbols that a node uses. One that only counts a batch is left out, unless there is no other."""
    values = _pytree.tree_leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)])
    shapes = [list(each.shape) for each in values if torch.is_tensor(each)]
    return names_in([shape[1:] for shape in shapes]) or names_in([*shapes, *values])


def _like(result: Tensor, example: Any) -> Tensor:
    """A translator's result in the type that PyTorch gives it."""
    wanted = stand_in(example)
    if not is_fixed(*result.shape, *wanted.shape) and not elementwise.is_same_shape(result.shape, wanted.shape):
        raise UndecidedError(f"it gives {result} for {wanted}")
    if result.shape != wanted.shape:
        raise UnsupportedError(f"this form gives {wanted}")
    return convert(result, wanted.dtype)
