"""Products and convolutions of bytes that have zero points, with exact sums in int32.

The kernel multiplies the codes as they are, and the zero points are taken out of its sums afterwards:

    sum((a - za) * (b - zb)) = sum(a * b) - za * sum(b - zb) - zb * sum(a)

The second term has a value for each column, and is a constant if the weights and `za` are. The third needs the sum of
each row of the data, and vanishes for symmetric weights.
"""

from dataclasses import dataclass, replace

from tilewright.ir.contracting import Contracting
from tilewright.ir.contraction import Contraction
from tilewright.ir.dtypes import INT8, INT32, UINT8
from tilewright.ir.errors import GraphError
from tilewright.ir.expr import Expr, cast, reduce
from tilewright.ir.formula import Formula, at, loops
from tilewright.ir.graph import Node, Tensor
from tilewright.ir.indexing import affine, guards, offset, pad, unravel
from tilewright.ir.interpreter import constant_value

from .elementwise import broadcast_at, broadcast_shape, each
from .layers import Window, by_slices, convolve
from .movement import pad as padding
from .movement import reshape
from .products import matmul

BYTES = (INT8, UINT8)


@dataclass(frozen=True)
class Codes:
    """One operand of a contraction. Its zero point is an expression of the contraction's axes, but not of k."""

    node: Node
    zero: Expr


class Results:
    """The results of a contraction, as something to write formulas about."""

    def __init__(self, contraction: Contraction) -> None:
        indices = (sorted(affine(index).terms, key=lambda term: -term[1]) for index in contraction.out.arguments)
        self.axes = tuple(axis for terms in indices for axis, _ in terms)
        """The contraction's axes, in the order in which the results lie in memory."""

    def stored(self, value: Expr) -> Expr:
        """The same value, computed by a nest of its own that runs only along the axes that it depends on."""
        if value.op in ("constant", "load"):
            return value
        own = Formula(tuple(axis for axis in self.axes if axis in value.axes), value)
        return at(Tensor(own.node(), own.shape), *own.axes)

    def is_zero(self, value: Expr) -> bool:
        """Whether a value is known to be zero for all results."""
        values = constant_value(Formula(tuple(axis for axis in self.axes if axis in value.axes), value).node())
        return values is not None and not values.any()


def centred_sums(workload: Contracting, data: Codes, weights: Codes, bias: Expr | None = None) -> Expr | None:
    """The sums of products of codes less their zero points, plus a bias, as an expression of the contraction's axes.

    `workload` gives only the sizes. The result is None if padding would have to stand for several zero points.
    """
    contraction = workload.contraction()
    results, depth = Results(contraction), contraction.k
    weights = _signed(weights)
    integer = replace(workload, dtype=data.node.dtype, weight_dtype=INT8)
    a, b = _read(data.node, contraction.a), _read(weights.node, contraction.b)
    inputs = [data.node, weights.node]
    data_zero, weight_zero = cast(data.zero, INT32), cast(weights.zero, INT32)
    has_data_zero = not results.is_zero(data_zero)
    if has_data_zero and guards(a):
        if data_zero.axes:
            return None
        fill = cast(data.zero, a.dtype)
        integer, a = integer.filling, pad(a, fill)
        inputs.append(loops((), lambda: fill).node)

    sums = _read(Node.of(integer, *inputs), contraction.out)
    if has_data_zero:
        excess = data_zero * results.stored(reduce("sum", cast(b, INT32) - weight_zero, *depth))
        bias = bias - excess if bias else -excess
    if bias:
        # A term that differs along both the rows and the columns is cheaper to compute again than to store.
        is_small = bias.axes.isdisjoint(contraction.m) or bias.axes.isdisjoint(contraction.n)
        sums += results.stored(bias) if is_small else bias
    if not results.is_zero(weight_zero):
        row_sums = reduce("sum", cast(a, INT32), *depth)
        if weight_zero.axes.isdisjoint(contraction.n):
            return sums - results.stored(weight_zero * row_sums)
        sums -= results.stored(weight_zero) * results.stored(row_sums)
    return sums


def _read(node: Node, element: Expr) -> Expr:
    return at(Tensor(node, element.operand.shape), *element.arguments)


def _signed(weights: Codes) -> Codes:
    """Every processor multiplies signed weights best. Moving the codes and the zero point alike changes no value."""
    if weights.node.dtype == INT8:
        return weights
    shifted = each(lambda code: cast(code ^ 128, INT8), Tensor(weights.node, (weights.node.size,)))
    return Codes(shifted.node, cast(weights.zero, INT32) - 128)


def integer_matmul(a: Tensor, b: Tensor, a_zero: Tensor, b_zero: Tensor, bias: Tensor | None = None) -> Tensor:
    """`(a - a_zero) @ (b - b_zero) + bias`. The zero points and the bias broadcast against the result."""
    _check(a, b, a_zero, b_zero)
    product = matmul(a, b, wide=True)
    are_swapped = a.node is not b.node and product.node.inputs[:1] == (b.node,)  # Constants go to the right.
    return _centred(product, b_zero, a_zero, bias) if are_swapped else _centred(product, a_zero, b_zero, bias)


def integer_convolve(
    x: Tensor, w: Tensor, x_zero: Tensor, w_zero: Tensor, window: Window, groups: int, bias: Tensor | None = None
) -> Tensor:
    """As `integer_matmul`. The images have a single zero point, which is what their padding holds."""
    _check(x, w, x_zero, w_zero)
    if x_zero.node.size != 1:
        raise GraphError(f"its input must have one zero point, not {x_zero}")
    if x.rank <= 4:
        return _centred(convolve(x, w, window, groups, wide=True), x_zero, w_zero, bias)

    def by_filter(values: Tensor) -> Tensor:
        return reshape(values, (-1, *[1] * (x.rank - 3)))

    def convolution(images: Tensor, filters: Tensor, rest: Window) -> Tensor:
        return integer_convolve(images, filters, x_zero, by_filter(w_zero), rest, groups, bias and by_filter(bias))

    window.check(x)
    others = [0] * (x.rank - 3)
    padded = padding(
        x, [0, 0, window.before[0], *others], [0, 0, window.after[0], *others], "constant", reshape(x_zero, ())
    )
    return by_slices(
        convolution, padded, w, replace(window, before=[0, *window.before[1:]], after=[0, *window.after[1:]])
    )


def _check(a: Tensor, b: Tensor, a_zero: Tensor, b_zero: Tensor) -> None:
    for codes, zero in ((a, a_zero), (b, b_zero)):
        if codes.dtype not in BYTES or zero.dtype != codes.dtype:
            raise GraphError(f"{codes} and its zero point {zero} must both be of type int8 or both of type uint8")


def _centred(product: Tensor, data_zero: Tensor, weight_zero: Tensor, bias: Tensor | None) -> Tensor:
    for given in filter(None, (data_zero, weight_zero, bias)):
        if broadcast_shape(given.shape, product.shape) != product.shape:
            raise GraphError(f"{given} does not fit a result of shape {product.shape}")
    if bias and bias.dtype != INT32:
        raise GraphError(f"its bias must be of type int32, not {bias.dtype}")
    workload = product.node.workload
    if not isinstance(workload, Contracting):  # It has no terms.
        return each(lambda total, shift: total + shift, product, bias) if bias else product
    contraction = workload.contraction()
    place = unravel(offset(contraction.out).expr, product.shape)
    data, weights = map(Codes, product.node.inputs, (broadcast_at(zero, place) for zero in (data_zero, weight_zero)))
    sums = centred_sums(workload, data, weights, broadcast_at(bias, place) if bias else None)
    assert sums
    return Tensor(Formula(Results(contraction).axes, sums).node(), product.shape)
