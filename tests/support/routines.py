"""Random BLAS routines, and arrays for them."""

import dataclasses
import itertools

import numpy as np

from tilewright.ir.routine_reference import Term, referenced, sample_matrices
from tilewright.ir.update import NUMBERS, SLOTS


def every_form(kind):
    """The keywords of a routine with each type and each set of flags that makes a difference."""
    for number, values in itertools.product(NUMBERS.values(), itertools.product((False, True), repeat=len(kind.flags))):
        flags = dict(zip(kind.flags, values, strict=True))
        if number.is_complex or not (kind.needs_complex or flags.get("conja") or flags.get("conjb")):
            yield {"number": number, **flags}


def random_routine(kind, rng, form=None, largest=150):
    sizes = [rng.choice([1, 2, rng.randint(3, 20), *(rng.randint(20, largest),) * 3]) for _ in kind.sizes]
    if kind.sizes[-1] == "k" and rng.random() < 0.25:  # Deep enough for threads to split the sum.
        sizes[-1] = rng.randint(520, 800)
    batch = {"batch": 3} if kind.operator == "gemm" and rng.random() < 0.25 else {}
    routine = kind(*sizes, **batch, **(form or rng.choice(list(every_form(kind)))))
    padded = {matrix.name: matrix.columns + rng.choice([0, 0, 5]) for matrix in routine.matrices}
    return dataclasses.replace(routine, leading=tuple(padded.get(slot, 0) for slot in SLOTS))


def caller_arrays(routine):
    """Sample arrays by slot, in the shapes that a Python caller passes."""
    arrays = {slot: x[..., 0] if slot in routine.vectors else x for slot, x in sample_matrices(routine).items()}
    return {slot: x if routine.batches > 1 else x[0] for slot, x in arrays.items()}


def assert_updated(routine, result, alpha, beta):
    """`result` is what the routine makes of the sample arrays."""
    arrays = sample_matrices(routine)
    expected = Term.of(routine, arrays).updated(routine, arrays["out"], alpha, beta)
    is_right = np.abs(result.reshape(expected.value.shape) - expected.value) <= expected.error
    assert is_right[:, referenced(routine, routine.matrices[-1])].all()
