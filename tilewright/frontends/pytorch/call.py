"""One ATen call as its translator sees it, the table of translators, and PyTorch's tensors as NumPy's."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch

from tilewright.ir.dtypes import BF16, DTYPES, Array, DType
from tilewright.ir.errors import Error, UnsupportedError
from tilewright.ir.graph import Check, Tensor

from ..models import MALFORMED
from ..ops.elementwise import convert
from ..translators import Translators

_DTYPES = {getattr(torch, each.numpy_name): each for each in DTYPES.values()}


def dtype_of(dtype: Any) -> DType:
    if dtype not in _DTYPES:
        raise UnsupportedError(f"the type {dtype} is not supported")
    return _DTYPES[dtype]


def stand_in(example: Any) -> Tensor:
    """An input like a real tensor, or a fake one."""
    if not isinstance(example, torch.Tensor):
        raise UnsupportedError(f"a value of type {type(example).__name__} is not known at compile time")
    if example.device.type != "cpu" or example.layout != torch.strided or example.is_nested:
        raise UnsupportedError("only dense tensors on the CPU are supported")
    if not all(isinstance(size, int) for size in example.shape):
        raise UnsupportedError("its shape depends on values")
    return Tensor.input(tuple(example.shape), dtype_of(example.dtype))


def as_array(tensor: Any) -> Array:
    """It shares the tensor's memory."""
    tensor = tensor.detach().resolve_neg() if tensor.requires_grad or tensor.is_neg() else tensor
    array: Array = (
        tensor.view(torch.int16).numpy().view(BF16.numpy) if tensor.dtype == torch.bfloat16 else tensor.numpy()
    )
    return array


def as_tensor(array: Array) -> Any:
    if array.dtype.kind == "V":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


@dataclass(frozen=True)
class Call:
    node: Any
    checks: list[Check]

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
        return tuple(self.example.shape)

    def wants(self, result: int) -> bool:
        return any(user.target is operator.getitem and user.args[1] == result for user in self.node.users)


Translator: TypeAlias = Callable[..., Tensor | Sequence[Tensor]]
"""It takes the call, then the arguments of the operator's schema in order, with their defaults filled in."""

TRANSLATORS = Translators[Translator]()
translates = TRANSLATORS.translates


def name_of(op: Any) -> str:
    """Without the namespace `aten` or an overload."""
    return str(op.overloadpacket.__name__ if getattr(op, "namespace", "") == "aten" else op)


def translate(node: Any, value_of: Callable[[Any], Any], checks: list[Check]) -> Any:
    """A node's tensor, or its list of them. Raises `UnsupportedError` with the reason if there is none."""
    if node.target is operator.getitem:
        return value_of(node.args[0])[node.args[1]]
    if name_of(node.target) not in TRANSLATORS:
        raise UnsupportedError(str(getattr(node.target, "overloadpacket", node.target)))
    arguments = [
        node.args[place] if place < len(node.args) else node.kwargs.get(each.name, each.default_value)
        for place, each in enumerate(node.target._schema.arguments)
    ]
    try:
        given = TRANSLATORS[name_of(node.target)](Call(node, checks), *torch.fx.node.map_arg(arguments, value_of))
        if isinstance(given, Tensor):
            return _like(given, node.meta["val"])
        return [_like(*each) for each in zip(given, node.meta["val"], strict=False)]
    except (Error, *MALFORMED) as error:
        raise UnsupportedError(f"{node.target.overloadpacket} ({error})") from None


def _like(result: Tensor, example: Any) -> Tensor:
    wanted = stand_in(example)
    if result.shape != wanted.shape:
        raise UnsupportedError(f"this form gives {wanted}")
    return convert(result, wanted.dtype)
