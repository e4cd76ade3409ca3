"""The specs of BLAS's routines, and their reference, which is held to SciPy's BLAS."""

import pickle
import random

import numpy as np
import pytest
from routines import assert_updated, caller_arrays, every_form, random_routine
from scipy.linalg import blas

from tilewright.ir.errors import SpecError
from tilewright.ir.routines import ROUTINES
from tilewright.ir.spec import parse_spec


@pytest.mark.parametrize("kind", ROUTINES.values())
def test_every_form_comes_back_from_its_spec(kind):
    rng = random.Random(0)
    routines = [random_routine(kind, rng, form) for form in every_form(kind)]
    assert [parse_spec(str(each).upper()) for each in routines] == routines == pickle.loads(pickle.dumps(routines))


@pytest.mark.parametrize(
    ("spec", "canonical"),
    [
        ("gemm:3x4x5:ldc=9:tb:f32:conjb:batch=1:ldb=5", "gemm:3x4x5:tb:ldc=9"),
        ("gemm:1x4x5:lda=100", "gemm:1x4x5"),
        ("gemv:3x4:incy=1:incx=2:conja:c64", "gemv:3x4:c64:conja:incx=2"),
        ("trsm:3x4:ldb=6:unit:right:lda=4", "trsm:3x4:right:unit:ldb=6"),
    ],
)
def test_options_that_change_nothing_are_dropped(spec, canonical):
    assert str(parse_spec(spec)) == canonical


@pytest.mark.parametrize(
    ("spec", "complaint"),
    [
        ("gemm:3x4x5:ta:lda=2", "lda must be at least 3"),
        ("trmm:3x4:ldb=3", "ldb must be at least 4"),
        ("herk:3x4:f64", "c64 or c128"),
        ("matmul:3x4x5:c64", "need gemm:3x4x5"),
        ("syrk:3x4x5", "NxK"),
        ("syrk:3x4:batch=2", "unknown option"),
        ("gemm:3x4x5:bf16", "unknown option"),
        ("gemv:3x4:incx=0", "incx must be a whole number"),
        ("gemm:2000000000x2x2:lda=2000000000", "too large"),
    ],
)
def test_a_bad_spec_names_its_fault(spec, complaint):
    with pytest.raises(SpecError, match=complaint):
        parse_spec(spec)


def test_a_triangle_counts_half_the_arithmetic():
    flops = {name: parse_spec(f"{name}:99x99:c64").flops for name in ROUTINES if name not in ("gemm", "gemv")}
    whole, half = 8 * 99**3, 8 * 99 * 99 * 50
    assert flops == {"syrk": half, "herk": half, "symm": whole, "hemm": whole, "trmm": half, "trsm": half}


def by_scipy(routine, arrays, alpha, beta):
    function = getattr(blas, routine.number.letter + routine.operator)
    a, b, out = (np.nan_to_num(arrays.get(slot, 0)) for slot in ("a", "b", "out"))
    a, b = (x.conj() if getattr(routine, flag, False) else x for x, flag in ((a, "conja"), (b, "conjb")))
    if routine.operator == "gemm":
        return function(alpha, a, b, beta, out, routine.ta, routine.tb)
    if routine.operator == "gemv":
        return function(alpha, a, b, beta, out, trans=routine.ta)
    if routine.operator in ("syrk", "herk"):
        return function(alpha, a, beta, out, routine.ta * (1 + routine.has_real_scalars), not routine.upper)
    if routine.has_beta:
        return function(alpha, a, b, beta, out, routine.right, not routine.upper)
    return function(alpha, a, out, routine.right, not routine.upper, routine.ta, routine.unit)


@pytest.mark.parametrize("kind", ROUTINES.values())
def test_the_reference_agrees_with_blas_in_every_form(kind):
    for form in every_form(kind):
        routine = kind(*(5, 7, 4)[: len(kind.sizes)], **form)
        alpha, beta = (0.5 - 2j, 3j) if routine.number.is_complex and not routine.has_real_scalars else (-0.5, 3)
        assert_updated(routine, by_scipy(routine, caller_arrays(routine), alpha, beta), alpha, beta)
