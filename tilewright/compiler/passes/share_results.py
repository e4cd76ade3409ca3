"""Compute each common subexpression once."""

from tilewright.ir.graph import Graph, Node

_SMALL = 1024
"""Constants up to so many bytes are compared by value. Larger ones are seldom written twice."""


def share_results(graph: Graph) -> Graph:
    known: dict[object, Node] = {}

    def identity(node: Node) -> object:
        return (node.dtype, node.value.tobytes()) if node.value is not None and node.nbytes <= _SMALL else node

    return graph.rewrite(lambda node, _: known.setdefault((node.workload, *map(identity, node.inputs)), node))
