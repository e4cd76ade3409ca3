"""Checks that need PyTorch with CUDA. Each takes the target and the path of the tuning database."""

import functools
from collections.abc import Callable
from typing import Any

import tilewright as tw

from .calls import random_array, require_close
from .report import Finding

_TIMED_CALLS = 20


def _with_torch(check: Callable[[Any, str, str], Finding]) -> Callable[[str, str], Finding]:
    @functools.wraps(check)
    def run(target: str, db: str) -> Finding:
        try:
            import torch
        except ModuleNotFoundError:
            return Finding("it needs PyTorch", "not run")
        if not torch.cuda.is_available():
            return Finding("this PyTorch is built without CUDA", "not run")
        with torch.no_grad():
            return check(torch, target, db)

    return run


@_with_torch
def device_arrays(torch: Any, target: str, db: str) -> Finding:
    a, b = torch.from_numpy(random_array(20, 32)), torch.from_numpy(random_array(32, 24))
    kernel = tw.compile("matmul:20x24x32", target=target, db=db)
    require_close(kernel(a.pin_memory(), b.pin_memory()), a @ b)
    require_close(torch.from_dlpack(kernel(a.cuda(), b.cuda())).cpu(), a @ b)
    out = torch.empty(20, 24, device="cuda")
    require_close(kernel(a.cuda(), b.numpy(), out=out).cpu(), a @ b)
    a, b = a.bfloat16(), b.bfloat16()
    narrow = tw.compile("matmul:20x24x32:bf16", target=target, db=db)
    require_close(narrow(a.cuda(), b.cuda()), a.float() @ b.float())
    return Finding("pinned inputs, device inputs and results, and `out=`")


@_with_torch
def fused_layer(torch: Any, target: str, db: str) -> Finding:
    layer = torch.nn.Sequential(torch.nn.Linear(768, 3072), torch.nn.GELU(), torch.nn.LayerNorm(3072)).cuda()
    compiled = _compiled(torch, layer, target=target, db=db)
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            x = torch.randn(128, 768, device="cuda")
            require_close(compiled(x).cpu(), layer(x).cpu())
        return _compared(torch, lambda: compiled(x), lambda: layer(x))


@_with_torch
def attention(torch: Any, target: str, db: str) -> Finding:
    """Under `fast` the weights are rounded to bf16, as PyTorch's are."""

    def attend(q: Any, k: Any, v: Any) -> Any:
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    inputs = torch.randn(3, 4, 16, 4096, 128, device="cuda", dtype=torch.bfloat16).unbind()
    compiled = _compiled(torch, attend, target=target, db=db, fast=True)
    torch.testing.assert_close(compiled(*inputs), attend(*inputs), rtol=0.02, atol=0.02)
    return _compared(torch, lambda: compiled(*inputs), lambda: attend(*inputs))


def _compiled(torch: Any, function: Any, **options: Any) -> Any:
    from tilewright._torch import backend

    return torch.compile(function, backend=backend, options=options | {"fallback": False})


def _compared(torch: Any, ours: Callable[[], Any], theirs: Callable[[], Any]) -> Finding:
    def seconds(call: Callable[[], Any]) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(_TIMED_CALLS):
            call()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / _TIMED_CALLS

    own, other = map(min, zip(*((seconds(ours), seconds(theirs)) for _ in range(5)), strict=True))
    return Finding(f"{own * 1e6:.1f} µs, which is {other / own:.2f}x eager PyTorch")
