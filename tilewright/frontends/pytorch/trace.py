"""A graph of Dynamo's, traced into core ATen for one call and for the others that its symbols stand for."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tilewright.ir.assumptions import Assumptions, assuming

from .call_sizes import CallSizes
from .capture import capture, changed_inputs
from .dynamo import is_safe_to_repeat
from .floats import Floats
from .partition import Partition
from .variables import SizesNeededError, Variables


@dataclass(frozen=True)
class Trace:
    captured: Any
    places: Sequence[int]
    """The places, among the arguments of Dynamo's graph, of the tensors that the captured graph takes."""
    variables: Variables

    @staticmethod
    def of(graph: Any, arguments: Sequence[Any], floats: Floats, sizes: CallSizes) -> "Trace":
        variables = Variables()
        traced = sizes.for_tracing(floats.for_tracing(arguments), variables)
        places = [place for place, each in enumerate(traced) if isinstance(each, torch.Tensor)]
        integers = [place for place, each in enumerate(traced) if isinstance(each, torch.SymInt)]

        def call_with(*given: Any) -> Any:
            replaced = dict(zip((*places, *integers), given, strict=False))
            return graph(*(replaced.get(place, each) for place, each in enumerate(traced)))

        captured = capture(
            call_with, [*(traced[place] for place in (*places, *integers)), *variables.integers.values()]
        )
        variables.narrow()
        return Trace(captured, places, variables)

    @property
    def changed(self) -> list[int]:
        """The places of the arguments that the graph changes."""
        return [self.places[index] for index in changed_inputs(self.captured)]

    @property
    def is_safe_to_repeat(self) -> bool:
        return is_safe_to_repeat(self.captured)

    def partition(self, weights: Mapping[int, Any]) -> Partition:
        """`weights` are the arguments that count as constants, by their places."""
        constants = {index: weights[place] for index, place in enumerate(self.places) if place in weights}
        while True:
            try:
                with assuming(assumptions := Assumptions()):
                    return Partition(self.captured, constants, list(self.variables.integers))
            except SizesNeededError:
                if not self.variables.adopt(assumptions.proposed):
                    raise

    def guard(self) -> Callable[[Sequence[int]], bool]:
        return self.variables.guard()
