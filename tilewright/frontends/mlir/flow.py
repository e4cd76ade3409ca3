"""Loops and branches, of StableHLO and of the dialect `scf`. Parallel loops run one turn after another."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tilewright.ir.dtypes import BOOL, INT64
from tilewright.ir.errors import GraphError
from tilewright.ir.expr import Expr, apply, cast, where
from tilewright.ir.graph import Tensor
from tilewright.ir.size_values import sizes_in
from tilewright.ir.sizes import Dim, maximum

from ..ops.control import Body, when
from ..ops.elementwise import convert, each, element_check
from ..ops.slices import Run
from ..ops.views import Storage, View
from .step import Step, Value, translates
from .tensors import slice_lens
from .values import keyword, line_of, within


def _block(step: Step, region: int = 0) -> Any:
    return step.op.regions[region].blocks[0]


def _captured(step: Step) -> dict[Any, Value]:
    """The values that an operation's regions read from outside."""
    return {each: step.known[each] for op in within(step.op) for each in op.operands if each in step.known}


def _storages(step: Step) -> list[Storage]:
    """Those that an operation's regions might change."""
    views = (each for each in _captured(step).values() if isinstance(each, View))
    return list(dict.fromkeys(view.storage for view in views if not view.storage.refusal))


def _hold(storages: Sequence[Storage], tensors: Sequence[Tensor]) -> None:
    for storage, tensor in zip(storages, tensors, strict=True):
        storage.tensor = tensor


def _tensors(values: Sequence[Value]) -> list[Tensor]:
    if any(isinstance(each, View) for each in values):
        raise GraphError("a loop or a branch can hand on tensors and scalars, but no memref")
    return [each for each in values if isinstance(each, Tensor)]


def _while(
    step: Step,
    go: Tensor,
    starts: Sequence[Tensor],
    turn: Callable[[list[Tensor]], tuple[Tensor, Sequence[Tensor]]],
    trips: Dim = 1,
) -> list[Tensor]:
    """A loop whose state also has the memrefs that its regions use. `turn` gives whether to go on, and the state."""
    storages, body = _storages(step), Body(go, step.checks, trips)
    before = [each.tensor for each in storages]
    state, held = list(map(body.carry, starts)), list(map(body.carry, before))
    _hold(storages, held)
    again, following = turn(state)
    after = [each.tensor for each in storages]
    last = body.close(again, [*state, *held], [*following, *after])
    changes = zip(before, held, after, last[len(state) :], strict=True)
    _hold(storages, [old if first is second else new for old, first, second, new in changes])
    return last[: len(state)]


@translates("stablehlo.while")
def _stablehlo_while(step: Step) -> Sequence[Tensor]:
    """JAX passes its constants through the state. What the body hands on unchanged is left out of it."""
    test, work = _block(step, 0), _block(step, 1)
    handed_on = list(work.operations)[-1].operands
    changing = [place for place, argument in enumerate(work.arguments) if handed_on[place] != argument]

    def whole(state: Sequence[Tensor]) -> list[Tensor]:
        given = dict(zip(changing, state, strict=True))
        return [given.get(place, x) for place, x in enumerate(step.all)]

    def run(block: Any, state: Sequence[Tensor]) -> Step:
        return step.around.run(block, dict(zip(block.arguments, whole(state), strict=True)))

    def turn(state: list[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
        end = run(work, state)
        following = [end[place] for place in changing]
        return run(test, following)[0], following

    starts = [step[place] for place in changing]
    first = run(test, starts)
    return whole(_while(step, first[0], starts, turn, _distance(first)))


def _distance(end: Step) -> Dim:
    """The turns of a loop that counts up to a limit, judging by its first test. It is 1 for any other loop."""
    test = end.op.operands[0].owner
    if getattr(test, "name", "") != "stablehlo.compare" or keyword(test.attributes["comparison_direction"]) != "LT":
        return 1
    start, limit = (sizes_in(end.tensor(each).node) for each in test.operands)
    return maximum(1, limit[0] - start[0]) if start and limit else 1


@translates("scf.while")
def _scf_while(step: Step) -> Sequence[Tensor]:
    test, work = _block(step, 0), _block(step, 1)

    def tested(values: Sequence[Value]) -> tuple[Tensor, Sequence[Tensor]]:
        go, *state = _tensors(step.around.run(test, dict(zip(test.arguments, values, strict=True))).values)
        return go, state

    def turn(state: list[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
        return tested(step.around.run(work, dict(zip(work.arguments, state, strict=True))).values)

    return _while(step, *tested(step.values), turn)


def _counting(
    step: Step,
    bounds: Sequence[tuple[Tensor, Tensor, Tensor]],
    starts: Sequence[Tensor],
    innermost: Callable[[list[Tensor]], Sequence[Tensor]],
    indices: Sequence[Tensor] = (),
) -> Sequence[Tensor]:
    """A loop for each start, stop and stride, one inside the other. `innermost` takes the indices and the state."""
    if not bounds:
        return innermost([*indices, *starts])
    (start, stop, stride), *inner = bounds
    step.checks.append(element_check(stride, lambda x: x < 1, f"{line_of(step.op.location)}: a step must be positive"))
    known = [size for x in (start, stop, stride) for size in sizes_in(x.node) or ()]

    def turn(state: list[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
        index, *carried = state
        results, following = (
            _counting(step, inner, carried, innermost, [*indices, index]),
            each(Expr.__add__, index, stride),
        )
        return each(Expr.__lt__, following, stop), [following, *results]

    trips = Run.between(known[0], known[1], max(1, int(known[2]))).count if len(known) == 3 else 1
    return _while(step, each(Expr.__lt__, start, stop), [start, *starts], turn, trips)[1:]


def _run(step: Step, arguments: Sequence[Tensor]) -> Step:
    return step.around.run(step.block, dict(zip(step.block.arguments, arguments, strict=True)))


@translates("scf.for")
def _for(step: Step) -> Sequence[Tensor]:
    start, stop, stride, *starts = _tensors(step.values)
    return _counting(step, [(start, stop, stride)], starts, lambda given: _tensors(_run(step, given).values))


@translates("scf.parallel")
def _parallel(step: Step) -> Sequence[Tensor]:
    if len(step.op.results):
        raise GraphError("its reductions are not supported")
    count, given = len(step.block.arguments), step.all
    bounds = list(zip(given[:count], given[count : 2 * count], given[2 * count :], strict=True))
    return _counting(step, bounds, [], lambda indices: _run(step, indices).all)


@translates("scf.forall")
def _forall(step: Step) -> Sequence[Tensor]:
    starts, stops, strides = step.mixed_tensors(0, "staticLowerBound", "staticUpperBound", "staticStep")
    shared = list(step.block.arguments)[len(starts) :]

    def innermost(given: list[Tensor]) -> Sequence[Tensor]:
        end, results = _run(step, given), dict(zip(shared, given[len(starts) :], strict=True))
        for op in (x.operation for x in end.block.operations):
            insertion, whole = replace(end, op=op), op.operands[1]
            results[whole] = slice_lens(insertion, 2, results[whole]).put(results[whole], insertion[0])
        return list(results.values())

    outputs = step.all[len(step.op.operands) - len(shared) :]
    return _counting(step, list(zip(starts, stops, strides, strict=True)), outputs, innermost)


@translates("stablehlo.if", "scf.if", "stablehlo.case")
def _branches(step: Step) -> Sequence[Tensor]:
    """An index beyond the last branch takes the last."""
    last, given = len(step.op.regions) - 1, step[0]
    if given.dtype == BOOL:
        index = each(lambda holds: cast(apply("not", holds), INT64), given)
    else:
        index = each(lambda x: where((x < 0) | (x > last), last, x), convert(given, INT64))
    blocks = {place: _block(step, place) for place in range(last + 1) if len(step.op.regions[place].blocks)}
    if known := sizes_in(index.node):
        return _tensors(step.around.run(blocks[known[0]], {}).values) if known[0] in blocks else []
    storages = _storages(step)
    before = [x.tensor for x in storages]

    def branch(block: Any, body: Body) -> list[Tensor]:
        _hold(storages, list(map(body.inside, before)))
        given = {value: body.inside(x) for value, x in _captured(step).items() if isinstance(x, Tensor)}
        return [*_tensors(step.around.run(block, given).values), *(x.tensor for x in storages)]

    chosen = [] if last in blocks else before
    for place, block in reversed(blocks.items()):
        is_taken = each(partial(apply, "eq", place), index)
        results = when(is_taken, partial(branch, block), step.checks)
        chosen = [each(where, is_taken, *pair) for pair in zip(results, chosen, strict=True)] if chosen else results
    _hold(storages, chosen[len(step.op.results) :])
    return chosen[: len(step.op.results)]
