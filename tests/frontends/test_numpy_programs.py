"""NumPy code as people write it. Its results, and what it does to its arguments, must be NumPy's."""

import random
import textwrap
import threading

import array_api
import numpy as np
import pytest
from interpreting import interpreted
from numpy.lib.stride_tricks import sliding_window_view

import tilewright as tw

# `x` and `y` are 6 by 8, `v` has 8 elements, `i` has 8 indices below 6, `z` is complex, and `big` is 70 by 90.
CHANGING = [
    "x[1:-1, 1:-1] = (x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:]) / 4",
    "x[::-2, 1::3] += v[1::3]; x[2] = 7; x[:, 0] = y[:, -1]; x[3, 3] *= 2; return x",
    "t = x.copy(); x[:] = y; y[...] = t",
    "x[[0, 1]] = x[[1, 0]]; x[i, i] = v; y[:, i[:3]] -= 1",
    "x[x < 0] = 0; y[y > 0] *= 2; v[i > 2] = x[0][i > 2]; y[y[:, 0] > 0] = v",
    "row, t = x[2], x.T; row += 1; t[0] *= 3; x.reshape(-1)[::5] = 0; return row * 1, t + 0, x[2, 2]",
    "s = x[0, 0]; x[0, 0] = 5; s += 1; u = x.ravel()[3:]; u[1:] = u[:-1]; return s, u.sum()",
    "np.add(x, y, out=x); np.multiply(y, 2, out=y, where=y > 0); np.sum(x, axis=0, out=v); np.clip(x, 0, 1, out=x)",
    "np.add.at(v, i, 1); np.maximum.at(x, (i, 0), v); np.fill_diagonal(y, 9); v.sort(); "
    "np.copyto(y[0], 3, where=v > 0)",
    "big[0] = 0; big[:, -1] = big[:, -2]; big[5:9, 80:3:-7] += 1; big[1:-1, 1:-1] += big[2:, 1:-1]; return big[3]",
    "out = np.zeros(x.shape); out[1:] = x[:-1]; out[0] += v; return out",
    "out = np.empty((3, 8), 'f')\nfor k in range(3):\n    out[k] = np.asarray(x)[k] * k\nreturn np.array([out[0, 1], "
    "2]), out",
    "total = np.zeros(6); np.add.at(total, i, v); total += x[:, 0]; return total, np.arange(6.0)[i]",
    "z[1:] *= z[:-1]; z.real[0] = 2; z[2] = v; z.imag += 1; z[z.real > 1] = 1j; return z",
    "out = np.zeros((3, 3), order='C'); out[0] = v[:3]\nfor a in np.arange(3):\n    out[a][a] = x[a, 0]\nreturn out",
    "top = np.argmax(x[:, 0]); row = x[top]; row += 1; y[:, i[1]][2:] = 0; s = x[top, i[0]]; x[0] = 3; return row, s",
    "for k in i[:3]:\n    x[k][0] = 9\nc = y.conj(); c += 1; k = i[2]; v[k : k + 2] = 0; return x[k - 6 :].sum(0)",
    "u = np.linspace(0, 1, 8); u[1:] += v[1:]; names = {0: 2.0, 1: 3.0}; j = np.arange(2)[1]; "
    "return u * names[j], np.linalg.solve(np.eye(2) * 2, np.array([1, 2], ndmin=2).T) + u[0]",
    "np.put(x, [0, 11, 47], v[:2]); np.putmask(y, y > 0, v[:3]); return np.choose(i % 2, [v, x[0]])",
    "a = np.zeros_like(x); b = a; a += y; b[0] = 1; x.T[::2].T[0] = 4; return a, np.flip(b)",
]
PURE = [
    "*np.histogram(x, 5), *np.histogram(v, 4, (-1, 1), weights=y[0]), *np.histogram(i, [0, 2, 5], density=True)",
    "np.partition(v, 3)[3], v[np.argpartition(v, 2)[2]], round(x.sum(), 2), i.astype('u1') > -1, i.astype('i1') == 300",
    "np.roll(x, 3), np.roll(x, -2, 0), np.roll(v, i[0]), np.diff(x, 2, 0), np.diff(v, prepend=0), np.gradient(x)[1]",
    "np.pad(x, ((7, 1), (0, 20)), 'symmetric'), np.pad(v, 2, constant_values=(1, 2)), np.kron(x[:2], v), np.rot90(x)",
    "np.diag(v, -2), np.diag(x, 1), np.trace(x, -1), x.diagonal(), np.subtract.outer(v, x[0]), "
    "np.cross(x[:, :3], v[:3])",
    "np.sort(x, 0), x.argsort(), np.median(x), np.median(x, 0), np.percentile(x, [10, 75], axis=1), "
    "np.quantile(v, 0.3)",
    "np.hypot(x, y), np.cbrt(x), np.fmin(x, y), np.heaviside(x, 1), np.deg2rad(x), np.sinc(x), *np.modf(x), "
    "*divmod(x, y)",
    "x[x > 0], x[x > 9], x[:, v > 0].sum(1), x[x > 0].mean(), np.argwhere(x > 1), np.where(v < 0)[0], "
    "(x[y > 0] * y[y > 0])",
    "x[i, i], x[i[:, None], [0, 2]], x[None][:, i, None, i], x[..., i], x[1, i], x[True], "
    "np.take(v, i * 3, mode='wrap')",
    "np.cumprod(x, 1), np.maximum.accumulate(x), np.ptp(x, 0), np.average(x, 1, v * v), "
    "x.max(0, where=y > 0, initial=-3)",
    "[f(np.where(y > 1, np.nan, x), 0) for f in (np.nansum, np.nanmean, np.nanmax, np.nanstd)]",
    "[f(a, b, mode) for f in (np.convolve, np.correlate) for mode in ('full', 'same', 'valid') for a, "
    "b in ((v, x[0, :4]), (x[0, :4], v))]",
    "np.interp(x, np.sort(v), y[0]), np.digitize(x, [-1, 0, 1]), np.isin(i, [1, 4]), np.polyval([1, -2, 3], x), "
    "np.trapezoid(x)",
    "np.bincount(i), np.bincount(i, v, 9), *np.unique(i, return_inverse=True, return_counts=True), np.lexsort((v, i))",
    "np.cov(x), np.corrcoef(v, x[0]), np.linalg.norm(x, 1), np.linalg.norm(x, np.inf, 0), np.inner(x, y), "
    "np.vdot(z, z)",
    "sliding_window_view(x, (2, 3)).max((2, 3)), np.dstack([x, y]), np.column_stack([v, x.T]), np.append(x, v), "
    "np.delete(x, 1, 0)",
    "np.isclose(x, y, atol=1), np.allclose(x, x), np.nan_to_num(np.log(x)), np.select([x > 1, y > 0], [x, y], 5), "
    "x.reshape(8, 6, order='F')",
    "z * z.conj() + x, z / (y + 2j), abs(z), np.angle(z), np.exp(1j * x), z @ z.T, x @ z.T, z**3, z.std(0), "
    "np.einsum('ij,ij->i', z, z)",
    "np.fft.fft2(z), np.fft.rfft(big.ravel()), np.fft.irfft(np.fft.rfft(big, 74), 73), "
    "np.fft.ifft(v, 67, norm='ortho')",
]


def program(text):
    space = {"np": np, "sliding_window_view": sliding_window_view}
    exec(f"def program(x, y, v, i, z, big):\n{textwrap.indent(text, '    ')}", space)
    return space["program"]


def arguments():
    rng = np.random.default_rng(1)
    x, y, v, big = (rng.standard_normal(shape) for shape in [(6, 8), (6, 8), 8, (70, 90)])
    return x, y, v, rng.integers(0, 6, 8), y + 1j * x[::-1], big


def check(function, through, make=arguments):
    ours, theirs = make(), make()
    with np.errstate(all="ignore"):
        results, expected = through(function)(*ours), function(*theirs)
    assert type(results) is type(expected) or np.ndim(expected) == 0
    results, expected = ([] if x is None else x if isinstance(x, tuple | list) else [x] for x in (results, expected))
    for place, (result, wanted) in enumerate(zip([*results, *ours], [*expected, *theirs], strict=True)):
        np.testing.assert_allclose(result, np.asarray(wanted), 1e-9, 1e-11, strict=True, err_msg=f"array {place}")


def compiled(function):
    return tw.jit(function, threads=1)


@pytest.mark.parametrize("text", CHANGING)
def test_changes_in_place(text):
    check(program(text), compiled)


@pytest.mark.parametrize("text", PURE)
def test_functions(text):
    check(program(f"return {text}"), interpreted)


@pytest.mark.parametrize("place", [0, 4, 5, 11, 15])
@pytest.mark.thorough
def test_functions_compiled(place):
    check(program(f"return {PURE[place]}"), compiled)


def test_the_manuals_table_of_the_array_api_is_true():
    assert array_api.TABLE.search(array_api.PAGE.read_text())[0] == array_api.table(), "run tests/support/array_api.py"


@pytest.mark.parametrize("seed", range(40))
def test_random_views_and_changes(seed):
    def function(*arrays):
        rng, seen = random.Random(seed), list(arrays)
        for _ in range(12):
            a, kind = rng.choice(seen), rng.randrange(6)
            key = tuple(
                rng.choice([slice(None), slice(1, None), slice(None, None, -1), slice(0, 5, 2)]) for _ in a.shape
            )
            if kind < 4:
                seen.append([lambda: a[key], lambda: a.T, lambda: a[..., None], lambda: a * 2][kind]())  # noqa: B023
            else:
                a[key] += rng.choice(seen).sum() / 50 if kind == 4 else a[key][::-1]
        return [each + 0 for each in seen]

    check(function, interpreted if seed % 8 else compiled, lambda: arguments()[:3])


def test_a_changed_argument_comes_back_as_itself_in_any_layout():
    step = compiled(lambda u: np.add(u, 1, out=u))
    whole = np.zeros((4, 6))
    part = whole[:, ::2]
    assert step(part) is part
    assert whole.sum(0).tolist() == [4, 0] * 3
    model = step.compile(part)
    assert (model.updates, model(part).sum(), whole.sum()) == (["u"], 24, 24)


@pytest.mark.parametrize(
    ("text", "make", "message"),
    [
        ("x += y", lambda x: (x, x[::-1]), "overlaps the input y"),
        ("x += y", lambda x: (np.broadcast_to(x[0], x.shape), x), "read-only"),
        ("x.reshape(-1)[0] = 1", lambda x: (x.T, x + 1), "ascontiguousarray"),
        ("flat = x[:, :2].reshape(-1); x[0] = 1; return flat", lambda x: (x, x + 1), "may or may not share"),
        ("np.broadcast_to(x, (2, 3, 3))[0] = 1", lambda x: (x, x + 1), "line 2: a broadcast array is read-only"),
        ("x[0] = 5; x[y.astype(int)] = 1", lambda x: (x, x + 3), "outside the range"),
        ("return np.linalg.inv(x)", lambda x: (x, x), "line 2: numpy.linalg.inv cannot be traced"),
        ("return np.sort(x * 1j)", lambda x: (x, x), "line 2: numpy.sort cannot be traced on complex numbers"),
    ],
)
def test_what_cannot_be_done_changes_nothing(text, make, message):
    function, whole = program(text), np.zeros((3, 3))
    with pytest.raises(tw.Error, match=message):
        compiled(lambda x, y: function(x, y, *[None] * 4))(*make(whole))
    assert not whole.any()


def test_numpy_is_left_as_it_was_for_other_threads_and_afterwards():
    original, seen = np.zeros, []

    def function(x):
        other = threading.Thread(target=lambda: seen.append(type(np.zeros(2))))
        other.start()
        other.join()
        out = np.zeros(x.shape)
        out[::2] = x[::2]
        return out

    ranged = tw.jit(function, shapes={"x": (range(1, 9),)}, threads=1)
    assert [ranged(np.ones(n)).tolist() for n in (3, 2)] == [[1, 0, 1], [1, 0]]
    assert np.zeros is original
    assert set(seen) == {np.ndarray}


def test_a_complex_model_is_saved_and_takes_out(tmp_path):
    z = arguments()[4].astype(np.complex64)
    model = tw.load(tw.compile(lambda z: z[0] * 2j, inputs=(z,), threads=1).save(tmp_path / "z.tw"))
    assert (model.inputs, model.outputs) == ({"z": ((6, 8), z.dtype)}, {"out": ((8,), z.dtype)})
    out = np.empty(16, z.dtype)[::2]
    assert model(np.asfortranarray(z), out=out) is out
    np.testing.assert_array_equal(out, z[0] * 2j)
    with pytest.raises(tw.Error, match="z must be complex, not float32"):
        model(z.real)
