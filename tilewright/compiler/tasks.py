"""The workloads that the compiler will ask for, given some sources. These are the tuner's tasks."""

from collections.abc import Callable, Iterable, Mapping

from tilewright.frontends.models import PLAIN, Reading, Shapes
from tilewright.frontends.sources import ModelGraph, WorkloadSource, open_sources
from tilewright.frontends.tally import Tally
from tilewright.ir.allowance import EXACT, Allowance
from tilewright.ir.graph import Graph

from .pipeline import optimise


def read_sources(
    sources: WorkloadSource | Iterable[WorkloadSource],
    shapes: Shapes | None = None,
    inputs: object = None,
    constants: Mapping[str, object] | None = None,
    allowance: Allowance = EXACT,
    passes: Callable[[Graph], Graph] = optimise,
    reading: Reading = PLAIN,
) -> Tally:
    """Count the workloads of all the sources. Those of a model are the steps that its graph has after the passes."""
    return tally_of(open_sources(sources, shapes, inputs, constants, reading), allowance, passes)


def tally_of(contents: Iterable[ModelGraph | Tally], allowance: Allowance, passes: Callable[[Graph], Graph]) -> Tally:
    tally = Tally()
    for content in contents:
        if isinstance(content, ModelGraph):
            tally.add_model(content.source, allowance.graph(passes(content.graph)))
        else:
            tally.include(content, allowance)
    return tally
