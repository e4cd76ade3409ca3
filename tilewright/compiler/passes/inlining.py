"""Putting one loop nest's formula in place of another's loads of its result. Several passes build on this."""

from collections.abc import Callable, Sequence
from functools import reduce

from tilewright.ir.expr import Expr, loads, nodes, where
from tilewright.ir.formula import Formula, at, fresh, loops, node_of
from tilewright.ir.functions import REDUCTIONS
from tilewright.ir.graph import Node, Tensor
from tilewright.ir.indexing import Affine, affine, guards, is_number, offset, rewrite, substitute, unravel
from tilewright.ir.loops import Loops
from tilewright.ir.nest import AXIS_NAMES
from tilewright.ir.sizes import exact_quotient, greatest, typical

from .repeats import remembered


def is_copy(node: Node) -> bool:
    """Whether it only moves elements, evenly: a transpose, a slice or a broadcast."""
    if not isinstance(node.workload, Loops) or (value := node.workload.nest.value).op != "load":
        return False
    return not guards(value) and offset(value).is_plain


def transposed(node: Node, shape: Sequence[int], order: Sequence[int]) -> Node:
    """With dimension `order[i]` in place `i`. A copy that it would read is taken in."""
    question = (_transposed, tuple(shape), tuple(order))
    result = remembered(question, [node], lambda: _transposed(node, shape, order))
    assert result
    return result


def _transposed(node: Node, shape: Sequence[int], order: Sequence[int]) -> Node:
    source = Tensor(node, tuple(shape))
    result = loops([shape[each] for each in order], lambda *i: at(source, *(i[order.index(d)] for d in range(len(i)))))
    if result.node is node or not is_copy(node) or not (formula := Formula.of(result.node)):
        return result.node
    return (inline(formula, node) or formula).node()


def as_transpose(node: Node, shape: Sequence[int]) -> tuple[Tensor, list[int]] | None:
    """If a node, seen in this shape, is another with its dimensions reordered: that one, and each one's dimension."""
    if not is_copy(node) or node.inputs[0].size != node.size or not (formula := Formula.of(node)):
        return None
    axes = list(map(fresh, shape))
    element = formula.reshaped(axes).value
    order = sorted(range(len(axes)), key=lambda each: -typical(offset(element).coefficient(axes[each])))
    source = Tensor(node.inputs[0], tuple(shape[each] for each in order))
    return (source, order) if offset(at(source, *(axes[each] for each in order))) == offset(element) else None


def inline(
    reader: Formula,
    producer: Node,
    admits: Callable[[Formula, Expr], bool] = lambda *_: True,
    across_borders: bool = False,
) -> Formula | None:
    """None if some load of the producer cannot be replaced, or is not admitted.

    With `across_borders`, a load that may leave the producer is replaced too, by a choice on its indices.
    """
    inner = Formula.of(producer)
    assert inner
    while element := next((each for each in loads(reader.value) if node_of(each) is producer), None):
        if not admits(reader, element):
            return None
        indices = [] if guards(element) else unravel(offset(element).expr, inner.shape)
        if found := as_transpose(producer, element.operand.shape):
            new = at(found[0], *(element.arguments[each] for each in found[1]))
        elif guards(element):
            if not (across_borders and (choosing := _across_borders(reader, element, inner))):
                return None
            reader = choosing
            continue
        elif not all(affine(each).is_plain for each in indices):
            if not (finer := _split(reader, indices)):
                return None
            reader = finer
            continue
        else:
            new = inner.at(offset(element).expr)
        padded = {node: new for node in nodes(reader.value) if node.op == "pad" and node.arguments[0] is element}
        reader = Formula(reader.axes, substitute(reader.value, {element: new} | ({} if guards(element) else padded)))
    return reader


def _across_borders(reader: Formula, element: Expr, inner: Formula) -> Formula | None:
    axes = list(map(fresh, element.operand.shape))
    value = inner.reshaped(axes).value
    is_plain = all(affine(index).is_plain for x in (element, *loads(value)) for index in x.arguments)
    if not is_plain or value.reduces or reader.value.reduces or element.dtype.kind == "coded":
        return None
    tests = [test for index, size in guards(element) for test in _borders(index, size)]
    inside, new = reduce(Expr.__and__, tests), substitute(value, dict(zip(axes, element.arguments, strict=True)))
    pad = next((node for node in nodes(reader.value) if node.op == "pad" and node.arguments[0] is element), None)
    chosen = where(inside, new, pad.arguments[1] if pad else 0)
    return Formula(reader.axes, substitute(reader.value, {pad or element: chosen}))


def _borders(index: Affine, size: int) -> list[Expr]:
    low, high = index.bounds
    return [index.expr >= 0] * (low < 0) + [index.expr < size] * (high >= size)


def _split(reader: Formula, indices: Sequence[Expr]) -> Formula | None:
    """Cut in two an axis that these indices divide, so that they need not."""
    for node in nodes(*indices):
        if node.op in ("floordiv", "mod") and is_number(node.arguments[1]):
            for whole, step in affine(node.arguments[0]).terms:
                size = exact_quotient(node.arguments[1].detail, step) or 0
                if whole.op == "axis" and greatest(size) > 1 and exact_quotient(whole.extent, size) not in (None, 1):
                    return _cut(reader, whole, size) if len(reader.axes) < len(AXIS_NAMES) else None
    return None


def _cut(reader: Formula, whole: Expr, size: int) -> Formula:
    outer, inner = fresh(whole.extent // size), fresh(size)

    def parts(axes: Sequence[Expr]) -> tuple[Expr, ...]:
        return tuple(part for each in axes for part in ((outer, inner) if each is whole else (each,)))

    def change(node: Expr) -> Expr:
        if node.op in REDUCTIONS:
            return Expr(node.op, node.arguments, node.dtype, parts(node.detail))
        return outer * size + inner if node is whole else node

    return Formula(parts(reader.axes), rewrite(reader.value, change))
