"""The verifier of BLAS's routines catches each way of breaking their contract. The faults are planted in Python."""

import ctypes
import re

import numpy as np
import pytest

from tilewright.backends.cpu import CpuBackend, CpuDevice
from tilewright.backends.verify_routines import RoutineVerifier
from tilewright.ir.spec import parse_spec
from tilewright.targets.host import host_target


def at(address, count, dtype):
    return np.frombuffer((ctypes.c_char * (count * np.dtype(dtype).itemsize)).from_address(address), dtype)


class Call:
    """The arguments of one call, as arrays."""

    def __init__(self, routine, addresses):
        *inputs, record, out, _ = addresses
        dtype, self.leading = routine.number.numpy, at(record, 3, np.int64)
        self.alpha, self.beta = (at(record + offset, 1, dtype)[0] for offset in (48, 64))
        for matrix, address in zip(routine.matrices, [*inputs, out], strict=True):
            leading = self.leading[("a", "b", "out").index(matrix.name)]
            flat = at(address, (matrix.rows - 1) * leading + matrix.columns, dtype)
            strides = (leading * dtype.itemsize, dtype.itemsize)
            setattr(self, matrix.name, np.ndarray((matrix.rows, matrix.columns), dtype, flat, 0, strides))
        self.flat_out, self.old = flat, self.out.copy()


def add(place, term):
    def plant(call):
        call.out[place] += term(call)

    return plant


def reads_c_under_beta_0(call):
    call.out[2, 1] += 0 * call.old[2, 1] * (call.beta == 0)


def scales_the_padding(call):
    if call.leading[2] > call.out.shape[1]:
        call.flat_out[call.out.shape[1]] *= 2


def writes_its_input(call):
    call.a[1, 0] = 5


FAULTS = [
    ("gemm:5x6x7", reads_c_under_beta_0, "differ.*beta=0"),
    ("gemm:5x6x7", add((0, 0), lambda call: 0 * call.a[0, 0]), "differ.*alpha=0"),
    ("gemm:5x6x7", add((0, 0), lambda call: 0 * call.b[0, 0]), "differ.*alpha=0"),
    (
        "gemm:5x6x7",
        add((4, 5), lambda call: -call.alpha * np.nan_to_num(call.a[4, 6] * call.b[6, 5])),
        r"at \(0, 4, 5\)",
    ),
    ("gemm:5x6x7", add((0, 0), lambda call: call.leading[0] != 7), "differ.*other strides"),
    ("gemm:5x6x7", scales_the_padding, "padding"),
    ("gemm:5x6x7", writes_its_input, "its input a"),
    ("trsm:5x6", add((0, 0), lambda call: 0 * call.a[0, 1] if call.alpha else 0), "differ"),
    ("trmm:5x6:unit", add((0, 0), lambda call: 0 * call.a[3, 3] if call.alpha else 0), "differ"),
    ("trmm:5x6:unit", add((0, 0), lambda call: 0 * call.old[0, 0]), "differ.*alpha=0"),
    ("hemm:5x6:c64", add((0, 0), lambda call: 0 * call.a[2, 2].imag if call.alpha else 0), "differ"),
    ("herk:5x6:c64", add((0, 1), lambda call: call.beta * call.old[0, 1]), "other triangle"),
    ("herk:5x6:c64", add((3, 3), lambda _: 1e-12j), r"imaginary part of \(0, 3, 3\)"),
]


@pytest.mark.parametrize("spec", dict.fromkeys(spec for spec, *_ in FAULTS))
def test_each_planted_fault_is_caught(spec):
    routine, backend, device = parse_spec(spec), CpuBackend(), CpuDevice(host_target())
    artifact = backend.compile(routine, backend.space(routine, device.target, 1).default, device.target)
    verifier, right = RoutineVerifier(routine, device), device.load(artifact)
    for plant, complaint in (fault[1:] for fault in FAULTS if fault[0] == spec):

        def wrong(addresses, plant=plant):
            call = Call(routine, addresses)
            right(addresses)
            plant(call)

        assert re.search(complaint, verifier.check(artifact, wrong) or "")
        assert verifier.check(artifact) is None
