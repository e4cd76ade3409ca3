"""Calling an exported BLAS routine from C."""

import numpy as np
import pytest
from from_c import run_c
from routines import assert_updated

import tilewright as tw
from tilewright.ir.routine_reference import sample_matrices
from tilewright.ir.spec import parse_spec

# A spec, its function's arguments, alpha and beta, and each array's stride.
CALLS = [
    ("gemm:5x7x3:f64:tb:batch=2", "2, a, 4, 20, b, 5, 35, -0.5, out, 9, 45", 2, -0.5, (4, 5, 9)),
    ("gemv:5x7:c64:ta:conja", "&(float[]){1, 2}, a, 8, b, -2, &(float[]){0, 3}, out, -1", 1 + 2j, 3j, (8, -2, -1)),
    ("herk:6x4:c128:upper", "0.5, a, 5, 2, out, 7", 0.5, 2, (5, 7)),
    ("trsm:6x9:right:unit", "-2, a, 9, out, 12", -2, 0, (9, 12)),
]


def check_calls(tool, folder, calls, target="host", **emulation):
    body, results = [], []
    for number, (spec, arguments, *_, strides) in enumerate(calls):
        name, routine = f"routine{number}", parse_spec(spec)
        tw.compile(spec, threads=2, target=target).export(folder / name)
        body.append(f"{{ void *w = malloc({name.upper()}_WORKSPACE_BYTES);")
        for (slot, array), stride in zip(sample_matrices(routine).items(), strides, strict=True):
            memory = np.zeros((*array.shape[:2], abs(stride)), array.dtype)
            memory[:, :: np.sign(stride), : array.shape[2]] = array
            memory.tofile(folder / f"{name}.{slot}")
            body.append(f"void *{slot} = malloc({memory.nbytes});")
            body.append(f'if (fread({slot}, {memory.nbytes}, 1, fopen("{name}.{slot}", "rb")) != 1) return 1;')
        body.append(f"if ({name}({arguments}, w)) return 2;\nfwrite(out, {memory.nbytes}, 1, stdout); }}")
        results.append(memory)
    printed = run_c(tool, folder, "\n".join(body), [f"routine{at}" for at in range(len(calls))], **emulation)
    for (spec, _, alpha, beta, strides), memory in zip(calls, results, strict=True):
        routine, result = parse_spec(spec), np.frombuffer(printed, memory.dtype, memory.size).reshape(memory.shape)
        assert_updated(routine, result[:, :: np.sign(strides[-1]), : routine.matrices[-1].columns], alpha, beta)
        printed = printed[memory.nbytes :]


def test_exports_take_scalars_and_strides_as_cblas_does(tool, tmp_path):
    check_calls(tool, tmp_path, CALLS)


@pytest.mark.thorough
def test_exports_for_arm_run_under_emulation(tool, tmp_path):
    check_calls(tool, tmp_path, CALLS, "aarch64-neoverse-n1", architecture="aarch64", cpu="max")


def test_bad_arguments_give_a_status_and_write_nothing(tool, tmp_path):
    tw.compile("gemv:2x3", threads=1).export(tmp_path / "product")
    statuses = {
        "NULL, 3, x, 1, 0, y, 1, w": 1,
        "a, 3, x, 1, 0, y, 1, NULL": 1,
        "a, 3, y, 1, 0, y, 1, w": -2,
        "a, 2, x, 1, 0, y, 1, w": -3,
        "a, 3, x, 0, 0, y, 1, w": -3,
    }
    body = "float a[6] = {0}, x[3] = {0}, y[3] = {9, 9, 9}; char w[PRODUCT_WORKSPACE_BYTES];"
    body += "".join(f'printf("%d ", product(1, {arguments}));' for arguments in statuses)
    printed = run_c(tool, tmp_path, body + 'printf("%g", y[0]);', ["product"])
    assert list(map(int, printed.split())) == [*statuses.values(), 9]
