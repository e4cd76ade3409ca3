"""Mark the integer contractions whose constant weights are small enough for sums of 16 bits."""

from dataclasses import replace

from tilewright.ir.contracting import Contracting
from tilewright.ir.graph import Graph, Node
from tilewright.ir.short_sums import RUNS, find_outliers, most_outliers, weights_in_words

_OUTLIER_COST = 250
"""What an outlier costs, in the instructions that `_cost` counts. It takes a whole vector, and a loop of its own."""


def shorten_sums(graph: Graph) -> Graph:
    """Layers that have one workload get one length of run, so that they still share their kernel."""
    layers: dict[Contracting, list[Node]] = {}
    for node in graph.steps:
        if isinstance(workload := node.workload, Contracting) and workload.takes_short_sums:
            layers.setdefault(workload, []).append(node.inputs[1])
    runs = {workload: _best_run(workload, weights) for workload, weights in layers.items()}

    def mark(node: Node, _: object) -> Node | None:
        workload = node.workload
        if not isinstance(workload, Contracting) or not (run := runs.get(workload)) or run == workload.short_sums:
            return None
        return replace(node, workload=replace(workload, short_sums=run))

    return graph.rewrite(mark)


def _best_run(workload: Contracting, weights: list[Node]) -> int:
    """The run that is fastest for all these weights together, or 0 if some have too many outliers for any."""
    contraction = workload.contraction()
    words = [weights_in_words(contraction, each.value) for each in dict.fromkeys(weights) if each.value is not None]
    best, least = 0, float("inf")
    for run in RUNS:
        counts = [len(find_outliers(each, run)[0]) for each in words]
        cost = _cost(run, sum(counts) / sum(each.size for each in words))
        if max(counts) > most_outliers(words[0].size) or cost >= least:
            break
        best, least = run, cost
    return best


def _cost(run: int, share_of_outliers: float) -> float:
    """The instructions for one vector of products: a multiply, an addition, and a share of widening the run's sum."""
    return 2 + 2 / run + _OUTLIER_COST * share_of_outliers
