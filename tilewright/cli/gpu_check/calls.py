"""Checks of `tilewright.compile` as a user calls it. Each takes the target and the path of the tuning database."""

from typing import Any

import numpy as np

import tilewright as tw
import tilewright.language as tl
from tilewright.ir.dtypes import Array

from .report import Finding

_WHOLE_EDGES = [0, 1, -1, 31, 32, 63, 64, 65, 2**32, 2**32 + 1, 2**63 - 1, -(2**63)]
_REAL_EDGES = [0.0, -0.0, 0.5, -1.5, 300.0, 3e9, -3e9, 1e30, 1e-40, np.inf, -np.inf, np.nan]


def model(target: str, db: str) -> Finding:
    table, weights = random_array(20, 24), random_array(24, 24)

    def encoder(ids: Array) -> Any:
        hidden = np.tanh(tw.take(table, ids) @ weights + 1)
        scores = hidden @ hidden.T / 5
        powers = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = powers / powers.sum(-1, keepdims=True) @ hidden
        return (mixed - mixed.mean(-1, keepdims=True)) / np.sqrt(mixed.var(-1, keepdims=True) + 1e-5)

    ids = np.arange(12)
    compiled = tw.compile(encoder, inputs=[ids], target=target, db=db)
    require_close(compiled(ids), encoder(ids))
    rows = compiled.profile(ids, rounds=3)
    return Finding(f"{len(rows)} kernels, {sum(row['seconds'] for row in rows) * 1e6:.1f} µs in all")


def edge_values(target: str, db: str) -> Finding:
    """The emulator runs LLVM's IR and not the PTX, so only a GPU shows a fault in the step between them."""
    cases: list[tuple[str, Array, list[str]]] = [
        ("int64", np.array(_WHOLE_EDGES, np.int64), ["shl(x[i],x[j])", "shr(x[i],x[j])", "floordiv(x[i],x[j])"]),
        ("f32", np.array(_REAL_EDGES, np.float32), ["maximum(x[i],x[j])", "x[i]/x[j]", "int32(x[i]*x[j])"]),
    ]
    for dtype, values, formulas in cases:
        for formula in formulas:
            spec = f"loops:{len(values)}x{len(values)}:x={dtype}[{len(values)}]:out={formula}"
            on_gpu, on_cpu = (tw.compile(spec, target=each, threads=1, db=db)(values) for each in (target, "host"))
            np.testing.assert_array_equal(on_gpu, on_cpu, spec)
    return Finding("the GPU agrees with the CPU")


@tl.kernel(grid=lambda a: a.shape[0] // 32, reference=np.matmul)
def _product(a: Any, b: Any, out: Any) -> None:
    rows, lines = tl.program_id(0) * 32 + tl.arange(0, 32)[:, None], tl.arange(0, 32)
    left, right = tl.load(a + rows * 32 + lines[None, :]), tl.load(b + lines[:, None] * 32 + lines[None, :])
    tl.store(out + rows * 32 + lines[None, :], tl.dot(left, right))


def own_kernel(target: str, db: str) -> Finding:
    a, b = random_array(96, 32), random_array(32, 32)
    require_close(tw.compile(_product, inputs=(a, b), target=target, db=db)(a, b), a @ b)
    return Finding("`dot` on the tensor cores")


def random_array(*shape: int) -> Array:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def require_close(result: Any, expected: Any) -> None:
    np.testing.assert_allclose(np.asarray(result), np.asarray(expected), rtol=1e-4, atol=1e-3)
