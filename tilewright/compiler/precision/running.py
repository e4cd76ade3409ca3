"""Running a graph on samples, to learn what values it computes."""

from collections.abc import Iterator, Sequence

from tilewright.database.store import Store
from tilewright.ir.dtypes import Array
from tilewright.ir.errors import OperandError
from tilewright.ir.graph import Graph
from tilewright.schedules.key import Setting

from ..lookup import look_up
from ..model import Model
from ..offload import model_for
from ..pipeline import optimise
from ..program import Program, keys_of
from .distance import as_tuple
from .samples import Sample


def untuned_model(graph: Graph) -> Model:
    """One thread of this machine runs the default schedules, so that every run agrees."""
    graph, setting = optimise(graph), Setting.resolve(threads=1)
    with Store.in_memory() as store:
        choices = {workload: look_up(store, key) for workload, key in keys_of(graph, setting, True).items()}
    return model_for(Program(graph, choices, setting), "the model")


def run_exactly(graph: Graph, samples: Sequence[Sample]) -> Iterator[tuple[Array, ...]]:
    """Each sample's results."""
    model = untuned_model(graph)
    for sample in samples:
        arrays = sample.inputs_of(graph).values()
        try:
            results = model(*arrays)
        except OperandError as error:
            raise sample.refusal(error) from None
        yield as_tuple(results)
