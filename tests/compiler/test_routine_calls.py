"""Calling a compiled BLAS routine from Python."""

from functools import cache

import numpy as np
import pytest
from routines import assert_updated, caller_arrays

import tilewright as tw
from tilewright.ir.spec import parse_spec


@cache
def compiled(spec):
    return tw.compile(spec, threads=1)


def inside_a_larger_array(array):
    larger = np.full([size + 3 for size in array.shape], np.nan, array.dtype)
    view = larger[tuple(slice(1, -2) for _ in array.shape)]
    view[...] = array
    return view


LAYOUTS = [
    np.copy,
    inside_a_larger_array,
    lambda x: np.repeat(x, 3, axis=0)[::3],
    lambda x: x[::-1].copy()[::-1],
    lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
    lambda x: np.array(x, order="F"),
    lambda x: x.astype(x.dtype.newbyteorder()),
]
SPECS = ["gemm:9x11x7:c64:tb:conjb", "gemm:5x1x7:batch=3", "gemv:9x11:c128:ta", "herk:9x5:c64", "trsm:9x11:f64:right"]


@pytest.mark.parametrize("spec", SPECS)
def test_any_layout_gives_the_same_update(spec):
    routine, kernel = parse_spec(spec), compiled(spec)
    alpha = 2 - 1j if routine.number.is_complex and not routine.has_real_scalars else 2
    beta = -0.5 * routine.has_beta
    for layout in LAYOUTS:
        *inputs, out = map(layout, caller_arrays(routine).values())
        assert kernel(*inputs, *[out][routine.has_beta :], out=out, alpha=alpha, beta=beta) is out
        assert_updated(routine, out, alpha, beta)


def test_without_out_the_inputs_stay_and_the_other_triangle_is_zero():
    solve, update = parse_spec("trsm:9x11:f64:right"), parse_spec("herk:9x5:c64")
    a, b = caller_arrays(solve).values()
    assert_updated(solve, compiled(str(solve))(b=b, a=a), 1, 0)
    np.testing.assert_array_equal(b, caller_arrays(solve)["out"])
    result = compiled(str(update))(caller_arrays(update)["a"])
    assert_updated(update, result, 1, 0)
    assert not np.triu(result, 1).any()


def test_blocks_of_one_matrix_update_each_other_in_place():
    whole = np.random.default_rng(0).integers(-4, 5, (16, 18, 2)).astype(np.float32).view(np.complex64)[..., 0]
    expected = whole.copy()
    expected[7:, 7:] -= whole[7:, :7] @ whole[:7, 7:]
    compiled("gemm:9x11x7:c64")(whole[7:, :7], whole[:7, 7:], out=whole[7:, 7:], alpha=np.array(-1), beta=1)
    np.testing.assert_array_equal(whole, expected)


def test_zero_scalars_hide_nan_and_a_real_beta_keeps_infinity_in_its_part():
    kernel, nan = compiled("gemm:9x11x7:c64"), np.full((11, 11), np.nan, np.complex64)
    assert not kernel(nan[:9, :7], nan[:7], out=nan[:9].copy(), alpha=0).any()
    out, ones = np.full((9, 11), np.inf, np.complex64), np.ones((11, 11), np.complex64)
    assert (kernel(ones[:9, :7], ones[:7], out=out, beta=1) == np.inf).all()


def test_a_bad_call_names_its_fault():
    square, a = np.ones((9, 9), np.complex64), np.ones((9, 5), np.complex64)
    rank, solve = compiled("herk:9x5:c64"), compiled("trsm:9x11:f64:right")
    faults = {
        "dtype complex64": lambda: rank(a.real),
        r"shape \(9, 5\)": lambda: rank(a.T),
        "must be a real number": lambda: rank(a, alpha=1j),
        "must be a real number, not 'x'": lambda: rank(a, beta="x"),
        "too large for c64": lambda: rank(a, alpha=1e39),
        "too large for f64": lambda: solve(np.eye(11), np.ones((9, 11)), alpha=10**400),
        "need a gemm spec": lambda: compiled("matmul:9x9x9")(square.real, square.real, alpha=2),
        "pass that array as out=": lambda: rank(a, beta=1),
        "overlaps the input a": lambda: rank(square[:, :5], out=square),
        "read-only": lambda: rank(a, out=np.broadcast_to(square, (9, 9))),
        "b is missing": lambda: solve(np.eye(11)),
        "has no beta": lambda: solve(np.eye(11), np.ones((9, 11)), beta=1),
    }
    for complaint, call in faults.items():
        with pytest.raises(tw.Error, match=complaint):
            call()


def test_a_gemm_borrows_the_winner_of_its_matmul(tuned_db):
    options = {"db": tuned_db, "threads": 1}
    kernel = tw.compile("gemm:24x40x32:lda=64", **options)
    assert (kernel.origin, kernel.schedule) == ("borrowed", tw.compile("matmul:24x40x32", **options).schedule)
    assert "matmul:24x40x32" in kernel.explain()


def test_a_gpu_refuses_a_routine():
    with pytest.raises(tw.Error, match="CPUs only"):
        tw.compile("gemm:8x8x8", target="cuda-sm_80")


@pytest.mark.thorough
def test_a_routine_is_tuned_like_any_workload(tmp_path):
    spec, options = "trsm:40x24:c64:ta:conja:ldb=32", {"db": tmp_path / "tuning.db", "threads": 1}
    tw.tune(spec, trials=4, **options)
    assert tw.compile(spec, strict=True, **options).origin == "tuned"
    assert tw.compile("trsm:40x24:c64:ta:conja", **options).origin == "borrowed"
