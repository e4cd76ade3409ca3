"""One form for each loop nest, so that the same computation is the same workload whoever wrote it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise

from .dtypes import INT64
from .expr import Expr, axis, constant, nodes
from .functions import REDUCTIONS
from .indexing import Affine, affine, guards, load, offset, rewrite, substitute, unravel
from .nest import Nest, axes_for
from .sizes import exact_quotient, typical

_ZERO = constant(0, INT64)


@lru_cache(maxsize=4096)
def canonical(axes: tuple[Expr, ...], value: Expr) -> Nest:
    """No axis of one index, no two axes that every load treats as one, and operands shaped as they are read."""
    value = substitute(value, {each: _ZERO for each in value.axes if each.extent == 1})
    value = rewrite(value, _without_trivia)
    axes = tuple(each for each in axes if each.extent != 1)
    regular = [node for node in nodes(value) if node.op == "load" and not guards(node) and offset(node).is_plain]
    reductions = [node for node in nodes(value) if node.op in REDUCTIONS]
    pinned = set(nodes(value, children=lambda node: () if node in regular else node.arguments))
    forms = [offset(node) for node in regular]

    def merged(group: Sequence[Expr]) -> list[tuple[Expr, int]]:
        """The innermost axis of each run that merges, and the run's extent."""
        runs = [(each, each.extent) for each in group[:1]]
        for outer, inner in pairwise(group):
            is_shared = sum(bool({outer, inner} & set(node.detail)) for node in reductions) > 1
            is_even = all(form.coefficient(outer) == form.coefficient(inner) * inner.extent for form in forms)
            merges = is_even and not is_shared and not {outer, inner} & pinned
            runs.append((inner, inner.extent * (runs.pop()[1] if merges else 1)))
        return runs

    runs = merged(axes)
    new_axes = axes_for([extent for _, extent in runs] or [1])
    renamed = {old: new for (old, _), new in zip(runs, new_axes, strict=False)}
    for old, extent in (run for node in reductions for run in merged(node.detail)):
        renamed.setdefault(old, axis(f"r{len(renamed) - len(runs)}", extent))

    changed = dict(renamed)
    for node, form in zip(regular, forms, strict=True):
        steps = [(Affine(((renamed[atom], 1),)), step) for atom, step in form.terms if atom in renamed]
        changed[node] = _as_read(node, Affine.sum([*steps, (Affine((), form.constant), 1)]))
    gone = {each for node in reductions for each in node.detail if each not in renamed}

    def without_merged(node: Expr) -> Expr:
        if node.op not in REDUCTIONS:
            return node
        return Expr(node.op, node.arguments, node.dtype, tuple(each for each in node.detail if each not in gone))

    return Nest(new_axes, rewrite(substitute(value, changed), without_merged))


def _without_trivia(node: Expr) -> Expr:
    """Reductions over one term, padding that is never reached, and dimensions of one element."""
    if node.op in REDUCTIONS and any(each.extent == 1 for each in node.detail):
        term = substitute(node.arguments[0], {each: _ZERO for each in node.detail if each.extent == 1})
        over = tuple(each for each in node.detail if each.extent != 1)
        return Expr(node.op, (term,), node.dtype, over) if over else term
    if node.op == "pad" and not guards(node.arguments[0]):
        return node.arguments[0]
    if node.op == "load":
        kept = [
            (size, index)
            for size, index in zip(node.operand.shape, node.arguments, strict=True)
            if size != 1 or index is not _ZERO
        ]
        shape, indices = zip(*kept or [(1, _ZERO)], strict=True)
        return load(replace(node.operand, shape=shape), *indices)
    return node


def _as_read(element: Expr, position: Affine) -> Expr:
    """The load at a flat position, with a dimension for each stride if they nest."""
    sizes = [element.operand.size]
    strides = dict.fromkeys([1, *(step if typical(step) > 0 else -step for _, step in position.terms)])
    for stride in sorted(strides, key=typical, reverse=True):
        sizes += [stride] * (exact_quotient(sizes[-1], stride) not in (None, 1))
    shape = tuple(outer // inner for outer, inner in pairwise(sizes)) or (1,)
    indices = unravel(position.expr, shape)
    if not all(affine(index).is_plain for index in indices):
        shape, indices = (element.operand.size,), [position.expr]
    return load(replace(element.operand, shape=shape), *indices)
