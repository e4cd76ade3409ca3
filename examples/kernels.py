"""Kernels in tilewright.language. Try: tilewright tune examples/kernels.py:softmax --shape x=1024x1000"""

import numpy as np

import tilewright.language as tl


@tl.kernel(grid=lambda x, BLOCK: tl.cdiv(x.size, BLOCK), choices={"BLOCK": [4096, 256, 1024, 16384]}, reference=np.add)
def add(x, y, out, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < x.size
    tl.store(out + offsets, tl.load(x + offsets, mask) + tl.load(y + offsets, mask), mask)


def numpy_softmax(x):
    powers = np.exp(x - x.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


@tl.kernel(grid=lambda x, ROWS: tl.cdiv(x.shape[0], ROWS), choices={"ROWS": [1, 2, 4, 8]}, reference=numpy_softmax)
def softmax(x, out, ROWS: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    offsets = rows * x.stride(0) + tl.arange(0, x.shape[1])[None, :]
    mask = rows < x.shape[0]
    values = tl.load(x + offsets, mask)
    powers = tl.exp(values - tl.max(values, axis=1, keep_dims=True))
    tl.store(out + offsets, powers * (1 / tl.sum(powers, axis=1, keep_dims=True)), mask)


@tl.kernel(
    grid=lambda out, BM, BN: (tl.cdiv(out.shape[1], BN), tl.cdiv(out.shape[0], BM)),
    choices={"BM": [256, 32, 64, 128, 512], "BN": [128, 32, 64, 256], "BK": [256, 64, 128, 512]},
    reference=np.matmul,
)
def matmul(a, b, out, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    (M, K), N = a.shape, b.shape[1]
    rows = tl.program_id(1) * BM + tl.arange(0, BM)[:, None]
    columns = tl.program_id(0) * BN + tl.arange(0, BN)[None, :]
    depth = tl.arange(0, BK)
    a_pointers = a + rows * K + depth[None, :]
    b_pointers = b + depth[:, None] * N + columns
    sums = tl.zeros((BM, BN), tl.float32)
    for k in range(0, K, BK):
        left = tl.load(a_pointers, mask=(rows < M) & (k + depth[None, :] < K), other=0.0)
        right = tl.load(b_pointers, mask=(k + depth[:, None] < K) & (columns < N), other=0.0)
        sums += tl.dot(left, right)
        a_pointers += BK
        b_pointers += BK * N
    tl.store(out + rows * N + columns, sums, mask=(rows < M) & (columns < N))


def numpy_rms_norm(x, weight, eps):
    return x / np.sqrt(np.mean(x * x, axis=1, keepdims=True) + eps) * weight


@tl.kernel(grid=lambda x: x.shape[0], choices={"BLOCK": [256, 64, 1024]}, reference=numpy_rms_norm)
def rms_norm(x, weight, out, BLOCK: tl.constexpr, eps=1e-6):
    width, row = x.shape[1], tl.program_id(0) * x.stride(0)
    squares = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(x + row + columns, columns < width)
        squares += values * values
    scale = tl.rsqrt(tl.sum(squares) / width + eps)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        mask = columns < width
        tl.store(out + row + columns, tl.load(x + row + columns, mask) * scale * tl.load(weight + columns, mask), mask)
