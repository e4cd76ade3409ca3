"""Compute each common subexpression once."""

from tilewright.ir.graph import Graph, Node

_SMALL = 1024
"""Constants of up to this many bytes are compared by value. Larger ones are seldom repeated, so identity decides."""


def share_results(graph: Graph) -> Graph:
    known: dict[object, Node] = {}

    def identity(node: Node) -> object:
        if node.value is not None and node.nbytes <= _SMALL:
            return node.dtype, node.value.tobytes()
        return node

    def first_like(node: Node, _: object) -> Node:
        computation = (node.workload, *map(identity, node.inputs))
        return known.setdefault(computation, node)

    return graph.rewrite(first_like)
