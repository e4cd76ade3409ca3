"""All that keeps a model from compiling whole, gathered into one error."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tilewright.ir.errors import GraphError, UnsupportedError, quote

from .functions import Functions, graphs_of, name_of, schema_of
from .node import TRANSLATORS, operator_of

NO_TRANSLATOR = "this operator is not supported"

_MAX_NAMES = 20
_BLOCKED_LAYOUTS = "com.microsoft.nchwc"


class LackingError(UnsupportedError, GraphError):
    def __init__(self, message: str, lacking: "Lacking | None" = None) -> None:
        super().__init__(message)
        self.lacking = lacking or Lacking()


@dataclass
class Lacking:
    nodes: dict[tuple[str, str], dict[str, None]] = field(default_factory=dict)
    """The names of the nodes, by their operator and the reason."""

    def __bool__(self) -> bool:
        return bool(self.nodes)

    @staticmethod
    def operators_in(nodes: Sequence[Any], functions: Functions, opset: int) -> "Lacking":
        """The operators that we do not have in any form. This needs no shapes."""
        missing, waiting, uncalled = Lacking(), list(nodes), dict(functions)
        for node in waiting:
            waiting += [each for graph in graphs_of(node) for each in graph.node]
            if name_of(node) in functions:
                waiting += uncalled.pop(name_of(node)).node if name_of(node) in uncalled else []
            elif operator_of(node) not in TRANSLATORS and not schema_of(operator_of(node), opset):
                missing.add(node, NO_TRANSLATOR)
        return missing

    def add(self, node: Any, reason: str) -> None:
        names = self.nodes.setdefault((quote(operator_of(node))[1:-1], reason), {})
        names[quote(node.name or next(iter(node.output), ""))] = None

    def include(self, other: "Lacking") -> None:
        for key, names in other.nodes.items():
            self.nodes.setdefault(key, {}).update(names)

    def error(self) -> LackingError:
        ((operator, reason), names), *others = self.nodes.items()
        if not others and len(names) == 1 and reason != NO_TRANSLATOR:
            remedy = "If the node is valid, ONNX Runtime runs it with fallback=True or --fallback"
            return LackingError(f"the {operator} node {next(iter(names))}: {reason}. {remedy}", self)
        listed = "; ".join(_entry(operator, reason, list(names)) for (operator, reason), names in self.nodes.items())
        remedy = "With fallback=True or --fallback, ONNX Runtime runs them"
        if any(operator.startswith(_BLOCKED_LAYOUTS) for operator, _ in self.nodes):
            remedy += ". The nchwc operators suit one processor; optimise the file only up to ORT_ENABLE_EXTENDED"
        return LackingError(f"these operators are not supported: {listed}. {remedy}", self)


def _entry(operator: str, reason: str, names: Sequence[str]) -> str:
    more = f" and {len(names) - _MAX_NAMES} more" if len(names) > _MAX_NAMES else ""
    why = "" if reason == NO_TRANSLATOR else f": {reason}"
    return f"{operator} (node{'s' * (len(names) > 1)} {', '.join(names[:_MAX_NAMES])}{more}{why})"
