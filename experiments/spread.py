"""The wide spread of workloads that the shipped prior is measured on."""

import math
import random
from collections.abc import Iterator

from ..frontends.suites import SUITES, suite
from ..ir.dtypes import F32, F64
from ..ir.workload import Matmul

MAX_FLOPS = 3e9
MAX_BYTES = 40 << 20

# How often each kind of product is drawn, and the ranges of its M, N and K.
_KINDS = {
    "layer": (7, (48, 1536), (192, 4096), (192, 4096)),
    "square": (3, (64, 1200), (64, 1200), (48, 1200)),
    "few rows": (4, (1, 48), (192, 4096), (192, 4096)),
    "few columns": (2, (192, 4096), (1, 96), (32, 2048)),
    "deep": (1, (4, 96), (4, 96), (2048, 131072)),
    "small": (3, (4, 96), (4, 96), (4, 96)),
}


def spread(seed: int) -> Iterator[Matmul]:
    """Random products without end. None has the sizes of a built-in suite's, on which the model is judged."""
    rng = random.Random(seed)
    held_out = {(each.m, each.n, each.k) for name in SUITES for each in suite(name) if isinstance(each, Matmul)}
    while True:
        _, *ranges = rng.choices(list(_KINDS.values()), [kind[0] for kind in _KINDS.values()])[0]
        is_round = rng.random() < 0.65
        m, n, k = (_size(rng, *each, is_round) for each in ranges)
        is_layer = rng.random() < 0.35
        workload = Matmul(
            m,
            n,
            k,
            batch=rng.choice([4, 12, 32]) if m * n * k < 1 << 22 and rng.random() < 0.2 else 1,
            ta=rng.random() < 0.06,
            tb=rng.random() < 0.14,
            dtype=F64 if rng.random() < 0.08 else F32,
            const=is_layer,
            bias=is_layer and rng.random() < 0.8,
            activation=rng.choice([None, "relu", "relu", "gelu"]) if is_layer else None,
        )
        if (m, n, k) not in held_out and workload.flops <= MAX_FLOPS and workload.nbytes <= MAX_BYTES:
            yield workload


def _size(rng: random.Random, least: int, most: int, is_round: bool) -> int:
    """Log-uniform. A round size has few binary digits, as those of networks do, so its strides alias."""
    size = round(math.exp(rng.uniform(math.log(least), math.log(most))))
    step = 1 << max(0, size.bit_length() - rng.choice([1, 2, 2, 3])) if is_round else 1
    return round(size / step) * step
