"""Telling sources apart: a spec, a built-in suite, a model, or a file of shapes."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from tilewright.compiler.pipeline import optimise
from tilewright.ir.allowance import EXACT, Allowance
from tilewright.ir.errors import SpecError
from tilewright.ir.spec import OPERATORS, parse_spec

from .kernels import is_kernel, kernel_workload
from .lists.reader import read_shape_list
from .models import Shapes, is_model, open_model, shapes_for
from .suites import suite
from .tally import Tally

Source: TypeAlias = str | os.PathLike[str] | Any


def read_sources(
    sources: Source | Iterable[Source],
    shapes: Shapes | None = None,
    inputs: object = None,
    constants: Mapping[str, object] | None = None,
    allowance: Allowance = EXACT,
) -> Tally:
    """A model gives the workloads that are left after its graph's passes."""
    tally, is_one = Tally(), isinstance(sources, str) or is_model(sources) or not isinstance(sources, Iterable)
    listed: list[Any] = [sources] if is_one else list(sources)  # type: ignore[arg-type]
    models = {place: open_model(source, inputs, constants) for place, source in enumerate(listed) if is_model(source)}
    given = shapes_for(list(models.values()), None if any(map(is_kernel, listed)) and not models else shapes, inputs)
    for place, source in enumerate(listed):
        if place in models:
            tally.add_model(models[place], allowance.graph(optimise(models[place].specialise(given))))
            continue
        if is_kernel(source):
            tally.add(kernel_workload(source, inputs, shapes))
            continue
        if not isinstance(source, str | os.PathLike):
            raise SpecError(
                f"a source is a spec, suite:NAME, the path of a file, a model or a kernel, not {type(source).__name__}"
            )
        head, colon, rest = str(source).strip().lower().partition(":")
        is_text = isinstance(source, str) and colon
        if is_text and head == "suite":
            tally.counts.update(map(allowance.workload, suite(rest)))
        elif (is_text and head in OPERATORS) or (isinstance(source, str) and _is_meant_as_spec(source)):
            tally.counts[allowance.workload(parse_spec(str(source)))] += 1
        else:
            tally.include(read_shape_list(Path(source).expanduser()), allowance)
    return tally


def _is_meant_as_spec(text: str) -> bool:
    """Whether a mistake in `text` is better explained as one in a spec than as a missing file."""
    return bool(re.match(r"\s*\w*\s*(:|$)", text)) and not os.path.lexists(text)
