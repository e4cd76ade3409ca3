"""Schedules that let the forms of a model for many shapes read one packed copy of its weights.

Left alone, each shape packs the weights to the width of its own tile. A tuned schedule keeps its own format, since it
was measured with that. Any other is made to read what the process holds already.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace

from tilewright.backends.registry import space_for
from tilewright.ir.contracting import Contracting
from tilewright.ir.errors import ScheduleError, SpecError, UnsupportedError
from tilewright.ir.graph import Graph, Node
from tilewright.ir.matmul import Matmul
from tilewright.ir.weight_format import WeightFormat
from tilewright.ir.workload import Workload
from tilewright.schedules.key import Key
from tilewright.schedules.knobs import Knobs
from tilewright.schedules.menu import format_of

from .lookup import Choice
from .passes.share_weights import LEAST_BYTES
from .weights import formats_held

MANY_ROWS = 256
"""Few rows run about as fast on the panels that suit this many. The reverse can take half as long again."""


def with_common_formats(
    graph: Graph, choices: Mapping[Workload, Choice], look_up: Callable[[Key], Choice]
) -> dict[Workload, Choice]:
    weights = {node.workload: node.weights for node in reversed(graph.steps)}
    return {workload: _reading_held(choice, weights[workload], look_up) for workload, choice in choices.items()}


def _reading_held(choice: Choice, weights: Node | None, look_up: Callable[[Key], Choice]) -> Choice:
    workload, setting = choice.key.workload, choice.key.setting
    if not choice.is_miss or not weights or weights.value is None or weights.nbytes < LEAST_BYTES:
        return choice
    if not isinstance(workload, Contracting) or not workload.takes_format or workload.weight_format or workload.fast:
        return choice
    wanted = formats_held(weights) or _for_many_rows(choice.key)
    if not wanted or _format(choice.key, choice.schedule) in wanted:
        return choice
    try:
        return look_up(Key(replace(workload, weight_format=wanted[0]), setting))
    except (SpecError, ScheduleError, UnsupportedError):
        return choice  # The format was made for another kind of kernel.


def _for_many_rows(key: Key) -> list[WeightFormat]:
    """The format to start with, if the workload's own would not suit the shapes that may follow."""
    workload = key.workload
    if not isinstance(workload, Matmul) or workload.symbols or workload.m >= MANY_ROWS:
        return []
    larger = Key(replace(workload, m=MANY_ROWS), key.setting)
    return list(filter(None, [_format(larger, space_for(larger).default)]))


def _format(key: Key, schedule: Knobs) -> WeightFormat | None:
    return format_of(space_for(key).plan(schedule))
