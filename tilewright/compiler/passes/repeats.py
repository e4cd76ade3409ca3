"""Doing a pass's work once for all the layers that are alike.

A model repeats one layer many times, with other weights. What a step of a pass makes of some nodes depends only on
their workloads and on how they are joined, so the first layer's answer serves the others.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeAlias

from tilewright.ir.graph import Node
from tilewright.ir.workload import Workload

MAX_ANSWERS = 4096

_Recipe: TypeAlias = int | tuple[Workload, tuple["_Recipe", ...]]
"""The place of a known node, or a workload and its inputs. It holds no node, since that would keep weights alive."""

_answers: dict[Hashable, _Recipe | None] = {}


def remembered(question: Hashable, steps: Sequence[Node], work: Callable[[], Node | None]) -> Node | None:
    """Give what `work` gives, without calling it if the same question was asked of such steps before.

    `work` may look at the steps' workloads, and of their inputs only at sizes, types and values of one element.
    """
    known = list(dict.fromkeys([*steps, *(each for step in steps for each in step.inputs)]))
    if any(each.sizes for each in steps) or not all(each.size for each in known):
        return work()
    places = {node: place for place, node in enumerate(known)}
    key = (
        question,
        *((places[step], step.workload, *map(places.get, step.inputs)) for step in steps),
        *((x.size, x.dtype, x.value.tobytes() if x.size == 1 and x.value is not None else None) for x in known),
    )

    try:
        answer = _answers[key]
    except KeyError:
        result = work()
        if len(_answers) >= MAX_ANSWERS:
            _answers.clear()
        _answers[key] = _recipe_of(result, places) if result else None
        return result
    return None if answer is None else _made_by(answer, known)


def _recipe_of(node: Node, places: Mapping[Node, int]) -> _Recipe:
    if node in places or not node.workload:
        return places[node]
    return node.workload, tuple(_recipe_of(each, places) for each in node.inputs)


def _made_by(recipe: _Recipe, known: Sequence[Node]) -> Node:
    if isinstance(recipe, int):
        return known[recipe]
    workload, inputs = recipe
    return Node.of(workload, *(_made_by(each, known) for each in inputs))
