"""Keep quantised tensors as codes for as long as possible.

A nest that only selects elements, as a transpose, a gather, a concatenation or a max-pool does, gives the same result
on codes as on values. So dequantising moves below such a nest, and quantising moves above it, where it may join the
epilogue of a contraction. Any other nest dequantises what it reads by itself, so no floats are stored for it.
"""

from collections.abc import Callable

from tilewright.ir.expr import Expr, constant, loads, nodes
from tilewright.ir.formula import Formula, at, loops, node_of
from tilewright.ir.graph import Graph, Node, Tensor
from tilewright.ir.indexing import guards, pad, substitute
from tilewright.ir.interpreter import constant_value
from tilewright.ir.loops import Loops

from .quantised import Dequantised, Quantised, is_code, is_positive, known_values

_EXTREMES = ("max", "min")
_MAX_RISE = 16
"""The most nests that one quantising step moves above."""


def keep_narrow(graph: Graph) -> Graph:
    if not any(is_code(node.dtype) for node in graph.nodes):
        return graph
    return graph.rewrite(_quantise_early).rewrite(lambda node, _: _dequantise_late(node))


def _quantise_early(node: Node, is_sole: Callable[[Node], bool]) -> Node | None:
    step = Quantised.of(node)
    if not step or not is_positive(step.scale):
        return None

    def codes_of(values: Node, rise: int) -> Node:
        if (source := Dequantised.of(values)) and step.undoes(source):
            return source.codes
        formula = Formula.of(values) if rise and is_sole(values) and _only_selects(values) else None
        if not formula:
            return loops((values.size,), lambda i: step.code(at(Tensor(values, (values.size,)), i))).node
        sources = {each: codes_of(each, rise - 1) for each in dict.fromkeys(map(node_of, _selected(formula.value)))}

        def code(value: Expr) -> Expr:
            if value.op == "load":
                element = at(Tensor(sources[node_of(value)], value.operand.shape), *value.arguments)
                return pad(element, step.zero) if guards(value) else element
            if value.op == "pad":
                element, fill = value.arguments
                return pad(at(Tensor(sources[node_of(element)], element.operand.shape), *element.arguments), code(fill))
            if value.op in _EXTREMES:
                return Expr(value.op, (code(value.arguments[0]),), node.dtype, value.detail)
            known = known_values(step.code(value), ())
            return step.code(value) if known is None else constant(known.item(), node.dtype)

        return Formula(formula.axes, code(formula.value)).node()

    return codes_of(step.values, _MAX_RISE)


def _only_selects(node: Node) -> bool:
    if not isinstance(node.workload, Loops):
        return False
    parts = nodes(node.workload.nest.value, children=lambda each: () if each.op == "load" else each.arguments)
    return all(each.op in ("load", "pad", "constant", *_EXTREMES) for each in parts)


def _selected(value: Expr) -> list[Expr]:
    """The loads whose elements an expression works on, without those that give indices."""
    parts = nodes(value, children=lambda each: () if each.op == "load" else each.arguments)
    return [each for each in parts if each.op == "load"]


def _dequantise_late(node: Node) -> Node | None:
    if not isinstance(node.workload, Loops):
        return None
    sources = {each: found for each in dict.fromkeys(node.inputs) if (found := Dequantised.of(each))}
    if not sources:
        return None
    formula = Formula.of(node)
    assert formula
    if moved := _selecting_codes(formula, sources):
        return moved
    padded = {each.arguments[0] for each in nodes(formula.value) if each.op == "pad"}
    values = {}
    for element in loads(formula.value):
        source = sources.get(node_of(element))
        # Constants that a nest computes with, such as biases, are better dequantised once and for all.
        if source and element not in padded and constant_value(source.codes) is None:
            values[element] = source.value(source.code_at(element), *source.parameters_at(element))
    return Formula(formula.axes, substitute(formula.value, values)).node() if values else None


def _selecting_codes(formula: Formula, sources: dict[Node, Dequantised]) -> Node | None:
    """If a nest selects from one dequantised tensor, the same node as a selection of codes that is then dequantised."""
    value = formula.value
    term = value.arguments[0] if value.op in _EXTREMES else value
    element = term.arguments[0] if term.op == "pad" else term
    if element.op != "load" or not (source := sources.get(node_of(element))):
        return None
    scale, zero = source.parameters_at(element)
    if term.op == "pad":
        code = at(Tensor(source.codes, element.operand.shape), *element.arguments)
        fill = term.arguments[1]
        if fill is constant(0, fill.dtype):
            code = pad(code, zero)
        elif value.op == "max" and fill is constant(fill.dtype.limits[0], fill.dtype):
            code = pad(code, code.dtype.limits[0])
        else:
            return None
    else:
        code = source.code_at(element)
    if value.op in _EXTREMES:
        if not (scale.axes | zero.axes).isdisjoint(value.detail) or not is_positive(source.scale, source.axes):
            return None
        code = Expr(value.op, (code,), code.dtype, value.detail)
    codes = Tensor(Formula(formula.axes, code).node(), formula.shape)
    return Formula(formula.axes, source.value(at(codes, *formula.axes), scale, zero)).node()
