"""Small ONNX models, and random graphs."""

import random

import numpy as np
from onnx import numpy_helper, parser

from tilewright.frontends.ops import elementwise, layers, movement, products
from tilewright.frontends.ops.elementwise import each
from tilewright.frontends.ops.slices import sliced
from tilewright.ir.dtypes import F32
from tilewright.ir.expr import apply, where
from tilewright.ir.graph import Graph, Tensor
from tilewright.ir.sizes import greatest, is_fixed, least


def onnx_model(text, opset=17, **weights):
    """From ONNX's own text form. A weight that is given as a tuple is random, of that shape."""
    model, rng = (
        parser.parse_model(f'<ir_version: 9, opset_import: ["" : {opset}, "mine" : 1]> {text}'),
        np.random.default_rng(0),
    )
    for name, value in weights.items():
        array = (rng.standard_normal(value) / 4).astype("f") if isinstance(value, tuple) else np.asarray(value)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def small_network():
    """A little of everything: it has an index to check, and one open size."""
    return onnx_model(
        """net (int64[1, tokens] ids, float[1, 4, 9, 9] image) => (float[1, tokens, 24] y, float[1, 8, 1, 1] pooled) {
            x = Gather(table, ids)
            h = MatMul(x, w)
            biased = Add(h, bias)
            active = Relu(biased)
            y = LayerNormalization(active, bias, bias)
            c = Conv<pads = [1, 1, 1, 1]>(image, filters)
            pooled = GlobalAveragePool(c)
        }""",
        table=(50, 32),
        w=(32, 24),
        bias=(24,),
        filters=(8, 4, 3, 3),
    )


def random_graph(seed, varying=None):
    """`varying` maps some axes of the first input to sizes that a call gives."""
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    shape = rng.randint(1, 2), rng.choice([2, 4, 6]), rng.choice([4, 6, 9]), rng.choice([4, 8, 18])
    inputs = {"x": Tensor.input([(varying or {}).get(axis, size) for axis, size in enumerate(shape)], F32)}
    made = list(inputs.values())

    def weight(*shape):
        if rng.random() < 0.15 or not is_fixed(*shape):
            return inputs.setdefault(f"w{len(inputs)}", Tensor.input(shape, F32))
        return Tensor.constant((numbers.standard_normal(shape) / 2).astype("f"))

    def partner(x):
        alike = [y for y in made if y.shape == x.shape]
        return rng.choice(alike) if rng.random() < 0.5 else weight(*(rng.choice([1, size]) for size in x.shape))

    def window(taps):
        before, after = ([rng.randint(0, taps // 2)] * 2 for _ in range(2))
        return layers.Window([taps] * 2, [rng.choice([1, 1, 2])] * 2, [1, 1], before, after)

    def convolved(x):
        if not is_fixed(x.shape[1]):
            return x
        groups, taps = rng.choice([1, 1, x.shape[1]]), min(rng.choice([1, 3]), *map(least, x.shape[2:]))
        filters = groups if groups > 1 else rng.choice([4, 6])
        y = layers.convolve(x, weight(filters, x.shape[1] // groups, taps, taps), window(taps), groups)
        return each(lambda v, s, t: v * s - t, y, weight(filters, 1, 1), weight(filters, 1, 1))

    def softmax(x):
        powers = each(
            lambda v, m: apply("exp", v - m), x, elementwise.fold("max", x, [axis := rng.choice([1, 3, 3])], True)
        )
        return each(lambda v, s: v / s, powers, elementwise.fold("sum", powers, [axis], True))

    def normalised(x):
        middle, inverse = layers.statistics(x, [3], 0.1)
        return each(
            lambda v, m, i, s, b: (v - m) * i * s + b, x, middle, inverse, weight(x.shape[3]), weight(x.shape[3])
        )

    def attended(x):
        q, k, v = (movement.swap_axes(products.matmul(x, weight(x.shape[3], 6)), 1, 2) for _ in range(3))
        scores = products.matmul(q, movement.swap_axes(k, 2, 3))
        scores = each(lambda s, m: s * 0.3 + m, scores, weight(*(rng.choice([1, size]) for size in scores.shape)))
        return movement.swap_axes(products.matmul(layers.softmax(scores, -1), v), 1, 2)

    def reshaped(x):
        a, b, c, d = x.shape
        return movement.reshape(x, rng.choice([(a, c, b, d), (b, a, d, c), (1, a * b, c, d), (a, b, 1, c * d)]))

    steps = [
        convolved,
        convolved,
        softmax,
        normalised,
        attended,
        reshaped,
        lambda x: each(lambda v: apply(rng.choice(["tanh", "relu", "abs", "neg"]), v), x),
        lambda x: each(lambda v: v * 0.5 * (apply("erf", v / 2**0.5) + 1), x),
        lambda x: each(lambda v, w: apply(rng.choice(["add", "sub", "mul", "maximum"]), v, w), x, partner(x)),
        lambda x: each(lambda v, w: apply(rng.choice(["add", "sub", "mul"]), w, v), x, partner(x)),
        lambda x: each(lambda v: where(v < 0, v * 0.1, v), x),
        lambda x: products.matmul(x, weight(x.shape[3], rng.choice([4, 7, 20]))),
        lambda x: products.matmul(movement.swap_axes(x, 2, 3), each(lambda v: apply("tanh", v), x)),
        lambda x: movement.transpose(x, rng.sample(range(4), 4)),
        lambda x: movement.take_ranges(
            x, {(axis := rng.randint(1, 3)): sliced(x.shape[axis], step=rng.choice([2, -1]))}
        ),
        lambda x: movement.concatenate([x, rng.choice([y for y in made if y.shape == x.shape])], rng.randint(1, 3)),
        lambda x: movement.pad(
            x, [0, 0, 1, 0], [0, 1, 0, 2], rng.choice(["constant", "edge"]), elementwise.scalar(0.5, F32)
        ),
        lambda x: layers.max_pool(x, window(min(3, *map(least, x.shape[2:]))), False),
        lambda x: layers.average_pool(x, window(min(3, *map(least, x.shape[2:]))), False, False),
        lambda x: elementwise.mean(x, rng.sample(range(4), rng.randint(1, 2)), keepdims=True),
    ]
    for _ in range(rng.randint(4, 11)):
        x = made[-1] if rng.random() < 0.8 else rng.choice(made)
        made.append(rng.choice(steps)(x if greatest(x.node.size) < 4000 and greatest(x.shape[3]) < 50 else made[0]))
    return Graph(inputs, {"last": made[-1], "other": rng.choice(made)})
