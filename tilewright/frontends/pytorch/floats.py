"""The Python floats among a graph's arguments. Dynamo passes one that may vary as an f64 tensor with no axes."""

from array import array
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch

from .dynamo import is_dynamic_by_request


class Floats:
    """Decides which floats are constants of the compiled code, and which are read on each call."""

    def __init__(self, placeholders: Sequence[Any], examples: Sequence[Any]) -> None:
        self._first = {
            place: repr(example.item())
            for place, (node, example) in enumerate(zip(placeholders, examples, strict=True))
            if _is_float(node, example)
        }
        self._may_vary = {place for place in self._first if not _is_fixed_by_dynamo(placeholders[place])}
        # Dynamo passes a float once it has seen two values of it. Under `dynamic=True` it passes them all, also a
        # module's fixed scales, so each is then a constant until it changes.
        self._varying = set() if is_dynamic_by_request() else set(self._may_vary)
        self._latest: tuple[bytes | None, str] = (None, "")

    def constants(self, arguments: Sequence[Any]) -> Hashable:
        """The values that the compiled code must have been made for. This also notes which floats have changed."""
        # A decoder has hundreds, which hardly ever change. Comparing their bytes tells NaN and -0.0 apart as well.
        seen = array("d", map(torch.Tensor.item, map(arguments.__getitem__, self._first))).tobytes()
        last_seen, key = self._latest
        if seen != last_seen:
            values = dict(zip(self._first, map(repr, array("d", seen)), strict=True))
            self._varying |= {place for place, value in values.items() if value != self._first[place]} & self._may_vary
            key = repr([item for item in values.items() if item[0] not in self._varying])
            self._latest = seen, key
        return key

    @property
    def any_vary(self) -> bool:
        return bool(self._varying)

    def fix_all(self) -> None:
        """From now on every float is a constant, because some operator needs a value at compile time."""
        self._may_vary, self._varying = set(), set()
        self._latest = (None, "")

    def for_tracing(self, arguments: Sequence[Any]) -> list[Any]:
        """The arguments, with each constant as a NumPy scalar, whose `item` gives a plain float while tracing."""
        constants = self._first.keys() - self._varying
        return [np.float64(x.item()) if place in constants else x for place, x in enumerate(arguments)]


def _is_float(node: Any, example: Any) -> bool:
    is_wrapped = isinstance(example, torch.Tensor) and example.dtype == torch.float64 and example.is_cpu
    return is_wrapped and {user.target for user in node.users} == {"item"}


def _is_fixed_by_dynamo(node: Any) -> bool:
    """Whether the graph is only valid for one value, because an operator needed it while Dynamo was tracing."""
    value = next(iter(node.users)).meta.get("example_value")
    return not isinstance(value, torch.SymFloat) or bool(value.node.expr.is_number)
