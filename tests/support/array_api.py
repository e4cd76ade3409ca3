"""Every function of the Python array API standard (2024.12), as a call. Running this file writes the manual's table."""

import re
import warnings

import numpy as np
from helpers import ROOT
from interpreting import interpreted

import tilewright as tw

PAGE = ROOT / "docs" / "numpy.md"
TABLE = re.compile(r"^\| Part of the standard \|.*?(?=\n\n)", re.MULTILINE | re.DOTALL)


def calls(names, arguments, package=""):
    return {package + name: f"np.{package}{name}({arguments})" for name in names.split()}


# `x` and `y` are matrices, `v` is a vector, and `i` and `j` are matrices of integers.
PARTS = {
    "Creation": {
        "arange": "np.arange(4) * v",
        "asarray": "np.asarray(x) + np.asarray([v[0], 1, v[2], v[1]])",
        "empty": "filled(np.empty(x.shape, x.dtype), x)",
        "empty_like": "filled(np.empty_like(x), x)",
        "eye": "filled(np.eye(4, dtype=x.dtype), v, 0)",
        "from_dlpack": "np.from_dlpack(x)",
        "full": "np.full((2, 3), v[0])",
        "full_like": "np.full_like(x, v[0])",
        "linspace": "np.linspace(v[0], v[1], 5)",
        "meshgrid": "np.meshgrid(v, x[0, :3])",
        **{name: f"filled(np.{name}(x.shape, x.dtype), v, 1)" for name in ("ones", "zeros")},
        **calls("ones_like zeros_like tril triu", "x"),
    },
    "Types": {
        "astype": "np.astype(x, np.complex64)",
        "can_cast": "x * np.can_cast(x, np.float32)",
        "finfo": "x * np.finfo(x.dtype).eps",
        "iinfo": "np.minimum(i, np.iinfo(i.dtype).max)",
        "isdtype": "x * np.isdtype(x.dtype, 'real floating')",
        "result_type": "x.astype(np.result_type(x, i))",
    },
    "Elementwise": {
        **calls("abs acos asin asinh atan atanh ceil conj cos cosh exp expm1 floor imag isfinite isinf isnan", "x"),
        **calls("log1p logical_not negative positive real reciprocal round sign signbit sin sinh square tan tanh", "x"),
        **calls("trunc", "x"),
        **calls("acosh log log2 log10 sqrt", "x + 2"),
        **calls("add atan2 copysign divide equal floor_divide greater greater_equal hypot less less_equal", "x, y"),
        **calls("logaddexp logical_and logical_or logical_xor maximum minimum multiply nextafter not_equal", "x, y"),
        **calls("remainder subtract", "x, y"),
        **calls("bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift", "i, j"),
        **calls("bitwise_invert", "i"),
        **calls("pow", "x + 2, y"),
        **calls("clip", "x, -0.5, y"),
    },
    "Indexing and searching": {
        **calls("take", "x, i, axis=1"),
        **calls("take_along_axis", "x, i, axis=1"),
        **calls("argmax argmin count_nonzero", "x, axis=1"),
        **calls("nonzero", "np.round(x)"),
        **calls("searchsorted", "np.sort(v), x"),
        **calls("where", "i > 1, x, y"),
    },
    "Manipulation": {
        **calls("broadcast_arrays", "x, v"),
        **calls("broadcast_to", "v, (3, 4)"),
        **calls("concat stack", "[x, y], axis=1"),
        **calls("expand_dims flip unstack", "x, axis=1"),
        **calls("moveaxis", "x[None], 0, 2"),
        **calls("permute_dims", "x, (1, 0)"),
        **calls("repeat", "x, i[0], axis=0"),
        **calls("reshape tile", "x, (2, 8)"),
        **calls("roll", "x, (1, -6), axis=(0, 1)"),
        **calls("squeeze", "x[:1], axis=0"),
    },
    "Sets and sorting": {
        **calls("unique_all unique_counts unique_inverse", "np.round(x + 1)"),
        "unique_values": "np.sort(np.unique_values(np.round(x + 1)))",
        **calls("argsort sort", "x, axis=0, stable=True"),
    },
    "Statistics": calls("all any cumulative_prod cumulative_sum diff max mean min prod std sum var", "x, axis=1"),
    "Products": {**calls("matmul tensordot vecdot", "x, y"), **calls("matrix_transpose", "x")},
    "`linalg`": {
        **calls(
            "cholesky det eigh eigvalsh inv matrix_rank pinv qr slogdet svd svdvals", "x / 9 + np.eye(4)", "linalg."
        ),
        **calls("diagonal matrix_norm matrix_transpose trace vector_norm", "x", "linalg."),
        **calls("matmul solve tensordot vecdot", "x, y", "linalg."),
        **calls("cross", "x[:, :3], y[:, :3]", "linalg."),
        **calls("matrix_power", "x, 5", "linalg."),
        **calls("outer", "v, x[0]", "linalg."),
    },
    "`fft`": {
        **calls("fft ifft fftn ifftn rfft irfft rfftn irfftn hfft ihfft fftshift ifftshift", "x", "fft."),
        "fft.fftfreq": "np.fft.fftfreq(4) * v",
        "fft.rfftfreq": "np.fft.rfftfreq(6) * v",
    },
}


def filled(array, values, place=...):
    array[place] = values
    return array


def arguments(dtype):
    rng = np.random.default_rng(0)
    x, y, v = (rng.uniform(-1, 1, (*shape, 2)) @ [1, 1j] for shape in ((4, 4), (4, 4), (4,)))
    return *(z if dtype is complex else z.real.copy() for z in (x, y, v)), *rng.integers(0, 4, (2, 4, 4))


def works(call, dtype):
    """Whether a call is traced, or None if NumPy has no such call. What is traced must give what NumPy gives."""
    function, given = eval(f"lambda x, y, v, i, j: {call}"), arguments(dtype)
    if dtype is complex and not re.search(r"\b[xyv]\b", call):
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            expected = function(*given)
    except TypeError:
        return None
    try:
        results = interpreted(function)(*given)
    except tw.Error:
        return False
    for result, wanted in zip(*(x if isinstance(x, tuple | list) else [x] for x in (results, expected)), strict=True):
        np.testing.assert_allclose(result, np.asarray(wanted), rtol=1e-6, atol=1e-12, strict=True, err_msg=call)
    return True


def table():
    lines = ["| Part of the standard | Traced | Traced for real numbers only | Not traced |", "|---|---|---|---|"]
    for part, functions in PARTS.items():
        columns = [[], [], []]
        for name in sorted(functions):
            is_real, is_complex = (works(functions[name], dtype) for dtype in (float, complex))
            columns[2 if not is_real else is_complex is False].append(f"`{name.rpartition('.')[2]}`")
        lines.append(f"| {part} | {' | '.join(map(' '.join, columns))} |")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(TABLE.sub(table(), PAGE.read_text()))
