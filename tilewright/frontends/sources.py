"""Telling sources apart: a spec, a built-in suite, a file of shapes, a model, or a user's kernel."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from tilewright.ir.errors import SpecError
from tilewright.ir.graph import Graph
from tilewright.ir.spec import OPERATORS, parse_spec
from tilewright.ir.workload import Workload

from .kernels import is_kernel, kernel_workload
from .lists.reader import read_shape_list
from .models import PLAIN, ModelSource, Reading, Shapes, is_model, open_model, shapes_for
from .suites import suite
from .tally import Tally

WorkloadSource: TypeAlias = str | os.PathLike[str] | Any
"""Whatever a user gives to name workloads: a spec, a suite, the path of a file, a model or a kernel."""


class ModelGraph(NamedTuple):
    """A model, and the graph that its front end gives for the shapes in hand. No pass has run on the graph."""

    source: ModelSource
    graph: Graph


def open_sources(
    sources: WorkloadSource | Iterable[WorkloadSource],
    shapes: Shapes | None = None,
    inputs: object = None,
    constants: Mapping[str, object] | None = None,
    reading: Reading = PLAIN,
) -> Iterator[ModelGraph | Tally]:
    """What each source holds, in order: a graph for a model, and a tally of workloads for any other."""
    listed = as_list(sources)
    models = {
        place: open_model(source, inputs, constants, reading) for place, source in enumerate(listed) if is_model(source)
    }
    shapes_are_for_kernels = not models and any(map(is_kernel, listed))
    model_shapes = shapes_for(list(models.values()), None if shapes_are_for_kernels else shapes, inputs)
    for place, source in enumerate(listed):
        if place in models:
            yield ModelGraph(models[place], models[place].specialise(model_shapes))
        else:
            yield _tally_of(source, shapes, inputs)


def as_list(sources: Any) -> list[Any]:
    is_one = isinstance(sources, str) or is_model(sources) or not isinstance(sources, Iterable)
    return [sources] if is_one else list(sources)


def _tally_of(source: Any, shapes: Shapes | None, inputs: object) -> Tally:
    workloads: list[Workload]
    if is_kernel(source):
        workloads = [kernel_workload(source, inputs, shapes)]
    elif not isinstance(source, str | os.PathLike):
        raise SpecError(
            f"a source is a spec, suite:NAME, the path of a file, a model or a kernel, not {type(source).__name__}"
        )
    elif isinstance(source, str) and source.strip().lower().startswith("suite:"):
        workloads = suite(source.strip().lower().removeprefix("suite:"))
    elif isinstance(source, str) and _is_meant_as_spec(source):
        workloads = [parse_spec(source)]
    else:
        return read_shape_list(Path(source).expanduser())
    tally = Tally()
    for workload in workloads:
        tally.add(workload)
    return tally


def _is_meant_as_spec(text: str) -> bool:
    """Whether `text` is a spec, or a mistake that is better explained as a bad spec than as a missing file."""
    operator, colon, _ = text.strip().lower().partition(":")
    if colon and operator in OPERATORS:
        return True
    begins_like_a_spec = re.match(r"\s*\w*\s*(:|$)", text) is not None
    return begins_like_a_spec and not os.path.lexists(text)
