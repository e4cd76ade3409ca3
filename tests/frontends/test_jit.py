import inspect
import warnings

import numpy as np
import pytest

import tilewright as tw

RNG = np.random.default_rng(0)
X, Y, W = (RNG.standard_normal(shape, "f") for shape in ((3, 4, 6), (4, 1), (6, 5)))
WHOLE = RNG.integers(-5, 6, (3, 4, 6), np.int32)

CASES = [
    lambda x, y, n: (x + y, x - 1, 2 / y, -x, abs(x) ** 0.5, x**2, 2.0**y, x // y, x % y, x @ W, W.T @ x[0].T),
    lambda x, y, n: (x + n, n / 2, n * 2.5, x * np.float64(2), n + np.int8(1), n // 3, n % -3, n**3, (x > 0) + n),
    lambda x, y, n: (
        (x > 0) + (y > 0),
        ~(n == 2) & (n != 1),
        np.logical_or(n, x),
        n << 1,
        x.astype("e") * 2,
        x.astype(int),
    ),
    lambda x, y, n: (np.exp(x), np.tanh(n), np.log1p(abs(x)), np.sqrt(abs(n)), np.sign(x), np.arctan(x), np.square(n)),
    lambda x, y, n: (
        np.maximum(x, 0),
        np.clip(x, -1, y),
        np.where(n > 0, x, 0),
        np.where(x > y, 1, 2.0),
        np.round(x, 1),
    ),
    lambda x, y, n: (
        x.sum(),
        n.sum(1),
        x.mean((0, 2), keepdims=True),
        n.mean(),
        x.var(-1, ddof=1),
        x.std(0),
        n.prod(0),
    ),
    lambda x, y, n: (
        x.max(1),
        n.min(),
        n.argmax(2),
        x.argmin(),
        (x > 1).any(0),
        np.all(n, -1),
        (n > 0).sum(),
        np.add.reduce(x),
    ),
    lambda x, y, n: (x.cumsum(), n.cumsum(1), np.linalg.norm(x, axis=1), np.logaddexp(x, y), np.isfinite(x / n)),
    lambda x, y, n: (
        x[1],
        x[:, ::-2],
        x[..., None, 1:5],
        x[-1, 2, 3],
        x[:, 9:],
        x[:, [3, -1]],
        x[0, :, 0][n % 4],
        *x[:2],
    ),
    lambda x, y, n: (
        x.T,
        x.reshape(-1, 8),
        x.transpose(1, 0, 2).ravel(),
        np.moveaxis(x, 0, -1),
        np.flip(x, 1),
        y.squeeze(),
    ),
    lambda x, y, n: (
        np.concatenate([x, n], 1),
        np.stack([y, y], -1),
        *np.split(x, 2, -1),
        np.tile(y, (2, 3)),
        np.repeat(y, 2, 0),
    ),
    lambda x, y, n: (
        np.pad(x, 1),
        np.pad(y, ((2, 5), (0, 0)), "reflect"),
        np.triu(x, 1),
        np.broadcast_to(y, (2, 4, 3)),
        np.ones_like(n),
    ),
    lambda x, y, n: (
        np.einsum("bij,jk->bik", x, W),
        np.einsum("...j,...j", x, x),
        np.einsum("bij,bkj,il->lkb", x, x, y),
    ),
    lambda x, y, n: (
        np.einsum("ii", x[0, :, :4]),
        np.einsum("ij,k", y, W[0]),
        np.tensordot(x, x, ([0, 2], [0, 2])),
        np.dot(x, W),
    ),
    lambda x, y, n: (
        x[0, 0] @ W,
        x @ W[:, 0],
        x @ x.mT,
        n @ n.mT,
        x[:, None] @ x.mT,
        np.outer(y, y),
        x.astype("d") @ W,
    ),
    lambda x, y, n: (tw.take(W, n), np.take_along_axis(x, n % 4, 1), x * W[0, 0], W),
]


@pytest.mark.parametrize("function", CASES)
def test_a_traced_function_gives_numpys_values_shapes_and_types(function):
    with warnings.catch_warnings(action="ignore"):
        expected = function(X, Y, WHOLE)
    for place, (result, wanted) in enumerate(zip(tw.jit(function, threads=1)(X, Y, WHOLE), expected, strict=True)):
        assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype), place
        np.testing.assert_allclose(result, wanted, rtol=1e-5, atol=1e-5, err_msg=str(place))


def test_it_is_traced_once_for_each_set_of_shapes_types_and_plain_arguments():
    traces, weights = [], W.copy()

    @tw.jit(threads=1)
    def layer(x, scale=1.0, *, relu=False):
        """A docstring."""
        traces.append(x.shape)
        y = x @ weights
        y *= scale
        return {"y": np.maximum(y, 0) if relu else y}

    before = layer(X)["y"]
    weights[:] = 0
    np.testing.assert_array_equal(layer(np.asfortranarray(X))["y"], before)
    assert len(traces) == 1 and "matmul:12x5x6:const" in layer.explain()
    assert not layer(X[0])["y"].any() and layer(X.astype("d"), 2.0, relu=True)["y"].dtype == np.float64
    assert len(traces) == 3 and layer.__doc__ == "A docstring."


def test_a_scalar_is_replaced_and_not_changed_in_place():
    def totals(x, n):
        first = total = n.sum()
        total /= 2
        return first, total, W @ x[0, 0, :5], x[:, np.array([True, False, True, False])], np.log2(abs(n) * 0 + 8)

    for result, wanted in zip(tw.jit(totals)(X, WHOLE), totals(X, WHOLE), strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-5, strict=True)


def test_a_mask_that_chooses_keeps_a_hidden_nan_out():
    def attention(x, keys):
        scores = np.where(np.arange(4) < 3, x @ keys.mT, -np.inf)
        powers = np.exp(scores - scores.max(-1, keepdims=True))
        return powers / powers.sum(-1, keepdims=True) @ x

    keys = np.where(np.arange(4)[:, None] < 3, X, np.nan)
    np.testing.assert_allclose(tw.jit(attention)(X, keys), attention(X, keys), atol=1e-5)


def test_jitted_functions_nest_and_work_as_methods():
    inner = tw.jit(lambda x: x + 1)

    class Layer:
        @tw.jit
        def forward(self, x):
            return inner(x) * 2

    np.testing.assert_array_equal(Layer().forward(X), (X + 1) * 2)


def branches(x):
    y = x * 2
    if y.sum() > 0:  # here
        return y
    return x


def mismatches(x):
    y = x @ W
    return y + x  # here


def multiplies_wrongly(x):
    return x @ W.T  # here


def changes_a_constant(x):
    np.add(W, x.sum(), out=W)  # here


def inverts(x):
    return np.linalg.inv(x)  # here


def indexes_a_constant(x):
    return W[x.argmax()]  # here


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (branches, "branch depends"),
        (mismatches, "do not broadcast"),
        (multiplies_wrongly, "cannot multiply"),
        (changes_a_constant, "in place"),
        (inverts, "inv cannot be traced"),
        (indexes_a_constant, "tw.take"),
    ],
)
def test_a_mistake_is_reported_at_the_users_line(function, cause):
    lines, first = inspect.getsourcelines(function)
    line = first + next(at for at, text in enumerate(lines) if "# here" in text)
    with pytest.raises(tw.Error, match=f"test_jit.py, line {line}: .*{cause}"):
        tw.jit(function)(X)


def test_an_index_out_of_range_is_an_error_at_run_time():
    with pytest.raises(tw.Error, match="outside the range from -3 to 2"):
        tw.jit(lambda x, at: x[at])(X, np.array([0, 3]))


def test_a_jitted_function_is_a_source_to_tune(tmp_path):
    layer = tw.jit(lambda x: np.maximum(x @ W + W[0], 0), db=tmp_path / "t.db", threads=1, strict=True)
    (winner,) = tw.tune(layer, inputs=(X,), db=tmp_path / "t.db", threads=1, trials=2, quiet=True)
    assert winner["workload"] == "matmul:12x5x6:const:bias:relu"
    np.testing.assert_allclose(layer(X), np.maximum(X @ W + W[0], 0), atol=1e-5)
    with pytest.raises(tw.Error, match="example inputs"):
        tw.tune(layer)
