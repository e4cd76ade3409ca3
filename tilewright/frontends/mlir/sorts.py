"""StableHLO's `sort`, whose order is a region, and CHLO's `top_k`."""

from collections.abc import Mapping, Sequence

from tilewright.ir.errors import GraphError
from tilewright.ir.expr import Expr, apply, loads, symbol
from tilewright.ir.formula import at, loops
from tilewright.ir.graph import Tensor
from tilewright.ir.indexing import substitute

from ..ops.elementwise import convert, each
from ..ops.sorting import argsort, in_order, lexsort, total_order
from .scalars import run_region
from .step import Step, translates
from .values import dtype_of


@translates("chlo.top_k")
def _top_k(step: Step) -> Sequence[Tensor]:
    keys = each(total_order, step[0]) if step[0].dtype.is_real else step[0]
    order = argsort(keys, descending=True, count=step.integer("k"))
    return in_order(step[0], order, -1), convert(order, dtype_of(step.op.results[1].type))


@translates("stablehlo.sort")
def _sort(step: Step) -> Sequence[Tensor]:
    arrays, axis = step.all, step.integer("dimension") if "dimension" in step.op.attributes else -1
    pairs = [(symbol(f"left{n}", x.dtype), symbol(f"right{n}", x.dtype)) for n, x in enumerate(arrays)]
    (precedes,) = run_region(step, [each for pair in pairs for each in pair])

    def keys(key: Expr) -> Tensor:
        return loops(
            arrays[0].shape, lambda *i: substitute(key, {x: at(y, *i) for (x, _), y in zip(pairs, arrays, strict=True)})
        )

    order = lexsort(list(map(keys, _keys(precedes, dict(pairs)))), axis)
    return [in_order(x, order, axis) for x in arrays]


def _keys(precedes: Expr, to_right: Mapping[Expr, Expr]) -> list[Expr]:
    """Read a comparator as `a < b`, or as `a < b or (a == b and ...)`. Give its keys, in terms of the left elements."""
    test, tie = precedes.arguments if precedes.op == "or" else (precedes, None)
    if test.op == "lt":
        first, second = test.arguments
        for left, right in ((first, second), (second, first)):
            if set(loads(left)) <= to_right.keys() and substitute(left, to_right) is right:
                key = left if left is first else -left if left.dtype.is_real else apply("not", left)
                if not tie:
                    return [key]
                if tie.op == "and" and tie.arguments[0] in (apply("eq", left, right), apply("eq", right, left)):
                    return [key, *_keys(tie.arguments[1], to_right)]
    raise GraphError("its comparator does not compare keys one after another, each with < or >")
