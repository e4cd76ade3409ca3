"""Let a matrix product read a transposed operand where it lies."""

from dataclasses import replace
from typing import Any

from tilewright.ir.graph import Graph, Node
from tilewright.ir.matmul import Matmul

from .inlining import as_transpose


def absorb_transposes(graph: Graph) -> Graph:
    def absorb(node: Node, _: object) -> Node | None:
        if not isinstance(workload := node.workload, Matmul):
            return None
        inputs = list(node.inputs)
        for place, flag in enumerate(("ta", "tb")):
            shape = (workload.batch, *workload.inputs[place].shape[-2:])
            found = as_transpose(inputs[place], shape)
            if found and [each for each in found[1] if shape[each] > 1] == [
                each for each in (0, 2, 1) if shape[each] > 1
            ]:
                flipped: dict[str, Any] = {flag: not getattr(workload, flag)}
                workload, inputs[place] = replace(workload, **flipped), found[0].node
        return Node.of(workload, *inputs) if workload is not node.workload else None

    return graph.rewrite(absorb)
