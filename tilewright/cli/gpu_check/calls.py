"""Checks of `tilewright.compile` as a user calls it. Each takes the target and the path of the tuning database."""

from typing import Any

import numpy as np

import tilewright as tw
from tilewright.ir.dtypes import Array

from .report import Finding

_WHOLE_EDGES = [0, 1, -1, 31, 32, 63, 64, 65, 2**32, 2**32 + 1, 2**63 - 1, -(2**63)]
_REAL_EDGES = [0.0, -0.0, 0.5, -1.5, 300.0, 3e9, -3e9, 1e30, 1e-40, np.inf, -np.inf, np.nan]


def model(target: str, db: str) -> Finding:
    table, weights = _random(20, 24), _random(24, 24)

    def encoder(ids: Array) -> Any:
        hidden = np.tanh(tw.take(table, ids) @ weights + 1)
        scores = hidden @ hidden.T / 5
        powers = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = powers / powers.sum(-1, keepdims=True) @ hidden
        return (mixed - mixed.mean(-1, keepdims=True)) / np.sqrt(mixed.var(-1, keepdims=True) + 1e-5)

    ids = np.arange(12)
    compiled = tw.compile(encoder, inputs=[ids], target=target, db=db)
    _require_close(compiled(ids), encoder(ids))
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


def device_arrays(target: str, db: str) -> Finding:
    try:
        import torch
    except ModuleNotFoundError:
        return Finding("it needs PyTorch", "not run")
    if not torch.cuda.is_available():
        return Finding("this PyTorch is built without CUDA", "not run")
    a, b = torch.from_numpy(_random(20, 32)), torch.from_numpy(_random(32, 24))
    kernel = tw.compile("matmul:20x24x32", target=target, db=db)
    _require_close(kernel(a.pin_memory(), b.pin_memory()), a @ b)
    _require_close(torch.from_dlpack(kernel(a.cuda(), b.cuda())).cpu(), a @ b)
    out = torch.empty(20, 24, device="cuda")
    _require_close(kernel(a.cuda(), b.numpy(), out=out).cpu(), a @ b)
    a, b = a.bfloat16(), b.bfloat16()
    narrow = tw.compile("matmul:20x24x32:bf16", target=target, db=db)
    _require_close(narrow(a.cuda(), b.cuda()), a.float() @ b.float())
    return Finding("pinned inputs, device inputs and results, and `out=`")


def torch_compile(target: str, db: str) -> Finding:
    try:
        import torch
    except ModuleNotFoundError:
        return Finding("it needs PyTorch", "not run")
    if not torch.cuda.is_available():
        return Finding("this PyTorch is built without CUDA", "not run")
    from tilewright._torch import backend

    layer = torch.nn.Sequential(torch.nn.Linear(64, 96), torch.nn.GELU(), torch.nn.LayerNorm(96)).cuda()
    compiled = torch.compile(layer, backend=backend, options={"target": target, "db": db, "fallback": False})
    with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            x = torch.randn(40, 64, device="cuda")
            _require_close(compiled(x).cpu(), layer(x).cpu())
    return Finding("a module's tensors stay on the GPU, on a stream of the caller's")


def _random(*shape: int) -> Array:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def _require_close(result: Any, expected: Any) -> None:
    np.testing.assert_allclose(np.asarray(result), np.asarray(expected), rtol=1e-4, atol=1e-3)
